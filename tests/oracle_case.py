"""A model beside its oracle, with the facts, texts and neurons that `tests.every_verb` tries on them."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from ffnmem.units import Units, existing, unit_columns

TOLERANCE = 1e-3
FACT = Fact("The capital of France is", "Paris", subject="France")
OTHER = Fact("The capital of Japan is", "Tokyo", subject="Japan")
FACTS = [FACT, Fact("Far from here, in Peru, they all speak", "Spanish", subject="Peru")]
TEXTS = ["The capital of Peru is Lima.", "In Spain the food is good, and it is warm.", "Japan is far."]
NORMS_AFTER_FFN = ("post_feedforward_layernorm", "post_mlp_layernorm")


class Case:
    def __init__(self, model, judge):
        self.model, self.judge, self.last = model, judge, model.n_layers - 1
        self.prompts = encode(model, FACTS)
        self.prompt = self.prompts[0]
        every = np.argwhere(existing(model, "neuron"))
        self.pairs = every[np.random.default_rng(0).permutation(len(every))[:24]]
        self.neurons = pd.DataFrame(unit_columns(model, "neuron", self.pairs))

    def places(self, table):
        """The (layer, place) of each of a table's rows."""
        rows = Units.parse(table.drop(columns="fact", errors="ignore")).checked(self.model).rows
        return np.frombuffer(rows, np.int64).reshape(-1, 3)[:, 1:].tolist()

    def scored(self, method, **options):
        table = ffnmem.attribute(self.model, FACTS, method=method, **options)
        return [(p, table[table["fact"] == p.fact.id]) for p in self.prompts]

    def head(self, states):
        """The logits if the last block gave these states."""
        with self.judge.hook("residual", self.last, lambda _: states[None]):
            return self.judge.model(torch.full((1, len(states)), 5)).logits[0]

    def part(self, layer, *names):
        modules = dict(self.judge.blocks[layer].named_modules())
        return next((modules[name] for name in names if name in modules), None)

    def post_norm(self, layer):
        before = getattr(self.judge.model.config, "do_layer_norm_before", True)
        return self.part(layer, "output.LayerNorm", *["final_layer_norm"] * (not before))

    def value(self, layer, neuron):
        down = self.part(layer, self.judge.down)
        return down.weight[:, neuron] if isinstance(down, torch.nn.Linear) else down.weight[neuron]

    def with_ffn(self, prompt, layer, written):
        """The stream if the FFN wrote this, at the scale that any norm after it has on its real output."""
        with ExitStack() as stack:
            if norm := self.part(layer, *NORMS_AFTER_FFN):
                stack.enter_context(norm.register_forward_hook(lambda _, x, y: y / x[0] * written))
            else:
                stack.enter_context(self.judge.hook("ffn", layer, lambda x: 0 * x + written))
            if side := self.part(layer, "post_per_layer_input_norm"):
                stack.enter_context(side.register_forward_hook(lambda _, __, y: 0 * y))
            stream = self.judge.read(prompt, "residual")[0][layer]
        return stream / getattr(self.judge.blocks[layer], "layer_scalar", 1)

    def stream(self, prompt, layer):
        if not self.post_norm(layer):
            return self.with_ffn(prompt, layer, 0.0)
        seen = []
        with self.part(layer, "intermediate", "fc1").register_forward_pre_hook(
            lambda _, x: seen.append(x[0])
        ):
            self.judge.of(prompt)
        return seen[0].reshape(len(prompt), -1)

    def logprob(self, prompt, stream):
        log_probs = self.head(stream[list(prompt.answer)]).log_softmax(-1)
        return log_probs[range(len(prompt.targets)), list(prompt.targets)].sum()
