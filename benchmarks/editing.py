"""One ROME edit of GPT-2, against the same optimisation with whole forward passes of plain `transformers`.

ffnmem's time is that of all of `edit`, with the second moment cached. The other's is the optimisation alone,
on every prompt in each step and in fp32, as in the paper. Both shifts must then give the new answer.
"""

import torch
from _timing import compare, timed
from torch import Tensor
from transformers import AutoModelForCausalLM

import ffnmem
from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.targets import KL_WEIGHT, Slopes, descend
from ffnmem.editing.training_prompts import Lesson, lessons, write_at
from ffnmem.model.kernels import fast_forwards
from ffnmem.model.scope import overriding

MODEL = "openai-community/gpt2"
FACT = ffnmem.Fact("[X] is located in the city of", "Paris", subject="The Eiffel Tower")
SETTINGS = {"prefixes": 20, "steps": 20, "clamp": 3.0}
MOST_LOSS = 0.2


def whole_passes(plain: torch.nn.Module, lesson: Lesson, layer: int) -> tuple[Tensor, Slopes]:
    """The shift of the FFN's output and its loss, with frozen weights and all prompts in one padded batch."""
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
        loss = -found[:-1, prompts[0].targets[0]].mean()
        return loss.detach()[None], torch.autograd.grad(loss + KL_WEIGHT * divergence, shift)[0]

    essence = log_probs(torch.zeros(plain.config.n_embd))[-1]
    radius = SETTINGS["clamp"] * lengths[0][None]
    owner = torch.zeros(1, dtype=torch.long)
    return descend(slopes, radius, owner, plain.config.n_embd, SETTINGS["steps"]), slopes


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
            (shift, slopes), theirs = timed(lambda: whole_passes(plain, lesson, layer))
        losses = [slopes(own[:1].clone(), torch.ones(1))[0].item() for own in (update.values, shift)]
        if max(losses) > MOST_LOSS:
            raise SystemExit(f"An optimisation has not converged: the answer's losses are {losses}.")
        compare(f"One ROME edit of GPT-2 (losses {losses[0]:.2f} and {losses[1]:.2f})", ours, peer, theirs)


if __name__ == "__main__":
    main()
