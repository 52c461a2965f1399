"""A circuit as an attribution graph, in the JSON format that Neuronpedia and circuit-tracer view."""

import json
import re
from pathlib import Path

import pandas as pd

import ffnmem

_TYPES = {"token": "embedding", "answer": "logit", "head": "attention head"}
# The format has one numbering for a layer's features, so heads are numbered after any model's neurons.
_FIRST_HEAD = 10**7


def write_graph(nodes: pd.DataFrame, edges: pd.DataFrame, model_name: str, path: Path) -> Path:
    """Units without an edge are left out. An edge's weight is its exact effect, or else its estimate.

    The viewers keep the nodes whose `influence` is under a threshold. It is the share of all the edges'
    weight that leaves this node and the stronger ones.
    """
    weights = edges["exact"].fillna(edges["estimate"])
    strength = weights.abs().groupby(edges["source"]).sum().sort_values(ascending=False)
    influence = strength.cumsum() / max(strength.sum(), 1e-30)
    linked = nodes["node"].isin([*edges["source"], *edges["target"]]) | nodes["stage"].isin(
        ["token", "answer"]
    )
    listed = {}
    for row in nodes[linked].itertuples():
        layer = {"token": "E", "answer": str(row.layer + 1)}.get(row.stage, str(row.layer))
        feature = int(row.place) + _FIRST_HEAD * (row.stage == "head")
        name = f"{layer}_{feature}_{row.position}"
        listed[row.node] = {
            "node_id": name,
            "jsNodeId": name,
            "feature": feature,
            "layer": layer,
            "ctx_idx": int(row.position),
            "feature_type": _TYPES.get(row.stage, "mlp neuron"),
            "clerp": row.name if row.stage in ("token", "answer") else row.node.replace("_", " "),
            "influence": None
            if row.stage == "answer"
            else float(influence.get(row.node, row.stage != "token")),
            "is_target_logit": row.stage == "answer",
        }
    tokens = nodes.loc[nodes["stage"] == "token", "name"].tolist()
    metadata = {
        "slug": re.sub(r"\W+", "-", path.stem),
        "scan": model_name,
        "prompt_tokens": tokens,
        "prompt": "".join(tokens),
    }
    metadata["info"] = {"generator": {"name": "ffnmem", "version": ffnmem.__version__}}
    links = [
        {"source": listed[source]["node_id"], "target": listed[target]["node_id"], "weight": float(weight)}
        for source, target, weight in zip(edges["source"], edges["target"], weights, strict=True)
    ]
    graph = {"metadata": metadata, "qParams": {}, "nodes": list(listed.values()), "links": links}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(graph, ensure_ascii=False, allow_nan=False), "utf-8")
    except OSError as error:
        raise ValueError(f"Can't write {path}: {error}") from error
    return path
