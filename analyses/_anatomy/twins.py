"""Tiny language models over bytes that differ in nothing but their FFN's nonlinearity."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KINDS = {"ReLU": F.relu, "GELU": F.gelu, "SwiGLU": F.silu}
LAYERS, WIDTH, NEURONS, HEADS, CONTEXT, BATCH = 2, 48, 192, 4, 32, 16
WARM_UP, HELD_OUT_BATCHES = 30, 40


class Block(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        # Every twin draws all three matrices, so that those which they share start equal.
        self.keys, self.up, self.values = (
            nn.Linear(*size) for size in [(WIDTH, NEURONS)] * 2 + [(NEURONS, WIDTH)]
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        activations = KINDS[self.kind](self.keys(normed))
        return x + self.values(activations * self.up(normed) if self.kind == "SwiGLU" else activations)


class Twin(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(kind) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats a byte."""
        logits = self.head(self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train_twin(text: str, kind: str, rate: float, seed: int, steps: int) -> dict[str, float]:
    """Train on nine tenths of the text with Adam, and count neurons on the rest.

    A neuron fires when its nonlinearity's input is positive, and is dead if its key gets no gradient.
    """
    data = torch.tensor(list(text.encode()))
    training, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in data.tensor_split([9 * len(data) // 10]))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        twin = Twin(kind)
        optimiser = torch.optim.Adam(twin.parameters(), rate, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = rate * min(1, (step + 1) / WARM_UP)
            twin(training[torch.randint(len(training), (BATCH,))]).backward()
            optimiser.step()
            optimiser.zero_grad()

    rates = []
    for block in twin.blocks:
        block.keys.register_forward_hook(lambda _, __, out: rates.append((out > 0).float().mean((0, 1))))
    loss = twin(held_out[::CONTEXT][: BATCH * HELD_OUT_BATCHES])
    loss.backward()
    gradients = torch.cat([block.keys.weight.grad for block in twin.blocks])
    shares = {
        "firing": torch.cat(rates),
        "never_fire": torch.cat(rates) == 0,
        "dead": (gradients == 0).all(1),
    }
    return {"loss": loss.item()} | {name: share.float().mean().item() for name, share in shares.items()}
