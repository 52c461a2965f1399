"""How far the default integrated gradients, and the paper's 20 points, are from the converged integral."""

import numpy as np
import torch
from _facts import BERT, GPT2, dense, distance, one_token_facts
from jaxtyping import Float
from torch import Tensor

import ffnmem
from ffnmem.engine.batches import Batch
from ffnmem.engine.variants import Change, Read, Variant
from ffnmem.model.prompts import Prompt, encode

SETTLED = 0.001


def gauss_legendre(batch: Batch[Prompt], layers: list[int], nodes: int) -> Float[Tensor, "layer neuron"]:
    (prompt,) = batch.prompts
    points, weights = np.polynomial.legendre.leggauss(nodes)
    variants = [
        Variant(
            prompt,
            [Change("neurons", layer, prompt.answer, scale=(x + 1) / 2)],
            [Read("neurons", layer, prompt.answer)],
        )
        for layer in layers
        for x in points.tolist()
    ]
    outcomes = batch.run(variants, gradient=True)
    slopes = torch.stack([o.prob * (o.values[0] * o.gradients[0]).sum(0).cpu().double() for o in outcomes])
    return torch.from_numpy(weights / 2) @ slopes.view(len(layers), nodes, -1)


def converged(model: ffnmem.Model, prompt: Prompt) -> Float[Tensor, "layer neuron"]:
    """Double each layer's Gauss–Legendre nodes until its scores move by under 0.1% of all the scores."""
    batch, layers, nodes = Batch(model, [prompt]), list(range(model.n_layers)), 2
    scores = gauss_legendre(batch, layers, nodes)
    while layers:
        nodes *= 2
        finer = gauss_legendre(batch, layers, nodes)
        moved = (finer - scores[layers]).norm(dim=1)
        scores[layers] = finer
        layers = [layer for layer, step in zip(layers, moved, strict=True) if step > SETTLED * scores.norm()]
    return scores


def main() -> None:
    for name in (BERT, GPT2):
        model = ffnmem.load_model(name)
        facts = one_token_facts(model, 16)
        truth = torch.stack([converged(model, prompt) for prompt in encode(model, facts)])
        errors = {}
        for steps in (None, 20):
            table = ffnmem.attribute(model, facts, method="integrated_gradients", steps=steps, top_k=None)
            errors[steps] = error = distance(dense(model, table), truth)
            print(f"{name}, steps={steps}: off by {error.mean():.2%} on average, {error.max():.2%} at worst")
        print(f"  the default is the nearer on {(errors[None] <= errors[20]).sum()} of {len(facts)} prompts")


if __name__ == "__main__":
    main()
