"""Takes the sources through one sampled step on this rank, and decides when each gradient is read."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, filterfalse
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._compat.tensors import version
from lit_layerstats._guard import Guard
from lit_layerstats.engine.loop import Loop
from lit_layerstats.engine.optimizers import Optimizers, activity, largest_rate
from lit_layerstats.sources.base import Source, Step
from lit_layerstats.sources.channel import Buffer, Channel


class Recording:
    """Owns the progress of one step: which optimizers have stepped, and which gradients have been read.

    A loop that sends events has gradients read when their optimizer is about to step, which is before it clips them.
    In any other, and for any optimizer whose steps can't be seen, they are read when a backward pass ends.
    """

    def __init__(self, step: Step, sources: Sequence[Source], loop: Loop, optimizers: Optimizers, guard: Guard) -> None:
        self.step, self.sources, self._loop, self._optimizers, self._guard = step, sources, loop, optimizers, guard
        self._training, self._parameters = step.training, step.training.view.parameters
        self._training.optimizers = optimizers.known()
        self._groups = {id(optimizer): self._training.groups(optimizer) for optimizer in self._training.optimizers}
        seen = (self._groups[id(o)] for o in self._training.optimizers if optimizers.is_announced(o))
        self._unannounced = sorted(set(range(len(self._parameters))).difference(*seen))
        self._announced: set[int] = set()
        self._read: set[int] = set()
        self._versions: dict[int, tuple[int, int]] | None = None
        self._activity: dict[int, object] = {}
        self._loss: Tensor | None = None
        self._stamps: dict[int, object] = {}
        self.losses: list[Tensor] = []
        """What was differentiated, in a loop that doesn't tell."""
        self.rate: float | None = None
        """The largest learning rate that an optimizer has been seen to step with."""
        self.had_backward = self.is_real = self.has_final_passes = False
        for source in sources:
            source.step = step

    def each(self, event: Callable[[Source], None]) -> None:
        """A source that fails is marked, and left out of the rest of the step."""
        with torch.no_grad():
            for source in self.sources:
                if not source.failed:
                    with self._guard(f"reading `{source.name}`") as attempt:
                        event(source)
                    source.failed |= attempt.failed

    def _trainable(self, rows: Iterable[int]) -> list[int]:
        """Those of `rows`, which ascend, that are trainable and have yet to be stepped."""
        return self._training.trainable(list(filterfalse(self.step.stepped.__contains__, rows)))

    def unowned(self) -> list[int]:
        return self._trainable(sorted(set(self._unannounced).difference(*self._groups.values())))

    def before_changes(self) -> None:
        """From here on, the tensors of unseen optimizers, and those of none, may be changed at any time."""
        if self._versions is None and not self._loop.announces_every_step:
            self._activity = {id(optimizer): activity(optimizer) for optimizer in self._training.optimizers}
        if self._versions is None:
            self._versions = {row: _stamp(self._parameters[row]) for row in self._trainable(self._unannounced)}
            if rows := list(self._versions):
                self.each(lambda source: source.before_changes(rows))

    def _read_after_backward(self) -> list[int]:
        return self._trainable(self._unannounced if self._loop.sends_events else range(len(self._parameters)))

    def before_backward(self, loss: Tensor | None) -> None:
        """`loss` is None for a pass that the loop doesn't call its own."""
        self._loss, self.step.passes.attachments.is_in_backward = loss, True
        if loss is not None and not loss.is_meta:
            self._loop.device_of_loss = loss.device
        self._stamps = {row: _stamp(self._parameters[row].grad) for row in self._read_after_backward()}
        self.each(lambda source: source.before_backward(loss))

    def after_backward(self) -> None:
        loss, self._loss, self.step.passes.attachments.is_in_backward = self._loss, None, False
        stamps, self._stamps, self.had_backward = self._stamps, {}, True
        # A gradient that this pass didn't touch may have been clipped since it was read.
        changed = {row for row, stamp in stamps.items() if _stamp(self._parameters[row].grad) != stamp}
        is_ours = bool(changed) or self._loop.sends_events
        self.each(lambda source: source.after_backward(loss if is_ours else None))
        if is_ours and loss is not None and not self._loop.sends_events and not self.has_final_passes:
            self.losses.append(loss.detach())
        if changed and self._training.is_stepping():
            rows = [row for row in stamps if row in changed or row not in self._read or row in self.step.unread]
            unreduced = self._training.unreduced(rows)
            self.read_gradients([row for row in rows if row not in unreduced])
            self.step.unread |= unreduced

    def read_gradients(self, rows: list[int] | None = None) -> None:
        """By default those of all trainable tensors that have yet to be stepped."""
        chosen = self._trainable(range(len(self._parameters))) if rows is None else rows
        self.before_changes()
        self._read.update(chosen)
        self.step.unread.difference_update(chosen)
        self.each(lambda source: source.read_gradients(chosen))

    def owns(self, optimizer: Any) -> list[int]:
        return list(self._groups.get(id(optimizer)) or self._training.groups(optimizer))

    def before_step(self, optimizer: Any) -> None:
        """Only an optimizer's first announcement counts: LBFGS makes one for each call of its closure."""
        training, key = self._training, id(optimizer)
        if key in self._announced or not training.is_stepping():
            return
        groups = self._groups[key] if key in self._groups else training.groups(optimizer)
        rows = self._trainable(sorted(groups))
        if key not in self._groups:
            if not rows:  # It belongs to another model, or works inside an optimizer that has just been announced.
                return
            self._optimizers.adopt(optimizer)
            training.optimizers.append(optimizer)
            self._groups[key] = groups
        self._announced.add(key)
        self.rate = max(largest_rate([optimizer]), self.rate or 0.0)
        self._optimizers.announced.add(optimizer)
        # The later passes of LBFGS run on weights that it is only trying out.
        self.has_final_passes |= isinstance(optimizer, torch.optim.LBFGS)
        self.step.passes.is_over |= self.has_final_passes
        if self._loop.sends_events or self.step.passes.attachments.is_in_backward:
            self.read_gradients(sorted(rows + [row for row in self.unowned() if row not in self._read]))
        missed = list(filterfalse(self._read.__contains__, rows))
        self.step.unread.update(compress(missed, training.have_gradients(missed)))
        self.step.stepped.update(rows)
        own = {row: groups[row] for row in rows}
        self.each(lambda source: source.before_step(own))

    def _settle_rows(self) -> None:
        """Sort the tensors that no announced optimizer has stepped into stepped, idle and unowned ones."""
        step, versions, awake = self.step, self._versions or {}, set[int]()
        for optimizer in self._training.optimizers:
            key = id(optimizer)
            if key not in self._announced and key in self._activity and activity(optimizer) != self._activity[key]:
                # It stepped out of sight, as inside a compiled function. From now on its tensors are copied early.
                self._optimizers.announced.discard(optimizer)
                step.stepped.update(row for row in self._groups[key] if row in versions)
            awake |= self._groups[key].keys() if key in self._optimizers.awake else set()
        unowned = set(self.unowned())
        moved = {row for row in unowned if row in versions and _stamp(self._parameters[row]) != versions[row]}
        self.is_real = bool(self._announced or step.stepped or moved) or not self._training.optimizers
        if self._loop.knows_its_optimizers:
            step.unowned = unowned - moved
        # A tensor in no optimizer has no step to wait for, unless its optimizer may be one that has yet to show itself.
        finished = unowned if self.is_real and (self._loop.knows_its_optimizers or not self._groups) else moved
        step.idle = set(self._trainable(range(len(self._parameters)))) - finished
        step.resting = step.idle - awake
        if not self._loop.knows_its_optimizers:
            step.stepped |= finished

    def finish(self) -> dict[Channel, Buffer]:
        """What the sources have read. The channels of a source that failed are left out."""
        self._settle_rows()
        self.each(lambda source: source.end_step())
        # Only after all sources have queued their work, so that the results from mps come in one copy.
        self.each(_resolve_channels)
        for source in self.sources:
            source.fruitless += -math.inf if any(channel.value is not None for channel in source.channels) else 1
        channels = [channel for source in self.sources if not source.failed for channel in source.channels]
        return {channel: value for channel in channels if (value := channel.resolved()) is not None}


def _resolve_channels(source: Source) -> None:
    for channel in source.channels:
        channel.value = channel.resolved()


def _stamp(tensor: Any) -> tuple[int, int]:
    """It differs once the tensor has been replaced or changed in place."""
    return (0, 0) if tensor is None or torch.nn.parameter.is_lazy(tensor) else (id(tensor), version(tensor))
