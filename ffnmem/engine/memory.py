"""The memory budget: how much of each kind of work fits in `model.memory` at a time."""

from ffnmem.engine.packing import WIDEST_ROW
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage

# Enough rows for a CPU's matrix products to reach their peak, and few enough to stay in its cache.
_CPU_TOKENS = 1024
# On a CPU, larger blocks come fresh from the operating system each time, and faulting them in is slow.
_CPU_LOGIT_BYTES = 30 * 2**20
_FEWEST_LOGIT_ROWS = 96


def room_for(model: Model, floats: int) -> int:
    """How many things of this many fp32 numbers fit, and at least one."""
    return max(1, model.memory // (4 * floats))


def batch_tokens(model: Model, every_neuron: bool = True) -> int:
    """How many tokens fit in a batch, with their cached states, neuron activations and gradients."""
    return room_for(model, _token_floats(model, every_neuron))


def size_in_tokens(model: Model, passage: Passage, every_neuron: bool) -> float:
    """The room that a passage takes in a batch. In a small model, most of it is for its answer's logits."""
    return len(passage) + 2 * len(passage.answer) * model.n_logits / _token_floats(model, every_neuron)


def cached_tokens(model: Model) -> int:
    """Tokens whose keys, values and block inputs fit in half the budget."""
    return room_for(model, 2 * 3 * model.n_layers * model.d_model)


def pass_tokens(model: Model, longest: int, gradient: bool, every_neuron: bool = False) -> int:
    """Tokens in one pass, which for a `gradient` holds every layer's working tensors at once."""
    per_token = (
        4 * _neurons(model, every_neuron) + 12 * model.d_model + 3 * model.n_heads * (longest + WIDEST_ROW)
    )
    most = room_for(model, 2 * per_token * (model.n_layers if gradient else 1))
    return min(most, _CPU_TOKENS) if model.device.type == "cpu" else most


def logit_rows(model: Model) -> int:
    """Positions that go through the vocabulary head together."""
    budget = _CPU_LOGIT_BYTES if model.device.type == "cpu" else model.memory // 8
    return min(max(_FEWEST_LOGIT_ROWS, budget // (4 * model.n_logits)), room_for(model, 4 * model.n_logits))


def _token_floats(model: Model, every_neuron: bool) -> int:
    return 2 * model.n_layers * (3 * model.d_model + 2 * _neurons(model, every_neuron))


def _neurons(model: Model, every: bool) -> int:
    """Neurons to budget for, per token and layer. Unless `every`, a mixture counts only its active ones."""
    mixtures = model.network.mixtures.values()
    return model.n_neurons if every or not model.n_experts else max(one.n_active for one in mixtures)
