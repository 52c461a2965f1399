"""The slow, obvious judge of every fast path: plain `transformers`, torch hooks, one prompt at a time."""

from contextlib import ExitStack

import torch
import transformers as hf

# What the architectures call the list of blocks, and within a block the attention's and the FFN's last parts.
BLOCKS = "model.layers model.language_model.layers model.decoder.layers transformer.h gpt_neox.layers"
BLOCKS += " bert.encoder.layer roberta.encoder.layer"
ATTENTION = (
    "self_attn.o_proj self_attn.dense self_attn.out_proj linear_attn.out_proj attn.c_proj attn.out_proj"
)
ATTENTION += " attn.attention.out_proj attn.Wo attention.dense self_attention.dense attention.output.dense"
DOWN = "mlp.down block_sparse_moe.down mlp.down_proj mlp.c_proj mlp.fc_out mlp.fc2 fc2 mlp.Wo"
DOWN += " mlp.dense_4h_to_h output.dense"


def path_in(module, paths):
    return next(path for path in paths.split() if path in dict(module.named_modules()))


class AsDense(torch.nn.Module):
    """A mixture, or a narrow FFN, as one FFN of `size` neurons: every expert runs on every token."""

    def __init__(self, ffn, size):
        super().__init__()
        self.ffn, self.routing = ffn, torch.nn.Identity()
        self.experts, self.shared, values = self.parts(ffn)
        self.down = torch.nn.Linear(size, values.shape[1], bias=False)
        self.down.weight.data = torch.nn.functional.pad(values.T, (0, size - len(values)))

    @staticmethod
    def parts(ffn):
        experts = getattr(ffn, "experts", None)
        shared = getattr(ffn, "shared_expert", getattr(ffn, "shared_experts", None)) if experts else ffn
        values = [*(experts.down_proj if experts.is_transposed else experts.down_proj.mT)] if experts else []
        return experts, shared, torch.cat(values + ([shared.down_proj.weight.T] if shared else []))

    def forward(self, x):
        ffn, experts, shared, parts, bias = self.ffn, self.experts, self.shared, [], 0
        if experts:
            _, weights, chosen = (ffn.gate if hasattr(ffn, "gate") else ffn.router)(x[0])
            routing = self.routing(
                torch.zeros(x.shape[1], len(experts.down_proj)).scatter(1, chosen, weights)[None]
            )
            for number, keys in enumerate(experts.gate_up_proj):
                both = x @ keys + experts.gate_up_proj_bias[number] if experts.has_bias else x @ keys.T
                parts.append(experts._apply_gate(both) * routing[..., number, None])
            bias = routing @ experts.down_proj_bias if experts.has_bias else 0
        if shared:
            gain = ffn.shared_expert_gate(x).sigmoid() if hasattr(ffn, "shared_expert_gate") else 1
            parts.append(gain * shared.act_fn(shared.gate_proj(x)) * shared.up_proj(x))
        activations = torch.cat(parts, dim=-1)
        output = self.down(
            torch.nn.functional.pad(activations, (0, self.down.in_features - activations.shape[-1]))
        )
        return (output + bias, None) if experts and experts.has_bias else output + bias


def loader_for(config):
    masked = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING
    return hf.AutoModelForMaskedLM if masked else hf.AutoModelForCausalLM


class Oracle:
    def __init__(self, source):
        loader = loader_for(hf.AutoConfig.from_pretrained(source))
        self.masked = loader is hf.AutoModelForMaskedLM
        self.model = loader.from_pretrained(source, attn_implementation="eager", dtype=torch.float32)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(source)
        self.blocks = self.model.get_submodule(path_in(self.model, BLOCKS))
        self._make_dense()
        self.model.eval().requires_grad_(False)
        self.attention, self.down = path_in(self.blocks[-1], ATTENTION), path_in(self.blocks[-1], DOWN)

    def _make_dense(self):
        name = "block_sparse_moe" if hasattr(self.blocks[0], "block_sparse_moe") else "mlp"
        ffns = [getattr(block, name, None) for block in self.blocks]
        routed = any(hasattr(ffn, "experts") for ffn in ffns)
        if routed or len({getattr(ffn, "intermediate_size", 0) for ffn in ffns}) > 1:
            ids = torch.arange(5, 15)[None]
            before, size = self.model(ids).logits, max(len(AsDense.parts(ffn)[2]) for ffn in ffns)
            for block, ffn in zip(self.blocks, ffns, strict=True):
                setattr(block, name, AsDense(ffn, size))
            torch.testing.assert_close(self.model(ids).logits, before, atol=1e-4, rtol=0)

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
        attention, down = block.get_submodule(path_in(block, ATTENTION)), block.get_submodule(self.down)

        def rows(x):  # OPT's FFN has no axis for them, and Falcon adds to its output in place.
            return function(x.reshape(1, -1, x.shape[-1])).view(x.shape).clone()

        if site in ("neurons", "channels"):
            module = down if site == "neurons" else attention
            return module.register_forward_pre_hook(lambda _, inputs: (rows(inputs[0]),))
        ffn = block.get_submodule(self.down.rpartition(".")[0])
        module = {
            "embedding": self.model.get_input_embeddings(),
            "attention": attention,
            "routing": getattr(ffn, "routing", None),
            "ffn": ffn if isinstance(ffn, AsDense) else down,
            "residual": block,
        }[site]
        return module.register_forward_hook(
            lambda _, __, out: (rows(out[0]), *out[1:]) if isinstance(out, tuple) else rows(out)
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
