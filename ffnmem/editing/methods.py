"""`edit`: compute the change of weights that gives facts new answers."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import pandas as pd

from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.edits import Edit, Update, takes
from ffnmem.editing.neighbors import Neighbors
from ffnmem.editing.neuron_edit import Located, optimise_values, swap_embeddings
from ffnmem.editing.rome_memit import Plan, Task, default_layers, write_layers
from ffnmem.editing.sequence import Step, checked_earlier, next_step
from ffnmem.editing.training_prompts import Rewrites, as_rewrites, lessons, write_at
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.facts.rewrite import Rewrite
from ffnmem.localise.locating import locate
from ffnmem.model.chat import fetch_replies
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, first_prompt
from ffnmem.model.scope import isolated
from ffnmem.units import Neurons, as_neurons
from ffnmem.validation import check_choice, check_count, indices

logger = logging.getLogger("ffnmem")

_DEFAULTS: dict[str, dict[str, float]] = {
    "rome": {"prefixes": 20, "steps": 20, "clamp": 3.0, "caution": 0.0, "lookalikes": 72},
    "memit": {"prefixes": 5, "steps": 10, "clamp": 5.0, "caution": 0.1, "lookalikes": 36},
    "neurons": {"prefixes": 2, "steps": 10, "clamp": 5.0, "k": 20},
    "swap": {"k": 20},
}


@isolated
def edit(
    model: Model,
    rewrites: Rewrites,
    *,
    method: str | None = None,
    layers: int | Iterable[int] | None = None,
    corpus: Corpus | None = None,
    seed: int = 0,
    neurons: Neurons | None = None,
    corpus_tokens: int | None = None,
    after: Edit | None = None,
    controls: Facts | None = None,
    **settings: float,
) -> Edit:
    """One `Edit` that gives all the facts their new answers. The model is left as it was.

    The method `"rome"`, the default, writes to one layer, with rank one for each subject. `"memit"` spreads
    the facts over several layers. `"neurons"` optimises only the values of `neurons`, by default the `k` that
    `locate` finds for each fact. `"swap"` is Dai et al.'s baseline, which moves those values from the old
    answer's embedding towards the new answer's. `layers` says which layers to write to, or for the last two
    methods, which layers' neurons to use.

    With `after`, an earlier edit of this model, the result holds the earlier edit's facts too, and by default
    has the same method and layers. A fact that is rewritten again gets its new answer in place of the earlier
    one.

    The edit is trained only on each fact's first usable prompt. Except with `"swap"`, it is regularised to
    change little on the first `corpus_tokens` tokens of `corpus`. With no corpus, a causal model samples its
    own text. ROME and MEMIT also preserve subjects that look like the edited one, and half of the related
    subjects in `controls`, by default the bundled facts. The other half is held out for `evaluate_edit`.

    `settings` override the method's defaults:

    prefixes: The number of unrelated texts that are put before each training prompt.
    steps: The number of optimisation steps.
    lookalikes: The number of look-alike subjects to preserve for each subject.
    k: The number of neurons to locate for each fact.
    clamp: The largest norm of the change to the FFN's output, as a multiple of that output's norm.
    caution: The strength of the regularisation by the activations' second moment on the corpus.
    """
    if after is not None:
        checked_earlier(model, after)
        if method in (None, after.method):
            method, layers = after.method, after.layers if layers is None and after.subjects else layers
    options = Options(
        "rome" if method is None else method, layers, corpus, seed, neurons, corpus_tokens, controls, settings
    )
    given = as_rewrites(rewrites)
    made = next(edits(model, [given], options, after))
    if failed := [r.fact.id for r in given if r.fact.id in made.failed and r.fact.id not in made.lost]:
        logger.warning(
            "The edit didn't take for %d of its facts, such as %r: the new answer is not the top one. "
            "See edit.failed, and try a larger clamp=, steps= or other layers=.",
            len(failed),
            failed[0],
        )
    if after is not None and (lost := [name for name in made.lost if name not in after.lost]):
        logger.warning(
            "This edit undid %d of the earlier ones, such as %r. See edit.lost, and edit those facts again.",
            len(lost),
            lost[0],
        )
    return made


@dataclass(frozen=True)
class Options:
    """The arguments of `edit`."""

    method: str
    layers: int | Iterable[int] | None
    corpus: Corpus | None
    seed: int
    neurons: Neurons | None
    corpus_tokens: int | None
    controls: Facts | None
    settings: dict[str, float]

    def __post_init__(self) -> None:
        check_choice("method", self.method, _DEFAULTS)
        check_count("seed", self.seed, minimum=0)
        if self.controls is not None:
            object.__setattr__(self, "controls", as_facts(self.controls))
        for name, value in self.settings.items():
            check_choice(f"setting of method={self.method!r},", name, _DEFAULTS[self.method])
            if isinstance(_DEFAULTS[self.method][name], int):
                check_count(name, value, minimum={"lookalikes": 0, "steps": 2}.get(name, 1))
            elif not isinstance(value, Real) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
        if self.neurons is not None and not self.by_neuron:
            raise ValueError(
                f'method={self.method!r} writes to whole layers. neurons= needs method="neurons".'
            )

    @property
    def by_neuron(self) -> bool:
        return "k" in _DEFAULTS[self.method]

    def __getitem__(self, name: str) -> float:
        return self.settings.get(name, _DEFAULTS[self.method][name])


def edits(
    model: Model, groups: Sequence[Sequence[Rewrite]], options: Options, after: Edit | None = None
) -> Iterator[Edit]:
    """An edit of the unedited model for each group of rewrites, each of which continues `after`."""
    model.require("dense", "edit")
    layers = _layers(model, options)
    continues = (
        after is not None and bool(after.subjects) and after.layers == layers and not options.by_neuron
    )
    steps = [next_step(model, after, group, options.controls, continues=continues) for group in groups]
    # Encoding first refuses a bad rewrite before the slow work.
    fetch_replies(model, (rewrite.new_fact for step in steps for rewrite in step.held))
    prompts = {r: first_prompt(model, r.new_fact) for step in steps for r in step.held}
    if not options.by_neuron:
        for prompt in prompts.values():
            write_at(prompt)
    weights_hash = model.weights_hash()
    for step, (updates, subjects) in zip(
        steps, _updates(model, steps, prompts, layers, options), strict=True
    ):
        taken = zip(step.held, takes(model, [prompts[r] for r in step.held], updates), strict=True)
        failed = tuple(str(rewrite.fact.id) for rewrite, took in taken if not took)
        named = (*step.subjects, *subjects)
        yield Edit(options.method, model.name, weights_hash, updates, failed, step.held, named, step.taken)


def _updates(
    model: Model, steps: Sequence[Step], prompts: dict[Rewrite, Prompt], layers: list[int], options: Options
) -> Iterable[tuple[dict[int, Update], list[str]]]:
    """Each step's updates, and the subjects of the rank-one terms that it adds to whole layers."""
    groups = [step.taught for step in steps]
    if options.method == "swap":
        located = _located(model, groups, layers, options)
        return ((swap_embeddings(model, group, located), []) for group in groups)
    ordinary = Ordinary(model, options.corpus, options.corpus_tokens)
    taught = [
        lessons(ordinary, group, prefixes=int(options["prefixes"]), seed=options.seed) for group in groups
    ]
    clamp, count = options["clamp"], int(options["steps"])
    if options.by_neuron:
        located = _located(model, groups, layers, options)
        return ((optimise_values(ordinary, own, located, clamp=clamp, steps=count), []) for own in taught)
    tasks = [
        Task(
            own,
            Neighbors(model, step.held, options.controls, held_out=False),
            step.updates,
            [prompts[rewrite] for rewrite in step.held],
        )
        for step, own in zip(steps, taught, strict=True)
    ]
    return write_layers(
        ordinary, tasks, Plan(layers, clamp, options["caution"], count, int(options["lookalikes"]))
    )


def _layers(model: Model, options: Options) -> list[int]:
    if options.layers is None:
        every = list(range(model.n_layers))
        return every if options.by_neuron else default_layers(model, several=options.method == "memit")
    layers = indices("layer", options.layers, model.n_layers)
    if options.method == "rome" and len(layers) > 1:
        raise ValueError(f'method="rome" writes to one layer, not to {layers}. For several, use "memit".')
    return layers


def _located(
    model: Model, groups: Sequence[Sequence[Rewrite]], layers: list[int], options: Options
) -> Located:
    """Each fact's neurons in the layers, located from its edited wording. Held-out controls play no part."""
    facts = {rewrite.fact: rewrite for group in groups for rewrite in group}

    def found(rewrite: Rewrite) -> pd.DataFrame:
        """One fact at a time, or the other rewrites would be its controls."""
        fact = first_prompt(model, rewrite.fact).alone
        controls = Neighbors(model, [rewrite], options.controls, held_out=False).facts or [fact]
        return locate(model, fact, k=int(options["k"]), controls=controls, seed=options.seed)

    neurons = pd.concat(map(found, facts.values())) if options.neurons is None else options.neurons
    located, units = {}, as_neurons(model, neurons)
    for name, pairs in ((fact.id, units.of(fact)) for fact in facts):
        located[name] = pairs[[layer in layers for layer in pairs[:, 0]]]
        if not len(located[name]):
            raise ValueError(f"None of the neurons of {name!r} lies in the layers {layers}.")
    return located
