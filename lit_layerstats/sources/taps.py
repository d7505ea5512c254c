"""Watches module calls without changing them.

A forward hook would be traced into a compiled region, or make it recompile, and would turn off the fast path of
`nn.TransformerEncoderLayer`. A tap stands where `Module.compile` puts its function instead: the compiler never looks
there, and copies and pickles of the module leave it out.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from lit_layerstats.sources.base import Source, Step

_SLOT = "_compiled_call_impl"
Observer = Callable[[Any], None]


class _Tap:
    def __init__(self, module: nn.Module, before: Observer | None, after: Observer | None) -> None:
        self.module, self.before, self.after = module, before, after
        self.inner = module.__dict__.get(_SLOT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            self.before((args, kwargs))
        output = (self.inner or self.module._call_impl)(*args, **kwargs)
        if self.after is not None:
            self.after(output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def remove(self) -> None:
        """Another monitor's tap may have been put around this one since."""
        outer = self.module.__dict__.get(_SLOT)
        if outer is self:
            del self.module.__dict__[_SLOT]
            if self.inner is not None:
                self.module.__dict__[_SLOT] = self.inner
        while isinstance(outer, _Tap):
            if outer.inner is self:
                outer.inner = self.inner
            outer = outer.inner


@cache
def _hide_taps_from_the_compiler() -> None:
    # After a graph break, the compiler would take a tap's frame for new code to compile.
    torch._dynamo.eval_frame.skip_code(_Tap.__call__.__code__)


class TappingSource(Source):
    """A source that watches modules from the start of each micro-batch to its end."""

    follows_data = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._taps: list[_Tap] = []
        self._has_stepped_lbfgs = False
        _hide_taps_from_the_compiler()

    def tap(self, module: nn.Module, *, before: Observer | None = None, after: Observer | None = None) -> None:
        tap = _Tap(module, before and self.unobtrusive(before), after and self.unobtrusive(after))
        module.__dict__[_SLOT] = tap
        self._taps.append(tap)

    def unobtrusive(self, observer: Observer) -> Observer:
        """`observer`, made safe to run in the middle of a forward or backward pass."""

        def observe(value: Any) -> None:
            if not (self.failed or self._has_stepped_lbfgs):
                with self.step.guard(f"reading `{self.name}`") as outcome, _unseen():
                    observer(value)
                self.failed |= outcome.failed

        hidden: Observer = torch.compiler.disable(observe)
        return hidden

    def before_step(self, optimizer: Any) -> None:
        # Its later passes run on weights that it is only trying out.
        self._has_stepped_lbfgs |= isinstance(optimizer, torch.optim.LBFGS)

    def end_batch(self) -> None:
        while self._taps:
            self._taps.pop().remove()


@contextmanager
def _unseen() -> Iterator[None]:
    # Selective checkpointing replays saved results by their order, so ops that it saw here would corrupt gradients.
    with _disable_current_modes(), torch.no_grad():
        yield


def is_recomputing() -> bool:
    """Whether this forward pass is activation checkpointing's second one."""
    return torch._C._current_graph_task_id() != -1


def main_tensor(value: object) -> Tensor | None:
    """The first floating tensor of two or more dimensions in a module's output."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() and value.dim() >= 2 else None
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((tensor for item in items if (tensor := main_tensor(item)) is not None), None)
