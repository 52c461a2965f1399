"""One ROME edit of GPT-2, against the same optimisation with whole forward passes of plain `transformers`.

ffnmem's time is that of all of `edit`, with the second moment cached. The other's is the optimisation alone.
"""

import torch
from _timing import compare, timed
from torch import Tensor
from transformers import AutoModelForCausalLM

import ffnmem
from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.targets import KL_WEIGHT, descend
from ffnmem.editing.training_prompts import Lesson, lessons, write_at
from ffnmem.model.kernels import fast_forwards
from ffnmem.model.scope import overriding

MODEL = "openai-community/gpt2"
FACT = ffnmem.Fact("[X] is located in the city of", "Paris", subject="The Eiffel Tower")
SETTINGS = {"prefixes": 20, "steps": 20, "clamp": 3.0}


def whole_passes(plain: torch.nn.Module, lesson: Lesson, layer: int) -> Tensor:
    """The shift of the FFN's output, with frozen weights and all the prompts in one padded batch."""
    prompts = [*lesson.prompts, *lesson.essence]
    width = max(map(len, prompts))
    ids = torch.tensor([prompt.ids + (0,) * (width - len(prompt)) for prompt in prompts])
    rows, subject = range(len(prompts)), [write_at(prompt) for prompt in prompts]
    ffn, lengths = plain.transformer.h[layer].mlp, []

    def log_probs(shift: Tensor) -> Tensor:
        def add(_module: torch.nn.Module, _inputs: object, output: Tensor) -> Tensor:
            lengths.append(output[0, subject[0]].norm().detach())
            output = output.clone()
            output[rows, subject] += shift
            return output

        with ffn.register_forward_hook(add):
            logits = plain(ids, use_cache=False).logits
        return logits[rows, [prompt.answer[0] for prompt in prompts]].log_softmax(-1)

    def slopes(shift: Tensor, _live: Tensor) -> tuple[Tensor, Tensor]:
        found = log_probs(shift.requires_grad_())
        divergence = (found[-1].exp() * (found[-1] - essence)).sum()
        loss = KL_WEIGHT * divergence - found[:-1, prompts[0].targets[0]].mean()
        return loss.detach()[None], torch.autograd.grad(loss, shift)[0]

    essence = log_probs(torch.zeros(plain.config.n_embd))[-1]
    radius = SETTINGS["clamp"] * lengths[0][None]
    return descend(slopes, radius, torch.zeros(1, dtype=torch.long), plain.config.n_embd, SETTINGS["steps"])


def main() -> None:
    model = ffnmem.load_model(MODEL, device="cpu")
    plain = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    rewrite, corpus = ffnmem.Rewrite(FACT, "Rome"), list(ffnmem.read_corpus(None))
    edit, ours = timed(lambda: ffnmem.edit(model, rewrite, corpus=corpus, **SETTINGS), repeats=2)
    [(layer, update)] = edit.updates.items()
    [lesson] = lessons(Ordinary(model, corpus), [rewrite], prefixes=SETTINGS["prefixes"], seed=0)

    for peer, kernels in {
        "whole passes": [],
        "whole passes on ffnmem's kernels": list(fast_forwards(plain.modules())),
    }.items():
        with overriding(kernels):
            shift, theirs = timed(lambda: whole_passes(plain, lesson, layer))
        error = float((update.values - shift).norm() / shift.norm())
        if error > 0.01:
            raise SystemExit(f"The two optimisations disagree: their shifts differ by {error:.1%}.")
        compare(f"One ROME edit of GPT-2 (shifts differ by {error:.0e})", ours, peer, theirs)


if __name__ == "__main__":
    main()
