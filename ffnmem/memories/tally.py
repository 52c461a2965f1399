"""The running result of a scan for triggers, and how the results of two stretches of text merge."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Tally:
    """The triggers and totals of some consecutive texts. Its size doesn't grow with their number.

    totals: A row for each neuron, with the `sum` of its activations and the count of tokens it `fired` on.
    best: The same number of rows for each neuron in turn, best first: `activation`, and `place`, which is
        a row of `places` or −1 for an empty rank.
    places: The tokens that `best` names, in order. `text` counts from the first of these texts, and
        `view` is a hash of the token's position and of the context that it can attend to.
    """

    totals: pd.DataFrame
    best: pd.DataFrame
    places: pd.DataFrame
    texts: int
    tokens: int

    def activations(self) -> np.ndarray:
        return self.best["activation"].to_numpy().reshape(len(self.totals), -1)


def join(earlier: Tally, later: Tally) -> Tally:
    """The tally of two tallies' texts end to end. Of equal activations the earlier comes first."""
    both = np.hstack([earlier.activations(), later.activations()])
    count, top_k = len(both), both.shape[1] // 2
    side, rank = np.divmod(np.argsort(-both, axis=1, kind="stable")[:, :top_k], top_k)
    rows = (side * count + np.arange(count)[:, None]) * top_k + rank

    moved = later.best["place"].where(later.best["place"] < 0, later.best["place"] + len(earlier.places))
    best = pd.concat([earlier.best, later.best.assign(place=moved)]).take(rows.ravel())
    places = pd.concat([earlier.places, later.places.assign(text=later.places["text"] + earlier.texts)])
    place = earliest_twins(best["place"].to_numpy().reshape(count, top_k), places["view"].to_numpy())
    used, renumbered = used_places(place.ravel(), len(places))
    return Tally(
        earlier.totals + later.totals,
        best.assign(place=renumbered).reset_index(drop=True),
        places.take(used).reset_index(drop=True),
        earlier.texts + later.texts,
        earlier.tokens + later.tokens,
    )


def earliest_twins(place: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Break ties between tokens with identical contexts in favour of the earliest.

    "The capital" has the same activations wherever it opens a text, but rounding varies with the batch. So
    if a neuron's triggers hold n tokens of one view, they are replaced by the corpus's first n of that view.
    """
    order = np.argsort(views, kind="stable")
    first, last = (np.searchsorted(views[order], views, side) for side in ("left", "right"))
    row, rank = np.nonzero(np.append(last - first > 1, False)[place])
    twins = pd.DataFrame({"row": row, "first": first[place[row, rank]]})
    place = place.copy()
    place[row, rank] = order[twins["first"] + twins.groupby(["row", "first"]).cumcount()]
    return place


def used_places(place: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices among `count` that occur in `place`, and `place` renumbered to index only those."""
    used = np.flatnonzero(np.bincount(place[place >= 0], minlength=count))
    numbers = np.full(count + 1, -1, dtype=np.int32)
    numbers[used] = np.arange(len(used))
    return used, numbers[place]
