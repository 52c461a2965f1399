"""A fact's circuit: the subject's neurons, the heads that carry them to the answer, and the neurons there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ffnmem.engine.reading import by_site, every_layer
from ffnmem.engine.relevance import direct_paths
from ffnmem.engine.schedule import keeping_openings
from ffnmem.engine.variants import SITES, Outcome, Variant, change_units
from ffnmem.facts.fact import Fact, Facts
from ffnmem.localise.carrying import random_neurons
from ffnmem.localise.controls import Pool, pool_of
from ffnmem.localise.edges import KINDS, Node, Paths
from ffnmem.localise.erasure import Choice
from ffnmem.localise.folds import Evidence, gather
from ffnmem.localise.graph_export import write_graph
from ffnmem.localise.routes import Route, few_heads
from ffnmem.localise.sentences import about_circuit, carries_enough
from ffnmem.localise.swaps import Bench, Swap, fact_swaps
from ffnmem.localise.transplant import carriers, first_scores
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import encode_fact, first_prompt
from ffnmem.model.scope import isolated
from ffnmem.splitting import seed_for, splits
from ffnmem.statistics import interval, ratio
from ffnmem.units import Kind, Pairs, unit_columns
from ffnmem.validation import check_count

_CHOOSING, _RANKING, _JUDGING = 12, 3, 6
_ANSWER_NEURONS, _KEPT_EDGES, _EXACT_EDGES = 20, 300, 50
# The number of subject neurons is the smallest of `_SIZES` that carries `_CARRIED` times as much of the
# answer as the best size does, or as the fact's own prompt does if that is less. This is measured on some of
# the swaps on which the neurons were chosen.
_SIZES, _CARRIED = (10, 50, 200, 400, 800, 1600), 0.95

Row = tuple[str, str, str, int, float, float, float]


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """A fact's circuit in three stages, each with its units best first, and the tests of those stages.

    subject_neurons: The neurons whose activations at the subject are transplanted (copied) into other
        subjects' prompts. Their `score` serves only to rank them.
    heads, answer_neurons: The units at the answer's position that pass the transplant on. `score` is the
        exact fall of the transplanted answer's log-probability when the unit alone is frozen at the value
        that it has without the transplant. `estimate` is the gradient's estimate of that fall.
    tests: Each `stage`'s necessity and sufficiency on held-out wordings and subjects, with its first `k`
        units or matched random ones. The "writes" rows give the shares of the answer that heads and FFNs at
        the answer's position add directly to the logits.
    edges: The strongest direct paths in one prompt, from `source` to `target`, which are ids in `nodes`.
        `estimate` and, for the strongest 50, `exact` are in nats.
    nodes: That prompt's tokens, the units and the answer.
    """

    subject_neurons: pd.DataFrame
    heads: pd.DataFrame
    answer_neurons: pd.DataFrame
    edges: pd.DataFrame
    tests: pd.DataFrame
    nodes: pd.DataFrame
    model_name: str

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    @property
    def sentences(self) -> list[str]:
        """A line for each stage."""
        lines = about_circuit(self.tests, self.heads)
        if self.carries:
            heads, neurons = self.tests.query("test == 'writes'")["value"]
            lines[-1] += f" Heads write {heads:z.0%} of the answer directly, and FFNs {neurons:z.0%}."
        return lines

    @property
    def carries(self) -> bool:
        """Whether the subject's neurons carry enough of the answer for the later stages to mean anything."""
        return carries_enough(self.tests)

    def save_graph(self, path: str | PathLike[str]) -> Path:
        """Write the circuit as the JSON attribution graph that Neuronpedia and circuit-tracer view."""
        return write_graph(self.nodes, self.edges, self.model_name, Path(path).expanduser())


@splits(whole=True)
@isolated
def circuit(model: Model, fact: Fact, *, controls: Facts | None = None, seed: int = 0) -> Circuit:
    """Transplant a fact's subject neurons into other subjects' prompts, and follow them to the answer.

    Units are ranked by gradients on two thirds of the wordings and subjects, and then measured exactly. The
    tests use the other third. `controls` holds the other subjects, as for `verify`.
    """
    if not isinstance(fact, Fact):
        raise ValueError(f"circuit takes one Fact, not a {type(fact).__name__}.")
    check_count("seed", seed, minimum=0)
    first_prompt(model, fact).positions("subject")  # refuses a fact that has none
    pool = pool_of(model, [fact], controls, seed)
    evidence = gather(pool, encode_fact(model, fact.with_answer(fact.answer)), controlled=False)
    with keeping_openings(model, evidence.wordings):
        return _circuit(pool, fact, evidence)


def _circuit(pool: Pool, fact: Fact, evidence: Evidence) -> Circuit:
    model = pool.model
    choosing, judging = (
        fact_swaps(model, part.wordings, part.peers, n)
        for part, n in zip(evidence.folds[0], (_CHOOSING, _JUDGING), strict=True)
    )
    shown = fact_swaps(model, [min(evidence.wordings, key=lambda p: (p.wording, len(p)))], evidence.peers, 1)
    if not (choosing and judging and shown):
        raise ValueError(
            f"A circuit needs other subjects like {fact.subject!r} with other answers, and none were "
            "found. Give some in controls=."
        )
    bench = Bench(model, choosing, "neurons", screen=pool.screen)
    subject = _subject_neurons(bench)
    ranking = Route(bench, choosing[:_RANKING], subject.units, gradient=True)
    stages = {"subject_neuron": (subject, None), "head": ranking.best("head", few_heads(model))}
    stages["answer_neuron"] = ranking.best("neuron", _ANSWER_NEURONS)
    units = {stage: choice.units for stage, (choice, _) in stages.items()}

    bench = Bench(model, [*judging, *shown], "neurons")
    rng = np.random.default_rng(seed_for(pool.seed, fact.id, "circuit"))
    tests = _tests(Route(bench, judging, subject.units), units, rng)
    tables = {
        stage: pd.DataFrame(
            {"fact": str(fact.id), **unit_columns(model, KINDS[stage], choice.units), "score": choice.scores}
            | ({} if estimates is None else {"estimate": estimates})
        )
        for stage, (choice, estimates) in stages.items()
    }
    nodes, edges = _graph(Route(bench, shown, subject.units, gradient=True), units, tables)
    table = pd.DataFrame(tests, columns=["stage", "test", "choice", "k", "value", "low", "high"])
    table.insert(0, "fact", str(fact.id))
    return Circuit(*tables.values(), edges, table, nodes, model.name)  # type: ignore[call-arg]


def _subject_neurons(bench: Bench) -> Choice:
    sizes = [k for k in _SIZES if 20 * k <= bench.model.n_layers * bench.model.n_neurons] or _SIZES[:1]
    (scores,) = carriers(bench, first_scores(bench), [bench.swaps], sizes[min(2, len(sizes) - 1)])
    best, swaps = Choice.best(scores, sizes[-1]), bench.swaps[-4:]
    outcomes = bench.batch.run(
        Variant(s.base, bench.transplant(s, best.units[:k])) for k in sizes for s in swaps
    )
    carried = _probs(outcomes).reshape(len(sizes), -1).sum(1) / sum(bench.clean[s.source].prob for s in swaps)
    k = sizes[int(np.argmax(carried >= _CARRIED * min(carried.max(), 1)))]
    return Choice(best.units[:k], best.scores[:k])


def _tests(route: Route, units: dict[str, Pairs], rng: np.random.Generator) -> Iterator[Row]:
    """The rows of `Circuit.tests`.

    For the subject's neurons, a value is a share of the effect of replacing the whole subject. For the later
    stages, it is a share of the transplant's effect.
    """
    bench, swaps = route.bench, route.swaps
    base, moved = (_probs([runs[swap].outcome for swap in swaps]) for runs in (route.base, route.moved))
    source = _probs([bench.clean[swap.source] for swap in swaps])

    def share(parts: np.ndarray, whole: np.ndarray) -> tuple[float, float, float]:
        return interval(np.c_[parts, whole - base], ratio)

    def undone(swap: Swap, own: Pairs) -> Variant:
        shift = bench.donated(swap.source, swap.base, "neurons")
        return Variant(swap.source, change_units(own, swap.source.subject, shift=shift))

    found = units["subject_neuron"]
    for choice, own in {"found": found, "random": random_neurons(bench, swaps[0], found, rng)}.items():
        variants = [v for s in swaps for v in (Variant(s.base, bench.transplant(s, own)), undone(s, own))]
        given, taken = _probs(bench.batch.run(variants)).reshape(-1, 2).T
        yield "subject_neurons", "necessity", choice, len(found), *share(source - taken, source)
        yield "subject_neurons", "sufficiency", choice, len(found), *share(given - base, source)
    for stage, kind in (("head", KINDS["head"]), ("answer_neuron", KINDS["answer_neuron"])):
        found = units[stage]
        for choice, own in {"found": found, "random": route.random(kind, found, rng)}.items():
            fewer = [k for k in (1, 2, 4, 8) if k < len(found) and (kind, choice) == ("head", "found")]
            sizes = [*fewer, len(found)]
            held = route.run(route.setting(s, kind, own[:k], route.base[s]) for k in sizes for s in swaps)
            for k, probs in zip(sizes, _probs(held).reshape(len(sizes), -1), strict=True):
                yield f"{stage}s", "necessity", choice, k, *share(moved - probs, moved)
            yield (
                f"{stage}s",
                "sufficiency",
                choice,
                len(found),
                *share(_probs(_alone(route, kind, own)) - base, moved),
            )
    for stage, written in zip(("heads", "answer_neurons"), (writes := _writes(route)).T, strict=True):
        yield stage, "writes", "all", 0, *interval(np.c_[written, writes.sum(1)], ratio)


def _alone(route: Route, kind: Kind, units: Pairs) -> list[Outcome]:
    """The runs that test whether the units are sufficient.

    For heads, the transplant is made and all other heads are frozen. For neurons, no transplant is made, and
    the neurons are given the activations that they have under the transplant.
    """
    if kind == "neuron":
        return route.bench.batch.run(route.setting(s, kind, units, route.moved[s]) for s in route.swaps)
    others = np.ones((route.model.n_layers, route.model.n_heads), dtype=bool)
    others[tuple(units.T)] = False
    return route.holding(kind, np.argwhere(others))


def _writes(route: Route) -> np.ndarray:
    """What the change of all heads, and of all FFNs, at the answer adds to the margin by the direct path."""
    model = route.model
    variants = [
        Variant(s.base, reads=every_layer(model, s.base.answer, *SITES.values()), objective=s.margin)
        for s in route.swaps
    ]
    with direct_paths(model):
        outcomes = route.run(variants, gradient=True)
    slopes = [by_site(model, list(SITES.values()), outcome.gradients) for outcome in outcomes]
    kinds: tuple[Kind, ...] = ("head", "neuron")
    return np.array(
        [
            [float((route.gap(s, k) * own[SITES[k]]).sum()) for k in kinds]
            for s, own in zip(route.swaps, slopes, strict=True)
        ]
    )


def _graph(
    route: Route, units: dict[str, Pairs], tables: dict[str, pd.DataFrame]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Positions are the fact's own prompt's. Edges are measured in a peer's, under the transplant."""
    model, prompt = route.model, route.swaps[0].source
    roles = dict.fromkeys(prompt.answer, "answer") | dict.fromkeys(prompt.subject, "subject")
    rows: list[dict[str, Any]] = [
        {
            "node": f"token {n}",
            "stage": "token",
            "layer": -1,
            "place": prompt.ids[n],
            "position": n,
            "name": token,
            "role": roles.get(n, ""),
        }
        for n, token in enumerate(prompt.tokens)
    ]
    top = {
        "stage": "answer",
        "layer": model.n_layers,
        "place": prompt.targets[0],
        "position": prompt.answer[0],
    }
    rows.append({"node": "answer", **top, "name": prompt.fact.answer, "role": "answer"})
    ids = {Node("answer", model.n_layers, 0): "answer"}
    for stage, table in tables.items():
        names = table.drop(columns=["fact", "score", "estimate"], errors="ignore").astype(str)
        role, position = (
            ("subject", prompt.subject[-1]) if stage == "subject_neuron" else ("answer", prompt.answer[0])
        )
        for (layer, place), parts, score in zip(
            units[stage].tolist(), names.to_numpy(), table["score"], strict=True
        ):
            name = ("." if stage == "head" else "·").join(parts)
            ids[Node(stage, layer, place)] = node = f"{stage} {name}"
            rows.append(
                {
                    "node": node,
                    "stage": stage,
                    "layer": layer,
                    "place": place,
                    "position": position,
                    "name": name,
                    "role": role,
                    "score": score,
                }
            )
    paths = Paths(route)
    estimates = paths.estimates(list(ids))
    strongest = sorted(estimates, key=lambda edge: -abs(estimates[edge]))[:_KEPT_EDGES]
    edges = pd.DataFrame(
        [(ids[e.source], ids[e.target], estimates[e]) for e in strongest],
        columns=["source", "target", "estimate"],
    )
    return pd.DataFrame(rows), edges.assign(exact=pd.Series(paths.exact(strongest[:_EXACT_EDGES])))


def _probs(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.array([outcome.prob for outcome in outcomes])
