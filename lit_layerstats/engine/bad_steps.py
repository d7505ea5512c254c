"""Notices a bad step before the optimizer takes it, and on request drops it."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._failures import Guard, WarnOnce
from lit_layerstats.capture.autograd import is_being_recorded, present_scale, stamp
from lit_layerstats.capture.modules import is_joined
from lit_layerstats.checks.loss_spike import SpikeRule
from lit_layerstats.engine import protection
from lit_layerstats.engine.adapter import LoopAdapter
from lit_layerstats.engine.bad_step_findings import BadStepReporter
from lit_layerstats.engine.blamed_targets import LossTargets, targets_of
from lit_layerstats.engine.early_findings import fault_of
from lit_layerstats.engine.keeping import Call, HostCopy, KeptCall
from lit_layerstats.engine.optimizers import largest_rate
from lit_layerstats.engine.pipeline import Pipeline, Run
from lit_layerstats.engine.planning import Planner
from lit_layerstats.engine.replay import BadStep
from lit_layerstats.engine.schedule import Schedule
from lit_layerstats.history.format import SKIPPED
from lit_layerstats.sandbox.nonfinite import is_refusal
from lit_layerstats.sandbox.state import generators_in
from lit_layerstats.stats.snapshot import Position
from lit_layerstats.tensors.distributed import Ranks, compare_notes
from lit_layerstats.tensors.shards import local_part

MOST_SKIPS_IN_A_ROW = 20
# A recurrent model may be called for each time step. Of a step with more calls, the last ones are kept.
_MOST_CALLS = 256
# The gradient that is read on every step has at most this many elements.
_SMALL = 1 << 14
_CANDIDATES = 8
# A number that no step waits for is read this many steps later at most.
_LONGEST_DELAY = 9


@dataclass(frozen=True)
class _Loss:
    copy: HostCopy
    calls_before: int
    position: Position
    is_ours: bool
    """False if no call of the model came before it, so that it may be another model's."""
    targets: LossTargets | None


@dataclass(frozen=True)
class _Late:
    """A step with a number that wasn't waited for."""

    copies: list[HostCopy]
    bad: BadStep
    """What the step is if one of them isn't finite."""
    targets: dict[int, LossTargets | None]
    """By the id of a loss's copy."""


@dataclass
class _OptimizerNotes:
    size: int
    parameter_ids: frozenset[int]
    is_ours: bool
    candidates: list[Tensor]
    """Small parameters near the input. The first that has a gradient is read."""
    rule: SpikeRule = field(default_factory=SpikeRule)
    backward_passes: float = math.inf
    """Before its last step."""


class BadSteps:
    """Owns the calls and losses since the last optimizer step. It judges every step, whether sampled or not.

    Unless the user has asked for protection, it meets no other rank, and changes nothing.
    """

    def __init__(self, run: Run, planner: Planner, schedule: Schedule, pipeline: Pipeline, warn_once: WarnOnce) -> None:
        self._adapter: LoopAdapter = run.adapter
        self._settings = run.settings
        self._results = run.results
        self._guard: Guard = run.guard
        self._planner = planner
        self._schedule = schedule
        self._reporter = BadStepReporter(run, planner, schedule, pipeline)
        self._pipeline = pipeline
        self._warn_once = warn_once
        self._protection = protection.Protection() if run.settings.protects else None
        self._optimizers: weakref.WeakKeyDictionary[Any, _OptimizerNotes] = weakref.WeakKeyDictionary()
        self._generators: list[Any] = []
        if run.settings.replay:
            with self._guard("looking for the model's random generators"):
                self._generators = generators_in(run.adapter.model())
        self._ranks: Ranks | None = None
        """Those that judge together."""
        self._is_one_of_several = planner.plan.ranks.world_size > 1
        self.scaler: Any = None
        """One that has been seen at work."""
        self.is_in_call = False
        self.is_dropping = False
        """Whether the optimizer that was judged last must not step."""

        self._step = 0
        self._position: Position = (None, None)
        self._calls: deque[KeptCall] = deque(maxlen=_MOST_CALLS)
        self._earlier_calls: list[KeptCall] = []
        """The model's calls before the last optimizer's step, whose graphs the next optimizer may still use."""
        self._earlier_optimizers: list[_OptimizerNotes] = []
        self._losses: list[_Loss] = []
        self._has_seen_other_model = False
        self._gradient_stamps: list[tuple[int, int]] | None = None
        """From before a backward pass that may be another model's."""
        self._is_accumulating = False
        """Whether the last step has left gradients on which no optimizer has stepped."""
        self._has_new_call = False
        self._judged: list[_OptimizerNotes] = []
        """The optimizers that have stepped on those losses."""
        self._has_judged = False
        self._has_skipped = False
        self._has_copied_buffers = False
        self._sees_calls = False
        self._late: deque[_Late] = deque()

        self._learning_rate = math.nan
        self._skips_in_a_row = 0

    # Keeping.

    def start_batch(self, step: int, position: Position, *, is_new_step: bool) -> None:
        self._position = position
        if not is_new_step:
            return
        self._step = step
        self._forget()
        self._has_judged = False
        self._has_skipped = False
        if self._is_accumulating:
            return
        self._has_copied_buffers = False
        if self._protection is not None and not self._sees_calls:
            self._copy_buffers()

    def _forget(self) -> None:
        self._calls.clear()
        self._earlier_calls = []
        self._losses = []
        self._judged = []
        self._has_new_call = False
        self.is_dropping = False

    def _copy_buffers(self) -> None:
        if self._protection is not None:
            self._protection.copy_buffers(self._planner.view.inventory.every_module)

    def before_forward(self) -> None:
        """Before a pass that may change the buffers, as one in train mode does even without gradients."""
        if self._protection is not None and not self._has_copied_buffers and not is_being_recorded():
            self._has_copied_buffers = True
            self._copy_buffers()

    def keep_and_run(self, call: Call, run: Callable[..., Any]) -> Any:
        """`run` is what really runs. The model's calls inside it aren't kept again."""
        with self._guard("keeping a batch"):
            self.keep(call)
        try:
            self.is_in_call = True
            return run(*call.args, **call.kwargs)
        finally:
            self.is_in_call = False

    def keep(self, call: Call) -> None:
        """Just before `call` runs."""
        if is_being_recorded():
            return
        if self._judged:
            self._start_next_update()
        self._has_new_call = True
        self._sees_calls = True
        self.before_forward()
        if self._settings.replay:
            self._calls.append(KeptCall(call, self._position, self._generators))

    def _start_next_update(self) -> None:
        """Within one step. A generator's output, say, serves the discriminator's update and then its own."""
        calls = [each for each in self._calls if not each.call.is_whole]
        self._earlier_optimizers = self._judged
        self._forget()
        if sum(notes.is_ours for notes in self._optimizers.values()) > 1:
            self._earlier_calls = calls
            _mark_stale(calls)

    def add_loss(self, loss: Tensor, *, is_ours: bool) -> None:
        """Just before its backward pass, so that its copy doesn't wait for that."""
        if loss.numel() != 1 or not loss.is_floating_point() or is_being_recorded():
            return
        if self._judged:  # The graph is from before an optimizer's step.
            self._losses = []
            self._judged = []
            _mark_stale(self._calls)
        value = local_part(loss.detach())
        scale = present_scale(self._present_scaler())
        if not HostCopy.can_read(value) or (scale is not None and value.itemsize < 4):
            return  # A scaled half-precision loss overflows as a matter of course.
        if scale is not None and scale.device == value.device:
            value = value / scale
        if self._has_seen_other_model and not is_ours and not self._planner.view.inventory.flat_groups:
            self._gradient_stamps = self._stamps_of_gradients()
        is_ours |= self._has_new_call or not self._settings.replay  # Without replays, no call may be seen.
        copy = HostCopy(value)
        is_fine = copy.is_on_host and math.isfinite(copy.value())
        targets = None if is_fine else targets_of(loss)
        self._losses.append(_Loss(copy, len(self._calls), self._position, is_ours, targets))
        self._has_new_call = False

    def after_backward(self) -> None:
        """A loss that has reached none of the model's gradients is another model's, such as a critic's."""
        before = self._gradient_stamps
        self._gradient_stamps = None
        if self._losses and before is not None and before == self._stamps_of_gradients():
            self._has_new_call |= self._losses.pop().is_ours

    def _stamps_of_gradients(self) -> list[tuple[int, int]]:
        return [stamp(parameter.grad) for parameter in self._planner.view.parameters if parameter.is_leaf]

    def _present_scaler(self) -> Any:
        return self._adapter.scaler() or self.scaler

    # Noticing.

    def owns(self, optimizer: Any) -> bool:
        return self._notes_on(optimizer).is_ours

    def _notes_on(self, optimizer: Any) -> _OptimizerNotes:
        notes = self._optimizers.get(optimizer)
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if notes is None or notes.size != size:
            parameters = protection.parameters_of(optimizer)
            rows = self._planner.view.rows
            own = sorted((each for each in parameters if id(each) in rows), key=lambda each: rows[id(each)])
            trained = [each for each in own if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
            small = [each for each in trained if each.numel() <= _SMALL]
            is_ours = bool(own) or any(optimizer is each for each in self._adapter.optimizers())
            candidates = [*small[:_CANDIDATES], *trained[:1], *trained[-1:]]
            notes = _OptimizerNotes(size, frozenset(map(id, parameters)), is_ours, candidates)
            self._optimizers[optimizer] = notes
            self._has_seen_other_model |= not is_ours
        return notes

    def judge(self, optimizer: Any) -> None:
        """Before `optimizer` steps. A second call for the same gradients, as from a wrapper's own, does nothing."""
        notes = self._notes_on(optimizer)
        is_known = any(each is notes or not each.parameter_ids.isdisjoint(notes.parameter_ids) for each in self._judged)
        if not notes.is_ours or is_known or is_being_recorded():
            return
        if self._has_judged and isinstance(optimizer, torch.optim.LBFGS):  # It is only trying weights out.
            return
        if self._judged:
            _mark_stale(self._calls)
        self._judged.append(notes)
        self._learning_rate = largest_rate([optimizer])
        self._has_judged = True
        self.is_dropping = False
        if self._protection is not None:
            self._judge_together(optimizer, notes, self._protection)
        elif self._settings.replay:
            self._judge_alone(optimizer, notes)
        else:
            self._read_later([loss.copy for loss in self._losses if loss.is_ours], is_loss=True)

    def _judge_alone(self, optimizer: Any, notes: _OptimizerNotes) -> None:
        gradient = self._small_gradient(notes)
        values = [loss.copy.value() for loss in self._losses]
        self.read_late(waits=True)
        if self._is_loss_bad(values, optimizer):
            self._reporter.on_nonfinite(self._bad_step(values))
        elif gradient is not None and not gradient.is_on_host:
            self._read_later([gradient], is_loss=False)
        elif gradient is not None and not math.isfinite(gradient.value()):
            self._reporter.on_nonfinite(self._bad_step([]))
        else:
            self._reporter.note_fine(self._step)
        # More passes than before have a larger sum. They may be for saliency, say, with gradients that were cleared.
        if 0 < len(values) <= notes.backward_passes:
            self._follow_loss(sum(values), notes)
        notes.backward_passes = len(values) or notes.backward_passes

    def _reads_gradients(self) -> bool:
        """Under a loss scaler, gradients that aren't finite are routine."""
        scaler = self._present_scaler()
        return not (scaler is not None and scaler.is_enabled()) and self._adapter.why_steps_are_hidden() is None

    def _small_gradient(self, notes: _OptimizerNotes) -> HostCopy | None:
        """The sum of one gradient near the input, which most NaNs that are born in the backward pass reach."""
        if not self._reads_gradients():
            return None
        for parameter in notes.candidates:
            gradient = parameter.grad
            if gradient is None or gradient.layout != torch.strided or not gradient.is_floating_point():
                continue
            values = local_part(gradient)
            if not HostCopy.can_read(values) or values.itemsize < 2:
                return None
            values = values.detach() if values.requires_grad else values
            while values.numel() > _SMALL:
                values = values[0] if values.dim() > 1 else values[:_SMALL]
            return HostCopy(values.sum() if values.itemsize >= 4 else values.sum(dtype=torch.float32))
        return None

    def _is_loss_bad(self, values: Sequence[float], optimizer: Any) -> bool:
        if math.isfinite(sum(values)):
            return False
        bad = [loss for loss, value in zip(self._losses, values, strict=True) if not math.isfinite(value)]
        if any(loss.is_ours for loss in bad):
            return True
        # Another model's loss has left this one's gradients alone.
        return bool(bad) and any(not each.isfinite().all() for each in _gradients_of(optimizer) if not each.is_sparse)

    def _bad_step(self, values: Sequence[float]) -> BadStep:
        """`values` are those of the losses, or none if only a gradient is bad."""
        bad = [loss for loss, value in zip(self._losses, values, strict=False) if not math.isfinite(value)]
        suspect = max(0, min(bad[0].calls_before, len(self._calls)) - 1) if bad else 0
        calls = list(self._calls)
        if not bad and self._judged and not any(each is self._judged[-1] for each in self._earlier_optimizers):
            calls = [*self._earlier_calls, *calls]
        finite = [loss for loss, value in zip(self._losses, values, strict=False) if math.isfinite(value)]
        return BadStep(
            step=self._step,
            position=bad[0].position if bad else self._position,
            calls=calls,
            optimizers=list(self._optimizers),
            backward_passes=len(self._losses),
            is_loss_bad=bool(bad),
            suspect=suspect,
            differentiated=max((loss.calls_before for loss in finite if loss.calls_before <= suspect), default=0),
            targets=bad[0].targets if bad else None,
        )

    def _read_later(self, copies: list[HostCopy], *, is_loss: bool) -> None:
        if copies:
            targets = {id(loss.copy): loss.targets for loss in self._losses if is_loss}
            self._late.append(_Late(copies, replace(self._bad_step([]), is_loss_bad=is_loss), targets))

    def read_late(self, *, waits: bool, open_step: int | None = None) -> None:
        """Look at the numbers that have arrived, or with `waits` at all. The checks have yet to see `open_step`."""
        while self._late and not is_being_recorded():  # The capture of a CUDA graph forbids even the question.
            late = self._late[0]
            is_due = waits or self._step - late.bad.step >= _LONGEST_DELAY
            if not (is_due or all(copy.has_arrived for copy in late.copies)):
                return
            self._late.popleft()
            first = next((copy for copy in late.copies if not math.isfinite(copy.value())), None)
            if first is None:
                self._reporter.note_fine(late.bad.step)
            else:
                bad = replace(late.bad, targets=late.targets.get(id(first)))
                self._reporter.on_late_nonfinite(bad, is_over=bad.step != open_step)

    def end_step(self, loss: Tensor | float | None) -> None:
        """A step in which no optimizer was seen to step is judged by its losses."""
        if self._protection is not None and not self._has_skipped and self._has_judged:
            self._skips_in_a_row = 0
        is_shared = self._protection is not None and self._planner.plan.ranks.world_size > 1
        if not (self._has_judged or is_shared or is_being_recorded()):
            self._judge_unstepped(loss)
        self._is_accumulating = bool(self._losses) and not self._has_judged
        self._forget()
        if self._late:
            # A step whose sample is read at once waits for the device in any case.
            is_read = self._schedule.may_log(self._step) or self._schedule.is_early(self._step)
            self.read_late(waits=is_read and not self._settings.record_every_step, open_step=self._step)

    def _judge_unstepped(self, given: Tensor | float | None) -> None:
        copies = [loss.copy for loss in self._losses if loss.is_ours]
        if not copies and given is not None:
            scalar = (
                local_part(given.detach()) if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.float64)
            )
            if scalar.numel() != 1 or not HostCopy.can_read(scalar):
                return
            copies = [HostCopy(scalar)]
        if not self._settings.replay or not all(copy.has_arrived for copy in copies):
            self._read_later(copies, is_loss=True)
        elif not all(math.isfinite(copy.value()) for copy in copies):
            of_bad = (loss.targets for loss in self._losses if loss.is_ours and not math.isfinite(loss.copy.value()))
            bad = replace(self._bad_step([]), is_loss_bad=True, targets=next(of_bad, None))
            self._reporter.on_nonfinite(bad, may_have_stepped=True)
        elif self._losses:
            self._judge_accumulated_gradients()

    def _judge_accumulated_gradients(self) -> None:
        """The optimizer comes in a later step, when this one's calls are gone."""
        ours = (notes for notes in self._optimizers.values() if notes.is_ours)
        gradient = next(filter(None, map(self._small_gradient, ours)), None)
        if gradient is not None and gradient.is_on_host and not math.isfinite(gradient.value()):
            self._reporter.on_nonfinite(self._bad_step([]), may_have_stepped=True)

    def after_error(self, error: BaseException | None) -> None:
        """A library that refuses a NaN, as a distribution does, ends the run before any loss shows it."""
        self.read_late(waits=True)
        if isinstance(error, Exception) and is_refusal(error) and self._calls and not self._judged:
            bad = replace(self._bad_step([]), is_loss_bad=True, suspect=len(self._calls) - 1)
            self._reporter.on_nonfinite(bad, needs_origin=True)
        self._reporter.on_error(error, self._step, self._position)
        self._forget()

    def _follow_loss(self, loss: float, notes: _OptimizerNotes, together: Ranks | None = None) -> bool:
        """Whether it is a spike. `together` are the ranks whose mean it is."""
        self._reporter.note_loss(self._step, loss, self._learning_rate)
        threshold = self._settings.thresholds.get("loss_spike")
        if threshold is None or (self._protection is None and self._planner.plan.ranks.world_size > 1):
            return False
        if together is not None and together.world_size == 1 and self._is_one_of_several:
            if self._settings.protects_from("loss_spike"):
                why = "the ranks don't judge their steps together, and one that dropped a step alone would drift apart"
                self._warn_once("spikes", f"no step is dropped for a spike of the loss, since {why}")
            return False
        spike = notes.rule.judge(loss, threshold)
        notes.rule.add(loss)
        if spike is not None:
            self._reporter.on_spike(spike, self._bad_step([]))
        elif len(self._optimizers) == 1:  # The step's loss is then this one, which the check would judge alike.
            self._reporter.after_spike(self._step, is_over=not notes.rule.streak)
        return spike is not None

    # Protecting.

    def _together(self) -> Ranks:
        """Ranks that don't all run an engine can't wait for each other, nor can those that may run out of data."""
        if any(map(is_joined, self._planner.view.ddp_wrappers)):
            return Ranks()
        ranks = self._planner.plan.ranks
        if self._ranks is None:
            seconds = self._adapter.patience_seconds
            have_all_come = ranks.world_size == 1 or compare_notes("protect", ranks, seconds) == ["protect"]
            self._ranks = ranks if have_all_come else Ranks()
        return self._ranks

    def _judge_together(self, optimizer: Any, notes: _OptimizerNotes, guard: protection.Protection) -> None:
        ranks = self._together()
        device = self._planner.plan.device
        values: list[float] = []
        number = torch.zeros(1)
        with self._guard("judging a step"):  # A rank that fails here still joins the collective.
            values = [loss.copy.value() for loss in self._losses]
            loss = math.nan if self._is_loss_bad(values, optimizer) else sum(filter(math.isfinite, values))
            gradients = _gradients_of(optimizer) if self._reads_gradients() else []
            number = guard.own_number(loss, gradients, device)
        mean = protection.mean_over_ranks(number, ranks, device)
        is_nonfinite = not math.isfinite(mean)
        is_spike = False
        if is_nonfinite:
            # It is settled first, so that the step is dropped even if a warning of ours is made to raise.
            self._drop("nonfinite", optimizer)
            if self.is_dropping:  # The replay must not meet a NaN that the step itself has left there.
                guard.restore_buffers()
            self._reporter.on_nonfinite(self._bad_step(values), together=ranks)
        else:
            self._reporter.note_fine(self._step)
            is_spike = bool(mean) and self._follow_loss(mean, notes, together=ranks)
        if is_spike:
            self._drop("loss_spike", optimizer)
            if self.is_dropping:
                guard.restore_buffers()
        self._has_copied_buffers = False

    def _drop(self, name: str, optimizer: Any) -> None:
        if not self._settings.protects_from(name):
            return
        if self._settings.stops_on(name):
            is_news = not self._pipeline.must_stop
            self._pipeline.stop()
            if is_news and name in map(fault_of, self._results.findings):  # It may get no finding.
                self._warn_once("stop again", f"stopping at step {self._step}, as stop_on asks: `{name}` is back")
        if why := protection.why_undroppable(optimizer) or self._adapter.why_steps_are_hidden():
            self._warn_once("undroppable", f"step {self._step} is bad and can't be dropped, since {why}")
            return
        self.is_dropping = True
        if self._has_skipped or name not in self._settings.skip_on:
            return
        self._has_skipped = True
        self._results.count_bad_step("skipped")
        self._pipeline.add_scalars(self._step, {SKIPPED: 1.0})
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            self._pipeline.stop()
            self._warn_once(
                "skips", f"stopping at step {self._step}: {MOST_SKIPS_IN_A_ROW} steps in a row were skipped"
            )


def _mark_stale(calls: Iterable[KeptCall]) -> None:
    for call in calls:
        call.is_stale = True


def _gradients_of(optimizer: Any) -> list[Tensor]:
    return [local_part(each.grad) for each in protection.parameters_of(optimizer) if each.grad is not None]
