"""The engine: it takes a loop's events, and gives back values, findings and whether to stop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats._failures import Guard, WarnOnce
from lit_layerstats.capture.autograd import without_gradients
from lit_layerstats.capture.optimizing import new_optimizers_patch
from lit_layerstats.checks.step import FIRST_STEPS
from lit_layerstats.engine import checkpoints
from lit_layerstats.engine.adapter import LoopAdapter
from lit_layerstats.engine.bad_steps import BadSteps
from lit_layerstats.engine.hooks import StandingHooks, StepHooks
from lit_layerstats.engine.keeping import Call
from lit_layerstats.engine.optimizers import Accumulation, Optimizers
from lit_layerstats.engine.pipeline import Outcome, Pipeline, Run, Sample, Sink
from lit_layerstats.engine.planning import Planner
from lit_layerstats.engine.protection import drop_gradients, why_undroppable
from lit_layerstats.engine.rank_merge import (
    FAILURES,
    HAS_CHANGED,
    IS_UNFINISHED,
    SCALARS,
    RankMerge,
    Values,
    is_true_on_any_rank,
)
from lit_layerstats.engine.results import Results
from lit_layerstats.engine.schedule import LONGEST_WAIT, Schedule
from lit_layerstats.engine.settings import Settings
from lit_layerstats.engine.step import StepState
from lit_layerstats.engine.step_scalars import Entry, ScalarKeeper, blank, pack
from lit_layerstats.sandbox.sandbox import Sandbox
from lit_layerstats.stats.base import LoopInfo, Merge, Plan, Source, Step
from lit_layerstats.stats.passes import ModuleTaps
from lit_layerstats.stats.recorded import Recorded
from lit_layerstats.stats.snapshot import Position
from lit_layerstats.summary import WIDTH, summarize
from lit_layerstats.summary.backends.dispatch import forced_backend
from lit_layerstats.tensors.masks import MaskFinder
from lit_layerstats.tensors.model_view import ModelView

NOWHERE: Position = (None, None)
# The checks see this many batches of each loader in each validation.
_VALIDATION_BATCHES = 4


@dataclass(frozen=True)
class _Carried:
    """After a step that only accumulated gradients, its activations are kept so that the next step adds to them."""

    next_step: int
    plan: Plan
    histograms: bool


class Engine:
    """Follows one run. It keeps every step's loss, opens a `StepState` for each sampled step, and passes its sample on.

    A loop that frames its micro-batches calls `start_batch` and `end_batch` for each, with `before_backward`,
    `after_backward` and `before_step` between. Any other calls `start_step`, and hooks send the rest. Both then call
    `end_step`, and at last `close` or `abort`.
    """

    def __init__(self, adapter: LoopAdapter, settings: Settings, results: Results, sinks: Sequence[type[Sink]]) -> None:
        self.settings = settings
        self.guard = Guard()
        self.warn_once = WarnOnce(silent=not adapter.is_global_zero)
        self._adapter = adapter
        self._results = results
        self._schedule = Schedule(adapter, settings, self.warn_once)
        self._planner = Planner(adapter, settings, self.guard, self.warn_once)
        self._optimizers = Optimizers(adapter)
        self._new_optimizers = new_optimizers_patch(self._optimizers.note_new)
        self._accumulation = Accumulation()
        self._scalars = ScalarKeeper(0)
        self._first_step: int | None = None
        self._latest_step: int | None = None
        self._is_in_step = False
        self._state: StepState | None = None
        """None on a step that isn't sampled."""
        self._carried: _Carried | None = None
        self._validating: tuple[Source, ...] = ()
        """The sources that have been shown the validation batch under way."""

        view = self._planner.view
        if forced_backend():
            summarize([torch.ones(1, device=adapter.device(view))])  # Raises now if that back end can't run.
        results.layout = view.layout
        if view.warning:
            self.warn_once("layout", view.warning)
        run = Run(adapter, settings, results, self.guard)
        self._run = run
        self._pipeline = Pipeline(run, sinks, self._planner, self._schedule, self.warn_once)
        self._bad_steps: BadSteps | None = None
        self._standing: StandingHooks | None = None
        self._keeps_model_calls = False
        self._backward_passes: set[int] = set()
        """How many a step may have, where sampled ones have shown that all of them add to the step's loss."""
        if settings.judges_steps:
            self._require_droppable_steps()
            self._bad_steps = BadSteps(run, self._planner, self._schedule, self._pipeline, self.warn_once)
        if results.kept:
            checkpoints.after_loading(run, self._planner, self._optimizers.known())

    def _require_droppable_steps(self) -> None:
        reasons = [self._adapter.why_steps_are_hidden(), *map(why_undroppable, self._adapter.optimizers())]
        if self.settings.skip_on and (why := next(filter(None, reasons), None)):
            raise ValueError(f"skip_on can't drop a step, since {why}: use stop_on, which stops after that step")

    @property
    def view(self) -> ModelView:
        return self._planner.view

    @property
    def must_stop(self) -> bool:
        """Whether a step has been dropped for `stop_on`. That is known before the step ends."""
        return self._pipeline.must_stop

    def optimizers(self) -> list[Any]:
        """Those that were given, and those that have been found."""
        return self._optimizers.known()

    def keep_model_calls(self) -> None:
        """Before the first step of a loop that gives no `run_call`. The model's own calls are then replayed."""
        self._keeps_model_calls = self.settings.replay or self.settings.protects

    # The start of a step.

    def start_batch(self, step: int, batch: object, position: Position, *, is_automatic: bool) -> None:
        """`is_automatic` says that the loop itself runs the backward pass and the optimizers, and tells of both."""
        self._optimizers.are_automatic = is_automatic
        self._enter(step, position, is_framed=True)
        self._attach(batch, on_error=lambda: None)

    def start_step(self, step: int, position: Position = NOWHERE, on_error: Callable[[], None] = lambda: None) -> None:
        """`on_error` is called if a pass of a sampled step raises, for a loop that may not tell of that itself."""
        self._enter(step, position, is_framed=False)
        self._attach(None, on_error)

    def _enter(self, step: int, position: Position, *, is_framed: bool) -> None:
        if self._first_step is None:
            self._start_run(step, is_framed=is_framed)
        is_new_step = step != self._latest_step or not self._is_in_step
        if self._bad_steps is not None:
            with self.guard("preparing to judge a step"):
                self._bad_steps.start_batch(step, position, is_new_step=is_new_step)
        if is_new_step:
            if self._standing is not None:
                self._standing.start_step()
            self._latest_step = step
            self._is_in_step = True
            self._accumulation.end()
            with self.guard("keeping the loss"):
                self._optimizers.start_step()
            with self.guard("preparing a sampled step"):
                self._close_state()
                self._state = self._open_state(step, is_framed=is_framed)
        if self.settings.keeps_scalars:
            with self.guard("keeping the loss"):
                scaler = self._adapter.scaler() or self._optimizers.scaler
                self._scalars.start_batch(step, position, self._optimizers.learning_rate, scaler)

    def _attach(self, batch: object, on_error: Callable[[], None]) -> None:
        if self._state is not None:
            self._state.detach()
            hooks = StepHooks(self._state, on_error, is_searching=self._schedule.is_waiting)
            self._state.attach(hooks.attach, batch, is_eager=self.settings.eager_sampling)

    def _start_run(self, step: int, *, is_framed: bool) -> None:
        self._first_step = step
        self._scalars = ScalarKeeper(step)
        self._schedule.start_fit(step)
        with self.guard("preparing the run"):
            self._optimizers.start_run()
            if not is_framed:
                self._new_optimizers.take_off()
                self._new_optimizers.put_on()
            self._planner.refresh()
            plan = self._planner.plan
            training = self._adapter.training(self._planner.view, plan.ranks)
            is_resumed = step > self._adapter.first_step
            for source in plan.sources:
                source.fruitless = 0.0
                without_gradients(partial(source.start_run, training, self._results.kept, is_resumed=is_resumed))
        with self.guard("attaching the hooks that judge each step"):
            self._attach_standing_hooks()

    def _attach_standing_hooks(self) -> None:
        if self._standing is not None:
            self._standing.close()
        if self._bad_steps is None:
            return
        self._standing = StandingHooks(self._bad_steps, self.guard, self._before_any_step)
        if self._keeps_model_calls:
            self._standing.hook_model_calls(self._adapter.model())
        if not self._optimizers.are_automatic:
            self._standing.hook_backward()
        if not self._optimizers.are_automatic or self.settings.protects:
            self._standing.hook_steps()

    def _open_state(self, step: int, *, is_framed: bool) -> StepState | None:
        schedule = self._schedule
        carried = self._carried
        self._carried = None
        is_sampled = schedule.is_sampled(step)
        # A step that leads up to a logged one, by accumulation, is read for what follows the data.
        leads_up = any(map(schedule.is_logged, self._optimizers.steps_ahead(step)))
        is_first = step == self._first_step
        # `watch` starts a run before the user's loop does, so some sources look again when its first step comes.
        looks_again = is_first and not is_framed and any(each.sees_first_step for each in self._planner.plan.sources)
        if not (is_sampled or leads_up or looks_again or self._optimizers.is_in_doubt):
            return None

        self._planner.refresh()
        plan = self._planner.plan
        histograms = self.settings.histograms and (schedule.may_log(step) or leads_up)
        goes_on = False
        if carried and carried.next_step == step and carried.plan is plan and carried.histograms >= histograms:
            goes_on = True
            histograms = carried.histograms
        is_diagnostic = is_sampled and schedule.is_diagnostic(step)
        sources = []
        for source in plan.sources:
            # A model that shows no attention, say, in the first steps isn't searched for it again.
            if source.waits_for_diagnostic_step and not (is_diagnostic and source.fruitless < FIRST_STEPS):
                continue
            if not (goes_on and source.follows_data):
                source.clear()
                source.failed = False
            if is_sampled or source.sees_first_step or (leads_up and source.follows_data and not source.is_for_checks):
                sources.append(source)
        return StepState(
            plan,
            self._context_of(step, histograms=histograms, is_diagnostic=is_diagnostic),
            sources,
            self._optimizers,
            self.guard,
            is_framed=is_framed,
            may_begin_midway=self._optimizers.may_be_accumulating and not goes_on,
        )

    def _context_of(self, step: int, *, histograms: bool, is_diagnostic: bool) -> Step:
        view = self._planner.view
        ranks = self._planner.plan.ranks
        training = self._adapter.training(view, ranks)
        training.scaler = training.scaler or self._optimizers.scaler
        training.is_first_step = step == self._first_step
        stacks = {output.stack for output in view.layout.outputs if not output.is_module}
        masks = MaskFinder(self.settings.mask_key, ranks, stacks, self.warn_once)
        loop = self._adapter.loop_info() if is_diagnostic else LoopInfo()
        taps = ModuleTaps(training, masks, self.guard)
        return Step(training, taps, histograms, step, is_diagnostic=is_diagnostic, loop=loop)

    # Within a step.

    def see_loaded_batch(self, batch: object) -> None:
        """A micro-batch as the loader gave it, in a loop that doesn't call `start_batch`."""
        if self._state is not None:
            self._state.see_loaded_batch(batch)

    def run_call(self, call: Call, function: Callable[..., Any] | None = None) -> Any:
        """Run a micro-batch, and keep it for a replay. `function` is what really runs, if that isn't the call's."""
        bad_steps = self._bad_steps
        run = function or call.function
        if bad_steps is None or bad_steps.is_in_call or not torch.is_grad_enabled() or Sandbox.is_open():
            return run(*call.args, **call.kwargs)
        return bad_steps.keep_and_run(call, run)

    def _before_any_step(self, optimizer: Any, *, is_last_word: bool) -> None:
        """From the standing hooks. `is_last_word` is False before a scaler's step, which may still unscale."""
        bad_steps = self._bad_steps
        if bad_steps is None:
            return
        with self.guard("judging a step"):
            if not bad_steps.owns(optimizer):
                return
            self._optimizers.note_learning_rate(optimizer)
            bad_steps.judge(optimizer)
        if bad_steps.is_dropping and is_last_word:
            if self._state is not None:  # It reads the gradients while they are there.
                self._state.before_step(optimizer)
            drop_gradients(optimizer)

    def after_closure(self, optimizer: Any) -> None:
        """For a run that began inside the closure, and so too late to hook that step of `optimizer`."""
        self._before_any_step(optimizer, is_last_word=True)
        if self._state is not None:
            self._state.before_step(optimizer)

    def before_backward(self, loss: Tensor) -> None:
        if Sandbox.is_open():
            return
        if self._bad_steps is not None and self._optimizers.are_automatic:
            with self.guard("reading a loss"):
                self._bad_steps.add_loss(loss, is_ours=True)
        if not self._optimizers.are_automatic:  # The loss is then the sum of those whose gradients still count.
            with self.guard("keeping the loss"):
                if self._accumulation.was_discarded(self._planner.view.parameters, self._optimizers.silent()):
                    self._scalars.discard_losses()
                self._scalars.add_loss(loss, NOWHERE, is_scaled=True)
        if self._state is not None:
            self._state.before_backward(loss)

    def after_backward(self) -> None:
        if Sandbox.is_open():
            return
        view = self._planner.view
        if not (self._optimizers.are_automatic or view.inventory.flat_groups):
            with self.guard("keeping the loss"):
                self._accumulation.after_backward(view.parameters, self._optimizers.silent())
        if self._state is not None:
            self._state.after_backward()
            if self._optimizers.are_automatic:
                self._state.end_passes()

    def before_step(self, optimizer: object, *, are_gradients_final: bool = True) -> None:
        """The gradients aren't final if the user's hooks may yet change them, other than by clipping."""
        self.note_learning_rate(optimizer)
        if self._state is not None:
            self._state.before_step(optimizer, are_gradients_final=are_gradients_final)
            if self._optimizers.are_automatic:
                self._state.end_passes()
        if self._bad_steps is None or self._standing is None or not self._optimizers.are_automatic:
            return
        with self.guard("judging a step"):
            if are_gradients_final:
                self._bad_steps.judge(optimizer)
            else:
                self._standing.hook_steps()

    def note_learning_rate(self, optimizer: object) -> None:
        """`optimizer` is about to step. A loop that tells this once must tell it on every step."""
        with self.guard("keeping the loss"):
            self._optimizers.before_step(optimizer)
            if not self._optimizers.are_automatic:
                self._accumulation.end()
                self._scalars.keep_losses()

    def use_scaler(self, scaler: Any) -> None:
        """It is about to scale this model's loss, and wasn't known when the step began."""
        self._optimizers.scaler = scaler
        self._scalars.use_scaler(scaler)
        if self._bad_steps is not None:
            self._bad_steps.scaler = scaler
        if self._state is not None:
            self._state.use_scaler(scaler)

    def read_gradients(self) -> None:
        if self._state is not None:
            self._state.read_gradients()

    def record(self, name: str, tensor: Tensor, mask: Tensor | None) -> None:
        if self._state is None or self._state.has_failed:
            return
        for source in self._state.sources:
            if isinstance(source, Recorded):
                source.record(name, tensor, mask)

    def misses_compiled_records(self) -> bool:
        return not self.settings.eager_sampling or (self._state is not None and self._state.misses_compiled_records)

    def add_loss(self, loss: Tensor | float, position: Position = NOWHERE, **kind: Any) -> None:
        """A micro-batch's part of the step's loss, in a loop that gives none to `end_step`. See `ScalarKeeper`."""
        with self.guard("keeping the loss"):
            self._scalars.add_loss(loss, position, **kind)

    def move_to(self, position: Position) -> None:
        """The next micro-batch's place in the data, in a loop that doesn't frame them."""
        if self._bad_steps is not None and self._latest_step is not None:
            self._bad_steps.start_batch(self._latest_step, position, is_new_step=False)

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers that the user has logged, for the history. Nothing may change their tensors afterwards."""
        if not Sandbox.is_open():
            self._pipeline.add_scalars(step, values)

    def end_batch(self) -> None:
        if self._state is not None:
            self._state.detach()

    # The end of a step.

    def end_step(self, loss: Tensor | float | None = None) -> Outcome:
        """On several ranks, all must call this after each step."""
        if self._latest_step is None:
            return Outcome()
        step = self._latest_step
        self._pipeline.end_step(step)
        if self._bad_steps is not None and self._is_in_step:
            with self.guard("judging a step"):
                self._bad_steps.end_step(loss)
        sample = self._take_sample(step, loss, has_raised=False)
        if sample is None or not self._pipeline.add(sample):
            self._pipeline.back_up(self._scalars.latest)
            return Outcome(should_stop=self._pipeline.must_stop)
        outcome = self._pipeline.take_outcome()
        if sample.merge is not None and self.settings.stops_on_extra_check:
            outcome = replace(outcome, should_stop=self._agree_to_stop(outcome.should_stop, sample.plan))
        if outcome.has_model_changed:
            with self.guard("merging the ranks' summaries"):
                self._planner.agree(range(step, step + 1))
        return outcome

    def end_step_alone(self) -> None:
        """Once the process group is gone. No sample can be merged then, so the step keeps only its scalars."""
        with self.guard("keeping the loss"):
            self._add_standing_losses(None)
            self._scalars.end_step()
            self._pipeline.back_up(self._scalars.latest)

    def _agree_to_stop(self, should_stop: bool, plan: Plan) -> bool:
        """A user's check may fail, or find something, on one rank alone. If only that stopped, the rest would hang."""
        agreed = is_true_on_any_rank(should_stop, plan.device)
        if agreed and not should_stop:
            self.warn_once("stop elsewhere", "stopping, as stop_on asks: a check has a finding on another rank")
        return agreed

    def _take_sample(self, step: int, loss: Tensor | float | None, *, has_raised: bool) -> Sample | None:
        if not self._is_in_step:
            return None
        self._is_in_step = False
        is_sampled = self._schedule.is_sampled(step)
        may_log = self._schedule.may_log(step) and not has_raised
        is_uneven = self._state is not None and self._state.has_uneven_steps
        if loss is not None:
            self.add_loss(loss)
        plan = self._planner.plan
        values = self._finish_state(step, loss)
        self._scalars.end_step()
        if not is_sampled:
            return None

        is_diagnostic = self._schedule.is_diagnostic(step)
        if is_diagnostic:
            self._schedule.note_diagnostic(step)
        steps, entries = self._scalars.take(step)
        self._optimizers.end_sample()
        with self.guard("merging the ranks' summaries") as meeting:
            have_all_come = self._planner.meet(steps, is_uneven=is_uneven)
        if meeting.failed or not have_all_come:
            return None
        if plan is not self._planner.plan:
            values = {}
        sample = Sample(step, self._planner.plan, values, may_log=may_log, has_raised=has_raised)
        return self._merged(sample, steps, entries, is_diagnostic=is_diagnostic)

    def _finish_state(self, step: int, loss: Tensor | float | None) -> Values:
        state = self._state
        values: Values = {}
        seen = None
        if state is not None:
            self._adapter.device_of_loss = state.device_of_loss or self._adapter.device_of_loss
            if self._schedule.is_sampled(step) and not state.has_failed:
                self._check_parameters(state)
            values = state.finish(loss, may_log=self._schedule.may_log(step))
            if not (self._scalars.has_loss or state.has_unseen_scale):
                for differentiated in state.losses:
                    self.add_loss(differentiated, is_scaled=True)
        self._add_standing_losses(state)
        if state is not None and not state.has_failed:
            seen = state.seen()
            if self._schedule.is_logged(step):
                state.warn_if_nothing_ran()
            # In a run whose optimizers never step, gradients aren't being accumulated for anything.
            may_step_later = self._optimizers.has_stepped or step - (self._first_step or 0) < LONGEST_WAIT
            if state.had_backward and not seen.is_real and may_step_later:
                self._carried = _Carried(next_step=step + 1, plan=self._planner.plan, histograms=state.histograms)
                values[IS_UNFINISHED] = np.ones(1)
        self._close_state()
        if not self._optimizers.are_automatic:
            with self.guard("following the optimizers"):
                self._optimizers.end_step(step, seen, self._planner.view.rows)
        return values

    def _add_standing_losses(self, state: StepState | None) -> None:
        """A step that is like a sampled one has the sum of what it has differentiated for its loss."""
        if self._standing is None:
            return
        losses = self._standing.losses
        if state is not None:
            have_all_counted = len(losses) == len(state.losses) and not state.has_unseen_scale
            self._backward_passes = self._backward_passes | {len(losses)} if have_all_counted else set()
        elif len(losses) in self._backward_passes and not self._scalars.has_loss:
            for loss in losses:
                self.add_loss(loss, is_scaled=True)

    def _check_parameters(self, state: StepState) -> None:
        """A plain loop's step begins as the last one ends, so any change of the model comes after it has begun.

        In other loops a change comes from within the step. A module may make a part of itself on first use there, or
        replace a copy of itself in every step, so only the parameters that are being trained count.
        """
        with self.guard("following a training step") as attempt:
            state.detach()
            if self._planner.has_other_parameters(state.owned_rows() if state.is_framed else None):
                state.has_failed = True
                self.warn_once(
                    "changed model",
                    f"step {state.number} has no statistics, because parameters were added to the model, removed, "
                    "replaced or resized since the step before it ended. The steps after it cover the model as it "
                    "is now",
                )
        state.has_failed |= attempt.failed

    def _close_state(self) -> None:
        if self._state is not None:
            self._state.close(keeps_activations=self._carried is not None)
            self._state = None  # Only now, so that after an interrupt the next call finishes the work.

    def _merged(self, sample: Sample, steps: range, entries: list[Entry], *, is_diagnostic: bool) -> Sample | None:
        """The sample with the scalars of the steps since the last one, and merged over the ranks."""
        plan = sample.plan
        values = sample.values
        values.setdefault(FAILURES, np.ones(len(plan.sources)))
        histograms = self.settings.histograms and sample.may_log
        no_scalars = blank(steps if self.settings.keeps_scalars else range(0))
        merge = None
        if plan.ranks.world_size > 1:
            merge = RankMerge(plan, list(map(len, no_scalars)), histograms=histograms, is_diagnostic=is_diagnostic)
        with self.guard("merging the ranks' summaries"):
            if sample.may_log:
                self._read_on_all_ranks(plan, values)
            if self.settings.histograms and not histograms:
                values |= {each: table[:, :WIDTH] for each, table in values.items() if each.merge is Merge.SUMMARIES}
            if self.settings.keeps_scalars:
                values.update(zip(SCALARS, no_scalars, strict=True))
                with self.guard("keeping the loss"):
                    values.update(zip(SCALARS, pack(steps, entries, plan.ranks, plan.device), strict=True))
            if merge is None:
                return sample
            values[HAS_CHANGED] = np.array([self._planner.has_changed])
            merge.send(values)
        if merge is None:
            return None
        # After a failure, a collective is left. Should that fail too, its error ends the run, which beats a hang.
        values.clear()
        merge.give_up()
        return Sample(sample.step, plan, merge.values, may_log=sample.may_log, merge=merge)

    def _read_on_all_ranks(self, plan: Plan, values: Values) -> None:
        training = self._adapter.training(self._planner.view, plan.ranks)
        for index, source in enumerate(plan.sources):
            if type(source).read_on_all_ranks is Source.read_on_all_ranks:
                continue
            with self.guard(f"reading `{source.name}`") as attempt:
                without_gradients(source.read_on_all_ranks, training)
            values[FAILURES][index] = attempt.failed
            for channel in source.channels:
                value = channel.resolved()
                channel.value = None
                if value is not None:
                    values[channel] = value

    # Validations, checkpoints, and the end of the run.

    def see_validation_batch(self, batch: object, loader: int, index: int) -> None:
        if index >= _VALIDATION_BATCHES or Sandbox.is_open():
            return
        self.end_validation_batch()
        self._validating = self._planner.plan.sources
        for source in self._validating:
            with self.guard(f"reading `{source.name}`"):
                without_gradients(source.see_validation_batch, batch, loader, index)

    def end_validation_batch(self) -> None:
        for source in self._validating:
            with self.guard(f"reading `{source.name}`"):
                source.end_validation_batch()
        self._validating = ()

    def before_checkpoint(self) -> None:
        """Bring the results to where a resume needs them. It runs no collective, so one rank may call it alone."""
        if self._pipeline.has_started:
            checkpoints.before_checkpoint(self._run, self._planner, self._optimizers.known(), self._pipeline.ended_step)
        self.flush()

    def lasting_for_checkpoints(self) -> dict[str, Any]:
        return checkpoints.lasting_for_checkpoints(self._planner.plan)

    def flush(self, *, after_exception: bool = False) -> None:
        """Bring the sinks and the results up to date. It runs no collective, so one rank may call it alone."""
        self._read_late_numbers()
        self._pipeline.flush(self._scalars, after_exception=after_exception)

    def conclude(self, *, is_complete: bool = True) -> None:
        """Let the checks see the steps after the last sample, and say what only the end of a run shows."""
        self._read_late_numbers()
        self._pipeline.conclude(self._scalars, is_complete=is_complete)

    def _read_late_numbers(self) -> None:
        if self._bad_steps is not None:
            with self.guard("judging a step"):
                self._bad_steps.read_late(waits=True)

    def restart(self) -> None:
        """Before the results are replaced by a checkpoint's. The checks and the history go on from that."""
        self._is_in_step = False
        self._carried = None
        self._first_step = None
        self._close_state()
        self.flush()
        self._pipeline.restart()

    def close(self) -> None:
        unfinished = self._state
        self._leave()
        self.conclude()
        self._pipeline.stop_backup()
        self.flush()
        self._pipeline.close()
        self._schedule.close()
        if unfinished is not None and not self._pipeline.has_started:
            unfinished.warn_if_stepped()

    def abort(self, error: BaseException | None = None) -> None:
        """After an exception, keep what the step has shown so far, unless that would take a collective."""
        try:
            if self._bad_steps is not None:
                with self.guard("judging a step"):
                    self._bad_steps.after_error(error)
            state = self._state
            if state is not None and not state.has_failed and self._planner.plan.ranks.world_size == 1:
                self._pipeline.start(state.number)
                sample = self._take_sample(state.number, None, has_raised=True)
                if sample is not None:
                    self._pipeline.add(sample)
        finally:
            self._leave()
        self.conclude(is_complete=False)
        self._pipeline.stop_backup()
        self.flush(after_exception=True)

    def _leave(self) -> None:
        self.end_validation_batch()
        self._close_state()
        self._new_optimizers.take_off()
        if self._standing is not None:
            self._standing.close()
        self._planner.leave()
