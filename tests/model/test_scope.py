"""Nothing that happens around or during a verb changes what the model computes afterwards."""

import inspect
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact, Rewrite, Scale
from ffnmem.model.disk_cache import cache_folder

FACT = Fact("The capital of France is", "Paris", subject="France")
NEURONS = [(0, 3), (1, 7), (2, 11)]
TEXTS = list(ffnmem.read_corpus(None))[:4]


def interrupt_often(model, verbs, times, seed=0):
    """Raise Ctrl-C's exception at random moments. Returns how many changed a score, or were lost."""
    expected, rng, raised = ffnmem.score(model, FACT), random.Random(seed), []
    seconds = []
    for verb in verbs * 2:
        start = time.perf_counter()
        verb()
        seconds.append(time.perf_counter() - start)

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    caught = changed = 0
    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        while len(raised) < times:
            number = rng.randrange(len(verbs))
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, seconds[number - len(verbs)]))
                verbs[number]()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                caught += 1
            changed += not (ffnmem.score(model, FACT).equals(expected) and torch.is_grad_enabled())
    finally:
        signal.signal(signal.SIGALRM, earlier)
    return changed, len(raised) - caught


def verbs_for(model):
    erasure, fit = ffnmem.erase(model, NEURONS), ffnmem.fit_linear(model, TEXTS)

    def inside():
        with ffnmem.applied(model, Scale(NEURONS)):
            ffnmem.score(model, FACT)

    return [
        lambda: ffnmem.ablate(model, FACT, NEURONS),
        lambda: ffnmem.measure(model, FACT, erasure),
        lambda: ffnmem.linearize(model, FACT, fit=fit),
        lambda: ffnmem.attribute(model, FACT, method="relp"),
        lambda: ffnmem.generate(model, FACT, Scale(NEURONS), max_tokens=2),
        inside,
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_leave_the_scores_unchanged(tiny):
    assert interrupt_often(tiny("gpt2"), verbs_for(tiny("gpt2")), 200)[0] == 0


def test_other_threads_see_neither_an_edit_being_made_nor_one_applied(tiny):
    model, seen = tiny("gpt2"), []
    expected = ffnmem.score(model, FACT)
    editing = threading.Thread(
        target=ffnmem.edit, args=(model, Rewrite(FACT, "Rome")), kwargs={"method": "neurons", "corpus": TEXTS}
    )
    editing.start()
    while editing.is_alive():
        seen.append(ffnmem.score(model, FACT))
        time.sleep(0.002)
    with ffnmem.erase(model, NEURONS).applied(model):
        other = threading.Thread(target=lambda: seen.append(ffnmem.score(model, FACT)))
        other.start()
        other.join()
        assert not ffnmem.score(model, FACT).equals(expected)
    assert all(table.equals(expected) for table in seen)


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


@pytest.mark.parametrize(
    "outer",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    ],
)
def test_the_callers_torch_settings_change_nothing(tiny, tiny_folder, outer):
    def results(model):
        made = ffnmem.edit(model, Rewrite(FACT, "Rome"), corpus=TEXTS, steps=3, prefixes=2)
        return [
            ffnmem.ablate(model, FACT, NEURONS, baseline="mean", corpus=TEXTS),
            ffnmem.linearize(model, FACT, corpus=TEXTS),
            ffnmem.attribute(model, FACT, top_k=5),
            ffnmem.measure(model, FACT, made),
        ]

    expected = results(tiny("llama"))
    with outer():
        found = results(ffnmem.load_model(tiny_folder("llama"), device="cpu"))
    for pair in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*pair)


def test_tf32_is_off_inside_a_verb_and_back_afterwards(tiny):
    model, seen = tiny("gpt2"), []
    watch = [("ffn", 0, lambda _: seen.append(torch.backends.cuda.matmul.fp32_precision))]
    with (
        setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        model.network.hooks(watch),
    ):
        ffnmem.score(model, FACT)
    assert set(seen) == {"ieee"}


def test_loading_leaves_the_random_state(tiny_folder):
    folder = tiny_folder("gpt2")
    state = torch.get_rng_state()
    ffnmem.load_model(folder)
    assert torch.equal(state, torch.get_rng_state())


def test_every_verb_is_isolated():
    public = {name: getattr(ffnmem, name) for name in ffnmem.__all__}
    verbs = {
        n: f
        for n, f in public.items()
        if inspect.isfunction(f) and [*inspect.signature(f).parameters][:1] == ["model"]
    }
    open_ = {name for name, verb in verbs.items() if verb.__code__.co_name != "alone"}
    # Three contexts, a caller of verbs, and a function that doesn't run the model.
    assert open_ == {"applied", "grafted", "linearized", "study", "edit_in_batches", "default_layers"}


def test_a_run_never_mixes_up_a_changed_model_with_the_plain_one(tiny, tmp_path):
    model, run = tiny("gpt2"), ffnmem.Run(tmp_path)
    fit = ffnmem.fit_linear(model, TEXTS)
    contexts = [
        lambda: ffnmem.applied(model, []),
        lambda: ffnmem.linearized(model, fit),
        lambda: ffnmem.linearized(model, fit, 1),
        lambda: ffnmem.applied(model, Scale(NEURONS)),
        lambda: ffnmem.applied(model, Scale(NEURONS[:2])),
        lambda: ffnmem.applied(model, ffnmem.erase(model, NEURONS[:1])),
        lambda: model.bridge.hooks([("blocks.1.hook_out", lambda x, hook: x + x.roll(1, -1))]),
        lambda: model.bridge.hooks([("blocks.1.hook_out", lambda x, hook: x - x.roll(1, -1))]),
    ]
    seen = set()
    for context in contexts * 2:
        with context():
            direct = ffnmem.score(model, [FACT])
            pd.testing.assert_frame_equal(run.table("scores", ffnmem.score, model, [FACT]), direct)
        seen.add(direct["logprob"][0])
    assert len(seen) == len(contexts)
    assert not model.hooked


def test_an_edit_of_a_changed_model_leaves_the_covariance_cache_right(tiny, tmp_path, monkeypatch):
    model = tiny("gpt2")

    def keys():
        made = ffnmem.edit(model, Rewrite(FACT, "Rome"), corpus=TEXTS, steps=2, prefixes=1)
        return made.updates[1].keys

    expected = keys()
    monkeypatch.setenv("FFNMEM_CACHE", str(tmp_path))
    with model.bridge.hooks([("blocks.0.hook_out", lambda x, hook: x + x.roll(1, -1))]):
        keys()
    assert not list(cache_folder().iterdir())
    with ffnmem.linearized(model, ffnmem.fit_linear(model, TEXTS)):
        keys()
    torch.testing.assert_close(keys(), expected)
    for path in cache_folder().iterdir():  # damage that leaves the file readable
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    torch.testing.assert_close(keys(), expected)
