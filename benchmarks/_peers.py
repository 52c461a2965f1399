"""Other ways to do attribution's work, as their users run them, on one prompt whose answer is one token."""

from collections.abc import Callable
from functools import partial

import torch
from captum.attr import IntegratedGradients
from jaxtyping import Float, Int
from knowledge_neurons import KnowledgeNeurons
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from ffnmem import Model
from ffnmem.model.prompts import Prompt

STEPS = 20


class Peers:
    """A plain `transformers` model and a plain bridge, with their weights frozen."""

    def __init__(self, model: Model) -> None:
        self.masked, self.device = model.masked, model.device
        loader = AutoModelForMaskedLM if self.masked else AutoModelForCausalLM
        load = partial(loader.from_pretrained, model.name, dtype=torch.float32)
        self.plain = load().to(self.device).eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(model.name)
        twin = load(attn_implementation="eager").to(self.device)
        self.bridge = (
            TransformerBridge.boot_transformers(model.name, hf_model=twin).eval().requires_grad_(False)
        )

    def plain_loop(self, prompt: Prompt, layer: int) -> Float[Tensor, " neuron"]:
        """One forward and backward pass of 20 rows."""
        return self._left_sum(self._plain_logits, prompt, layer)

    def hooks(self, prompt: Prompt, layer: int) -> Float[Tensor, " neuron"]:
        return self._left_sum(self._hooked_logits, prompt, layer)

    def captum(self, prompt: Prompt, layer: int) -> Float[Tensor, " neuron"]:
        def prob(gates: Tensor) -> Tensor:
            return self._plain_logits(prompt, layer, gates).softmax(-1)[:, prompt.targets[0]]

        ones = torch.ones(1, 4 * self.plain.config.hidden_size, device=self.device)
        return IntegratedGradients(prob).attribute(ones, n_steps=STEPS, method="riemann_left")[0].float()

    def knowledge_neurons(self, prompt: Prompt, layer: int, batch_size: int) -> Float[Tensor, " neuron"]:
        """Its 20 points include both ends, and on GPT-2 it scales the neurons before GELU."""
        tool = KnowledgeNeurons(self.plain, self.tokenizer, "bert" if self.masked else "gpt2", self.device)
        text = self.tokenizer.decode(prompt.ids[1:-1] if self.masked else prompt.ids)
        answer = self.tokenizer.decode(prompt.targets)
        return tool.get_scores_for_layer(text, answer, layer, batch_size=batch_size, steps=STEPS)

    @torch.no_grad()
    def hooked_ablation(
        self, prompt: Prompt, layer: int, neurons: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        """The answer's log-probability with one neuron zeroed in each row."""
        gates = torch.ones(len(neurons), self.bridge.cfg.d_mlp, device=self.device)
        gates[range(len(neurons)), neurons] = 0
        return self._hooked_logits(prompt, layer, gates).log_softmax(-1)[:, prompt.targets[0]]

    def _left_sum(self, logits: Callable[..., Tensor], prompt: Prompt, layer: int) -> Tensor:
        scales = torch.arange(STEPS, device=self.device)[:, None] / STEPS
        gates = scales.repeat(1, 4 * self.plain.config.hidden_size).requires_grad_()
        prob = logits(prompt, layer, gates).softmax(-1)[:, prompt.targets[0]]
        return torch.autograd.grad(prob.sum(), gates)[0].mean(0)

    def _plain_logits(self, prompt: Prompt, layer: int, gates: Float[Tensor, "row neuron"]) -> Tensor:
        path = "bert.encoder.layer.{}.output.dense" if self.masked else "transformer.h.{}.mlp.c_proj"
        down = self.plain.get_submodule(path.format(layer))
        with down.register_forward_pre_hook(lambda _, inputs: _gated(inputs[0], prompt, gates)):
            return self.plain(self._rows(prompt, gates)).logits[:, prompt.answer[0]]

    def _hooked_logits(self, prompt: Prompt, layer: int, gates: Float[Tensor, "row neuron"]) -> Tensor:
        hook = (f"blocks.{layer}.mlp.out.hook_in", lambda x, hook: _gated(x, prompt, gates))
        return self.bridge.run_with_hooks(self._rows(prompt, gates), fwd_hooks=[hook])[:, prompt.answer[0]]

    def _rows(self, prompt: Prompt, gates: Tensor) -> Int[Tensor, "row position"]:
        return torch.tensor([prompt.ids] * len(gates), device=self.device)


def _gated(
    x: Float[Tensor, "row position neuron"], prompt: Prompt, gates: Float[Tensor, "row neuron"]
) -> Tensor:
    gated = x.clone()
    gated[:, prompt.answer[0]] = x[:, prompt.answer[0]] * gates
    return gated
