"""The second moment, its text and its cache."""

from itertools import repeat

import pytest
import torch

import ffnmem
from ffnmem.editing import covariance
from ffnmem.editing.covariance import Ordinary
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.facts.wording import is_chinese
from ffnmem.model.disk_cache import cache_folder

TEXTS = bundled_corpus()[:2]


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """An empty cache, and the names of the slow steps that ran."""
    monkeypatch.setenv("FFNMEM_CACHE", str(tmp_path))
    ran = []
    for name in ("scan", "continuations"):
        real = getattr(covariance, name)
        monkeypatch.setattr(
            covariance, name, lambda *a, real=real, **k: ran.append(real.__name__) or real(*a, **k)
        )
    return ran


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_moment_is_that_of_plain_activations_with_a_raised_diagonal(tiny, oracle, architecture):
    ordinary, seen = Ordinary(tiny(architecture), TEXTS), []
    for text in ordinary.excerpts:
        oracle(architecture).log_probs(text.ids, [0], [("neurons", 1, lambda x: seen.append(x[0]) or x)])
    rows = torch.cat(seen)
    [root] = ordinary.roots([1])
    added = root @ root.T - rows.T @ rows / len(rows)
    assert (added - added.diagonal().diag()).abs().max() < 1e-4
    assert 0 < added.diagonal().min() <= added.diagonal().max() < 0.2 * rows.square().mean()
    torch.testing.assert_close(ordinary.mean_squares[1], root.square().sum(1))


def test_a_corpus_of_one_word_still_gives_a_sound_inverse(tiny):
    [root] = Ordinary(tiny("gpt2"), ["Paris"]).roots([0])
    assert torch.linalg.cond(root @ root.T) < 1e3


def test_the_cache_follows_the_weights_and_the_text(tiny, calls):
    model = tiny("gpt2")
    [first] = Ordinary(model, TEXTS).roots([1])
    assert torch.equal(first, Ordinary(model, iter(TEXTS)).roots([1])[0])
    assert calls == ["scan"]
    assert not torch.equal(first, Ordinary(model, TEXTS[:1]).roots([1])[0])
    with ffnmem.erase(model, [(0, 0)]).applied(model):
        assert not torch.equal(first, Ordinary(model, TEXTS).roots([1])[0])


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny, calls, tmp_path, monkeypatch, caplog):
    [first] = Ordinary(tiny("gpt2"), TEXTS).roots([1])
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert torch.equal(first, Ordinary(tiny("gpt2"), TEXTS).roots([1])[0])
    monkeypatch.setenv("FFNMEM_CACHE", str(path))
    assert torch.equal(first, Ordinary(tiny("gpt2"), TEXTS).roots([1])[0])
    assert "Can't cache" in caplog.text


def test_a_causal_model_samples_both_languages_once(tiny, calls):
    texts = [[text.sentence for text in Ordinary(tiny("gpt2"), None).excerpts] for _ in range(2)]
    assert texts[0] == texts[1]
    assert {is_chinese(text[:2]) for text in texts[0]} == {False, True}
    assert calls == ["continuations"]


def test_a_masked_model_says_how_to_give_it_a_corpus(tiny):
    with pytest.raises(ValueError, match=r"masked.*corpus=ffnmem\.read_corpus\(None\)"):
        Ordinary(tiny("bert"), None)


def test_an_endless_corpus_is_read_only_as_far_as_asked(tiny):
    assert 200 <= sum(map(len, Ordinary(tiny("gpt2"), repeat(TEXTS[0]), 200).excerpts)) < 264


def test_the_cache_lies_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FFNMEM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "ffnmem"
