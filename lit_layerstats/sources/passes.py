"""Shows sources the calls of modules, and tells them what kind of pass each call is part of."""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lit_layerstats._compat import autograd
from lit_layerstats._compat.listening import Handler, Listener, may_take_fast_path, unheard
from lit_layerstats._compat.modules import running_ddp
from lit_layerstats._compat.stand_ins import TAPS, Attachments, is_in_graph_task
from lit_layerstats._guard import Guard
from lit_layerstats.sources.alignment import BatchMasks, MaskFinder
from lit_layerstats.sources.training import Training


class Pass(IntEnum):
    TRAINING = 1
    WITHOUT_GRADIENTS = 2
    """A reference model's, or a preview."""
    RECOMPUTATION = 3
    """Activation checkpointing's second run of a layer."""


Observer = Callable[[Any, Pass], None]


class Reader(Protocol):
    name: str
    failed: bool


class Passes:
    """Owns the taps and the padding masks of one step. `close` takes the taps off."""

    def __init__(self, training: Training, find_masks: MaskFinder, guard: Guard) -> None:
        self.attachments = Attachments()
        self._training, self._find_masks, self._guard = training, find_masks, guard
        self._masks: BatchMasks | None = None
        self._listener: Listener | None = None
        self.heard_in = Pass.TRAINING
        """The kind of pass of the innermost module that is listened in, even while that turns gradients off."""
        self._depth = 0
        self.is_over = False
        """Whether later passes of this step no longer count."""

    def tap(self, reader: Reader, module: nn.Module, before: Observer | None, after: Observer | None) -> None:
        """`before` is shown the arguments of each call of `module`, and `after` its output."""
        self.attachments.tap(module, Passes._around, self, reader, before, after)

    def _around(self, reader: Reader, before: Any, after: Any, call: Any, args: Any, kwargs: Any) -> Any:
        if (kind := self.kind()) is None:
            return call(*args, **kwargs)
        if before is not None:
            self.observe(reader, before, (args, kwargs), kind)
        output = call(*args, **kwargs)
        if after is not None:
            self.observe(reader, after, output, kind)
        return output

    def hear(self, reader: Reader, functions: Iterable[Any], handler: Handler) -> None:
        """Show `handler` each call of `functions` that a module given to `listen_in` makes."""
        for function in functions:
            self._the_listener().handlers.setdefault(function, []).append(partial(self._on_call, reader, handler))

    def _on_call(self, reader: Reader, handler: Handler, *call: Any) -> None:
        if self.heard_in is not Pass.RECOMPUTATION and not autograd.is_being_recorded():
            self.observe(reader, handler, *call)

    def listen_in(self, reader: Reader, module: nn.Module, enter: Observer, leave: Callable[[], object]) -> None:
        """`enter` is shown the arguments of each call of `module`, and `leave` follows even if the call raises."""
        self.attachments.tap(module, Passes._listening, self, self._the_listener(), reader, module, enter, leave)

    def _the_listener(self) -> Listener:
        if self._listener is None:
            self._listener = Listener()
            self.attachments.add_listener(self._listener, self._training.view.inventory.every_module)
        return self._listener

    def _listening(
        self,
        listener: Listener,
        reader: Reader,
        module: nn.Module,
        enter: Observer,
        leave: Any,
        call: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if not self.attachments.is_training_thread():
            return call(*args, **kwargs)
        outer = self.heard_in
        kind = self.heard_in = self.kind() or Pass.RECOMPUTATION  # That stands for any pass that doesn't count.
        is_read = kind is not Pass.RECOMPUTATION and not (reader.failed or self.is_over)
        try:
            if not is_read:
                return call(*args, **kwargs)
            self.observe(reader, enter, (args, kwargs), kind)
            with unheard() if may_take_fast_path(module) else listener.listening():
                return call(*args, **kwargs)
        finally:
            self.heard_in = outer
            if is_read:
                self.observe(reader, leave)

    def observe(
        self, reader: Reader, observer: Callable[..., object], *arguments: Any, even_if_over: bool = False
    ) -> None:
        """Run `observer` in the middle of a forward or backward pass, which must neither see it nor fail with it."""
        if not reader.failed and (even_if_over or not self.is_over):
            try:
                autograd.unobserved(observer, *arguments)
            except Exception as error:  # noqa: BLE001  This runs at every tap, and `try` is cheaper than the guard's `with`.
                self._guard.report(f"reading `{reader.name}`", error)
                reader.failed = True

    def kind(self) -> Pass | None:
        """The kind of pass that is under way; None for one that doesn't count."""
        if not self.attachments.is_training_thread() or autograd.is_being_recorded():
            return None
        if is_in_graph_task():
            return Pass.RECOMPUTATION
        if torch.is_grad_enabled():
            return Pass.TRAINING
        if (node := autograd.enclosing_checkpoint()) is not None:
            node.metadata[id(self)] = self._masks  # Another batch may have begun by the time that it runs again.
            return Pass.TRAINING
        # A wrapper or a container often stays in training mode when all that it holds is put in eval mode.
        is_training = any(module.training for module in self._training.view.leaves)
        return Pass.WITHOUT_GRADIENTS if is_training else None

    def masks(self, kind: Pass) -> BatchMasks | None:
        node = autograd.running_node() if kind is Pass.RECOMPUTATION else None
        masks: BatchMasks | None = self._masks if node is None else node.metadata.get(id(self), self._masks)
        return masks

    def use_masks_of(self, batch: object) -> None:
        self._warn_of_misfits()
        self._masks = self._find_masks(batch)

    def follow_calls(self, on_batch: Any, modules: Mapping[nn.Module, tuple[str, ...]], on_error: Any) -> None:
        """Take the arguments of whichever of `modules` is called first for the batch, given their names."""
        if not TAPS.works():
            return
        self._on_error = on_error
        for module, names in modules.items():
            self.attachments.tap(module, self._around_outer, on_batch, names)

    def _around_outer(self, on_batch: Any, names: tuple[str, ...], call: Any, args: Any, kwargs: Any) -> Any:
        if self._depth or self.kind() in (None, Pass.RECOMPUTATION):
            return call(*args, **kwargs)
        self._training.note_wrapper(running_ddp())
        batch: object = {**dict(zip(names, args, strict=False)), **kwargs}
        if isinstance(key := self._find_masks.key, int):
            batch = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else [*args, *[None] * (key + 1)]
        on_batch(batch)
        self._depth += 1
        try:
            return call(*args, **kwargs)
        except BaseException:
            self._on_error()
            raise
        finally:
            self._depth -= 1

    def _warn_of_misfits(self) -> None:
        if self._masks is not None:
            self._find_masks.warn_of_misfits(self._masks)

    def close(self) -> None:
        self.attachments.close()
        self._warn_of_misfits()
        self._masks = self._listener = None


def main_tensor(value: object) -> Tensor | None:
    """The first floating tensor of two or more dimensions in a module's output."""
    if isinstance(value, Tensor):
        tensor = autograd.without_transforms(value)
        return tensor if tensor.is_floating_point() and tensor.dim() >= 2 else None
    if type(value) is tuple and value and (first := main_tensor(value[0])) is not None:
        return first
    if (fields := getattr(type(value), "__dataclass_fields__", None)) and not isinstance(value, Mapping):
        value = [getattr(value, name, None) for name in fields]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((found for found in map(main_tensor, items) if found is not None), None)
