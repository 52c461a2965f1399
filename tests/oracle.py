"""The slow, obvious judge of every fast path: plain `transformers`, torch hooks, one prompt at a time."""

from contextlib import ExitStack

import torch
import transformers as hf

# The list of blocks, and within a block the attention's and the FFN's last projections.
LLAMA = ("model.layers", "self_attn.o_proj", "mlp.down_proj")
PATHS = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h"),
    "bloom": ("transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
    "bert": ("bert.encoder.layer", "attention.output.dense", "output.dense"),
    "roberta": ("roberta.encoder.layer", "attention.output.dense", "output.dense"),
}


class Oracle:
    def __init__(self, source):
        kind = hf.AutoConfig.from_pretrained(source).model_type
        self.masked = kind in ("bert", "roberta")
        loader = hf.AutoModelForMaskedLM if self.masked else hf.AutoModelForCausalLM
        self.model = loader.from_pretrained(source, attn_implementation="eager", dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(source)
        blocks, self.attention, self.down = PATHS.get(kind, LLAMA)
        self.blocks = self.model.get_submodule(blocks)

    def encode(self, before, answer, after=""):
        """Ids, answer positions and targets for text that is already spaced and ended."""
        targets = self.tokenizer(answer, add_special_tokens=False).input_ids
        ids = self.tokenizer(before).input_ids
        if not self.masked:
            return ids + targets[:-1], range(len(ids) - 1, len(ids) - 1 + len(targets)), targets
        rest = self.tokenizer(after, add_special_tokens=False).input_ids
        masks = [self.tokenizer.mask_token_id] * len(targets)
        return ids[:-1] + masks + rest + ids[-1:], range(len(ids) - 1, len(ids) - 1 + len(targets)), targets

    def hook(self, site, layer, function):
        """Pass a site's (row, position, unit) tensor through `function` until the context ends."""
        block = self.blocks[layer]
        if site in ("neurons", "channels"):
            module = block.get_submodule(self.down if site == "neurons" else self.attention)
            return module.register_forward_pre_hook(lambda _, inputs: (function(inputs[0]),))
        module = {
            "embedding": self.model.get_input_embeddings(),
            "attention": block.get_submodule(self.attention),
            "ffn": block.get_submodule(self.down),
            "residual": block,
        }[site]
        return module.register_forward_hook(
            lambda _, __, out: (function(out[0]), *out[1:]) if isinstance(out, tuple) else function(out)
        )

    def log_probs(self, ids, answer, hooks=()):
        """The vocabulary's log-probabilities at the answer. `hooks` holds (site, layer, function)."""
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(self.hook(*hook))
            return self.model(torch.tensor([list(ids)])).logits[0, list(answer)].log_softmax(-1)

    def logprob(self, ids, answer, targets, hooks=()):
        return self.log_probs(ids, answer, hooks)[range(len(targets)), list(targets)].sum()

    def of(self, prompt, hooks=()):
        """The answer's log-probability for one of ffnmem's encoded prompts."""
        return self.logprob(prompt.ids, prompt.answer, prompt.targets, hooks)

    def read(self, prompt, site="neurons", hooks=()):
        """A site's values after `hooks`, and the log-probability's gradient, as (layer, position, unit)."""
        seen = []

        def keep(x):
            seen.append(x.clone() if x.requires_grad else x.clone().requires_grad_())
            return seen[-1]

        logprob = self.of(prompt, [*hooks, *((site, layer, keep) for layer in range(len(self.blocks)))])
        return torch.cat(seen).detach(), torch.cat(torch.autograd.grad(logprob, seen))


def scaled(pairs, positions, scale=0.0, shift=None, site="neurons"):
    """Hooks that scale each (layer, unit) at the positions, and add `shift[layer, ..., unit]`."""

    def hook(layer, unit):
        def change(x):
            x = x.clone()
            extra = 0 if shift is None else shift[layer, ..., unit]
            x[0, list(positions), unit] = scale * x[0, list(positions), unit] + extra
            return x

        return site, layer, change

    return [hook(int(layer), int(unit)) for layer, unit in pairs]
