"""`edit`: compute the change of weights that gives facts new answers."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import pandas as pd

from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.edits import Edit, Update, takes
from ffnmem.editing.neuron_edit import Located, optimise_values, swap_embeddings
from ffnmem.editing.rome_memit import Plan, default_layers, write_layers
from ffnmem.editing.training_prompts import Rewrites, as_rewrites, lessons, write_at
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.rewrite import Rewrite
from ffnmem.localise.locating import locate
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import first_prompt
from ffnmem.model.scope import isolated
from ffnmem.units import Neurons, as_neurons
from ffnmem.validation import check_choice, check_count, indices

logger = logging.getLogger("ffnmem")

_DEFAULTS: dict[str, dict[str, float]] = {
    "rome": {"prefixes": 20, "steps": 20, "clamp": 3.0, "caution": 0.0, "lookalikes": 20},
    "memit": {"prefixes": 5, "steps": 10, "clamp": 5.0, "caution": 0.5, "lookalikes": 20},
    "neurons": {"prefixes": 2, "steps": 10, "clamp": 5.0, "k": 20},
    "swap": {"k": 20},
}


@isolated
def edit(
    model: Model,
    rewrites: Rewrites,
    *,
    method: str = "rome",
    layers: int | Iterable[int] | None = None,
    corpus: Corpus | None = None,
    seed: int = 0,
    neurons: Neurons | None = None,
    corpus_tokens: int | None = None,
    **settings: float,
) -> Edit:
    """One `Edit` that gives all the facts their new answers. The model is left as it was.

    `"rome"` writes to one layer, with rank one for each subject, and `"memit"` spreads facts over several.
    `"neurons"` optimises only the values of `neurons`, by default the `k` that `locate` finds for each fact,
    and `"swap"` is Dai et al.'s baseline for it. `layers` says where to write, or which neurons to keep.

    The edit avoids the directions that the first `corpus_tokens` tokens of `corpus` use. With no corpus a
    causal model samples its own. Only a fact's first usable prompt is learnt from.

    `settings` override the method's own: the counts of `prefixes`, `steps`, `lookalikes` and neurons `k`;
    `clamp`, the longest shift in multiples of the FFN's output; and `caution`, the second moment's weight.
    """
    options = Options(method, layers, corpus, seed, neurons, corpus_tokens, settings)
    made = next(edits(model, [as_rewrites(rewrites)], options))
    if made.failed:
        logger.warning(
            "The edit didn't take for %d of its facts, such as %r: the new answer is not the top one. "
            "See edit.failed, and try a larger clamp=, steps= or other layers=.",
            len(made.failed),
            made.failed[0],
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
    settings: dict[str, float]

    def __post_init__(self) -> None:
        check_choice("method", self.method, _DEFAULTS)
        check_count("seed", self.seed, minimum=0)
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


def edits(model: Model, groups: Sequence[Sequence[Rewrite]], options: Options) -> Iterator[Edit]:
    """An edit of the unedited model for each group of rewrites."""
    model.require("dense", "edit")
    layers = _layers(model, options)
    # Encoding first refuses a bad rewrite before the slow work.
    prompts = [[first_prompt(model, rewrite.new_fact) for rewrite in group] for group in groups]
    if not options.by_neuron:
        for prompt in (prompt for own in prompts for prompt in own):
            write_at(prompt)
    weights_hash = model.weights_hash()
    for group, own, updates in zip(groups, prompts, _updates(model, groups, layers, options), strict=True):
        taken = zip(group, takes(model, own, updates), strict=True)
        failed = tuple(str(rewrite.fact.id) for rewrite, took in taken if not took)
        yield Edit(options.method, model.name, weights_hash, updates, failed)


def _updates(
    model: Model, groups: Sequence[Sequence[Rewrite]], layers: list[int], options: Options
) -> Iterable[dict[int, Update]]:
    if options.method == "swap":
        located = _located(model, groups, layers, options)
        return (swap_embeddings(model, group, located) for group in groups)
    ordinary = Ordinary(model, options.corpus, options.corpus_tokens)
    taught = [
        lessons(ordinary, group, prefixes=int(options["prefixes"]), seed=options.seed) for group in groups
    ]
    clamp, steps = options["clamp"], int(options["steps"])
    if options.by_neuron:
        located = _located(model, groups, layers, options)
        return (optimise_values(ordinary, own, located, clamp=clamp, steps=steps) for own in taught)
    return write_layers(
        ordinary, taught, Plan(layers, clamp, options["caution"], steps, int(options["lookalikes"]))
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
    """Each fact's neurons in the layers. They are located from its edited wording alone."""
    facts = list(dict.fromkeys(rewrite.fact for group in groups for rewrite in group))
    neurons = options.neurons
    if neurons is None:
        # One at a time, or the other rewrites would be each fact's controls.
        alone = (first_prompt(model, fact).alone for fact in facts)
        neurons = pd.concat(locate(model, fact, k=int(options["k"]), seed=options.seed) for fact in alone)
    located, units = {}, as_neurons(model, neurons)
    for name, pairs in ((fact.id, units.of(fact)) for fact in facts):
        located[name] = pairs[[layer in layers for layer in pairs[:, 0]]]
        if not len(located[name]):
            raise ValueError(f"None of the neurons of {name!r} lies in the layers {layers}.")
    return located
