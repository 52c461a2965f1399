"""Edits in sequence: which earlier facts stay, which are replaced, and which are taught again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ffnmem.editing.edits import Edit, Update
from ffnmem.editing.neighbors import Neighbors
from ffnmem.editing.training_prompts import subject_of
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.facts.rewrite import Rewrite
from ffnmem.model.language_model import Model


@dataclass(frozen=True)
class Step:
    """The rewrites that an edit will hold, and those that it must be taught.

    `updates` and `subjects` are the earlier rank-one terms that stay, and `taken` is as in `Edit`.
    """

    held: tuple[Rewrite, ...]
    taught: Sequence[Rewrite]
    updates: Mapping[int, Update]
    subjects: Sequence[str] = ()
    taken: tuple[str, ...] = ()


def checked_earlier(model: Model, after: object) -> None:
    """Refuse what `after=` can't continue."""
    if not isinstance(after, Edit):
        raise ValueError(f"after= takes an Edit, as edit and Edit.load return, not {after!r:.80}.")
    if not after.rewrites:
        raise ValueError(
            "This edit can't be continued, because it doesn't record its facts and their keys: it comes from "
            "erase, or from a file of format 1. Make its rewrites again together with the new ones, or "
            "compute the new edit inside `with earlier.applied(model):`."
        )
    after.check(model)


def next_step(
    model: Model, after: Edit | None, rewrites: Sequence[Rewrite], controls: Facts | None, *, continues: bool
) -> Step:
    """A subject has one key, so all its facts are taught again together.

    Unless the new edit `continues` the earlier one, in the same whole layers, every fact is taught again.
    """
    if after is None:
        return Step(tuple(rewrites), rewrites, {})
    pool = Neighbors(model, [*after.rewrites, *rewrites], controls, held_out=False).pool

    def names(rewrite: Rewrite) -> set[object]:
        """Two rewrites are of one fact if they share a wording, or their subject and relation."""
        fact = rewrite.fact
        return {*fact.prompts, *([(fact.subject, pool.relation(fact))] if fact.subject else [])}

    replaced = set().union(*map(names, rewrites))
    staying = [rewrite for rewrite in after.rewrites if replaced.isdisjoint(names(rewrite))]
    held = (*staying, *rewrites)
    as_facts(rewrite.fact for rewrite in held)  # refuses two facts with one id
    never = set(after.failed) - set(after.taken)
    taken = tuple(str(rewrite.fact.id) for rewrite in staying if rewrite.fact.id not in never)
    if not continues:
        return Step(held, held, {}, (), taken)
    touched = set(map(subject_of, {*rewrites, *after.rewrites}.difference(staying)))
    terms = [number for number, subject in enumerate(after.subjects) if subject not in touched]
    return Step(
        held,
        [rewrite for rewrite in held if subject_of(rewrite) in touched],
        {layer: update.only(terms) for layer, update in after.updates.items()},
        [after.subjects[number] for number in terms],
        taken,
    )
