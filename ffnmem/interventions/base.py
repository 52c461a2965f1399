"""What all interventions have in common, and putting them in force."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ffnmem.engine.variants import Change, Steps
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import current, isolated, scoped
from ffnmem.validation import as_list

P = TypeVar("P", bound=Passage)


class Intervention:
    """An immutable description of a change to how a model computes.

    A subclass defines either `steps`, which gives the engine the changes of activations and the attention
    cuts for each input, or `context`, a context manager that changes the model's modules or weights.
    """

    # `changes_modules` is True if the intervention works through `context`. `only_weights` is True if that
    # context only replaces weights, so that the model's fingerprint already reflects the change.
    changes_modules: ClassVar[bool] = False
    only_weights: ClassVar[bool] = False
    # True if `steps` must see the model as it was before the interventions in the same list were applied.
    reads_unchanged: ClassVar[bool] = False

    def steps(self, model: Model) -> Steps:
        return lambda passage: ()

    def context(self, model: Model) -> AbstractContextManager[Any]:
        return nullcontext()

    def prepare(self, model: Model, passage: P) -> P:
        """The input on which the intervention is measured, both before and after."""
        return passage


@dataclass(frozen=True, eq=False)
class Fixed(Intervention):
    """Changes that were worked out for particular prompts."""

    changes: Mapping[Passage, Sequence[Change]]

    def steps(self, model: Model) -> Steps:
        return lambda passage: self.changes.get(passage, ())


Changes = Intervention | Iterable[Intervention]


def as_interventions(change: Changes) -> list[Intervention]:
    for one in (listed := as_list(change)):
        if not isinstance(one, Intervention):
            raise ValueError(f"Expected a Scale, Patch, Block or Edit, or a list of them, not {one!r:.80}.")
    return listed


def prepared(model: Model, passages: Sequence[P], interventions: Iterable[Intervention]) -> list[P]:
    for one in interventions:
        passages = [one.prepare(model, passage) for passage in passages]
    return list(passages)


@contextmanager
def applied(model: Model, change: Changes) -> Iterator[Model]:
    """Inside the block, every verb that this thread calls sees the changed model.

    The interventions of a list act in order, each on what the one before has left. The model's own weights
    are never written to.
    """
    interventions = as_interventions(change)
    early = {one: isolated(one.steps)(model) for one in interventions if one.reads_unchanged}
    with ExitStack() as stack:
        for one in interventions:
            stack.enter_context(isolated(one.context)(model))
        stepping = [one for one in interventions if not one.only_weights]
        bound = [(one, early[one] if one.reads_unchanged else isolated(one.steps)(model)) for one in stepping]
        with scoped(in_force={model.bridge: (*current().in_force.get(model.bridge, ()), *bound)}):
            yield model
