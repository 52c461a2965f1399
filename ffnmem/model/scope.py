"""Temporary changes to a model, held in a context variable so that the model itself is never changed.

A module asks the current scope for its forward function, its hooks and its weights. Each public verb runs in
a copy of the caller's context, which Python discards however the verb ends. So an interrupt has nothing to
leave behind, and other threads see none of it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ffnmem.model.widening import HALVES, stored, widened

Forward = Callable[..., Any]
Hook = Callable[[Tensor], Tensor | None]
P = ParamSpec("P")
Result = TypeVar("Result")

# The key of this module's entry among a torch module's forward hooks. Torch's own keys count up from 0.
_HOOK_KEY = -1


@dataclass(frozen=True)
class Scope:
    """`weights` maps a weight to its replacement, and `in_force` a bridge to its applied interventions.

    `openings` maps a bridge to the openings of prompts that have been computed already.
    While `widened`, weights in half precision look like fp32, so that all arithmetic is done in fp32.
    """

    forwards: Mapping[nn.Module, Forward] = field(default_factory=dict)
    hooks: Mapping[nn.Module, tuple[Hook, ...]] = field(default_factory=dict)
    weights: Mapping[Tensor, Tensor] = field(default_factory=dict)
    in_force: Mapping[nn.Module, tuple[Any, ...]] = field(default_factory=dict)
    openings: Mapping[nn.Module, Any] = field(default_factory=dict)
    widened: bool = False


_scope = ContextVar("scope", default=Scope())  # noqa: B039
current = _scope.get
# Torch's default dtype and matrix precision belong to the whole process, so verbs take turns.
_turn = threading.RLock()


@contextmanager
def scoped(**additions: Mapping[Any, Any] | bool) -> Iterator[None]:
    """Add to the fields of the current `Scope` for the length of the block."""
    outer: Any = current()
    token = _scope.set(
        replace(outer, **{name: getattr(outer, name) | more for name, more in additions.items()})
    )
    try:
        yield
    finally:
        with suppress(ValueError):  # After an interrupt, the collector may get here from another context.
            _scope.reset(token)


def overriding(forwards: Iterable[tuple[nn.Module, Forward]]) -> Any:
    """A context in which the modules have another `forward`."""
    by_module = dict(forwards)
    for module in by_module:
        if getattr(vars(module).get("forward"), "func", None) is not _forward:
            vars(module)["forward"] = partial(_forward, module, module.forward)
    return scoped(forwards=by_module)


def hooking(hooks: Iterable[tuple[nn.Module, Hook]]) -> Any:
    """A context in which each module's output passes through its hook, after any hooks that it has."""
    outer, added = current().hooks, {}  # type: ignore[var-annotated]
    for module, hook in hooks:
        module._forward_hooks[_HOOK_KEY] = _run_hooks
        module._forward_hooks.move_to_end(_HOOK_KEY)  # type: ignore[attr-defined]
        added[module] = (*added.get(module, outer.get(module, ())), hook)
    return scoped(hooks=added)


def replacing(weights: Iterable[tuple[Tensor, Tensor]]) -> Any:
    """A context in which modules with `ScopedWeights` have the second tensor in place of the first."""
    return scoped(weights={stored(own): nn.Parameter(other, requires_grad=False) for own, other in weights})


class ScopedWeights(dict[str, Any]):
    """A module's parameters by name, as the current scope has them."""

    def __getitem__(self, name: str) -> Any:
        weight, scope = super().__getitem__(name), current()
        while weight in scope.weights:
            weight = scope.weights[weight]
        return widened(weight) if scope.widened and weight is not None and weight.dtype in HALVES else weight

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


def scope_weights(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module)["_parameters"] = ScopedWeights(module._parameters)


def _forward(module: nn.Module, own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return current().forwards.get(module, own)(*args, **kwargs)


def _run_hooks(module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    for hook in current().hooks.get(module, ()):
        output = output if (changed := hook(output)) is None else changed
    return output


def isolated(verb: Callable[P, Result]) -> Callable[P, Result]:
    """Run a public verb in a context of its own, with torch's default settings whatever the caller's are."""

    def with_defaults(*args: P.args, **kwargs: P.kwargs) -> Result:
        with ExitStack() as stack:
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            for matmul in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                if matmul.fp32_precision in ("tf32", "bf16"):
                    stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                    matmul.fp32_precision = "ieee"
            return verb(*args, **kwargs)

    @wraps(verb)
    def alone(*args: P.args, **kwargs: P.kwargs) -> Result:
        with _turn:
            return copy_context().run(with_defaults, *args, **kwargs)

    return alone
