"""Starts and ends the recording of each sampled step, and merges it over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats._guard import Guard
from lit_layerstats._warnings import Notices
from lit_layerstats.engine import exchange, trail
from lit_layerstats.engine.lookout import Lookout
from lit_layerstats.engine.loop import Loop
from lit_layerstats.engine.optimizers import Optimizers
from lit_layerstats.engine.planning import Crew, Planner
from lit_layerstats.engine.recording import Recording
from lit_layerstats.engine.schedule import FIRST_STEPS, LONGEST_WAIT, Schedule
from lit_layerstats.engine.settings import Settings
from lit_layerstats.snapshot.evidence import Floats, Position, Trail
from lit_layerstats.sources.agreement import collect
from lit_layerstats.sources.alignment import MaskFinder
from lit_layerstats.sources.base import Source, Step
from lit_layerstats.sources.channel import Merge
from lit_layerstats.sources.passes import Passes
from lit_layerstats.summary import WIDTH


@dataclass(frozen=True)
class Sample:
    """A sampled step's channels, merged over the ranks and perhaps still on the device."""

    step: int
    may_log: bool
    crew: Crew
    values: exchange.Values
    has_raised: bool = False
    merge: exchange.RankMerge | None = None
    """On several ranks. Until the host has finished it, `values` are the results of its collectives."""


class Sampler:
    """Owns a run's plan and optimizers, the present step's lookout, and what one step carries over into the next."""

    def __init__(self, loop: Loop, settings: Settings, schedule: Schedule, guard: Guard, notices: Notices) -> None:
        self._loop, self._settings, self._schedule, self._guard, self._notices = (
            loop,
            settings,
            schedule,
            guard,
            notices,
        )
        self.planner, self._optimizers = Planner(loop, settings, guard, notices), Optimizers(loop)
        self.lookout: Lookout | None = None
        self._step: int | None = None
        self._first_step: int | None = None
        self._trail = trail.TrailKeeper(0)
        self._carried: tuple[int, Crew, bool] | None = None
        """Set after a step that only accumulated gradients, whose activations are kept so that the next adds to them.
        It holds the number of that next step, the crew that keeps them, and whether they have bucket counts."""

    def start_batch(self, step: int, batch: object, position: Position, on_error: Callable[[], None]) -> None:
        if step != self._step:
            if self._first_step is None:
                self._start_run(step)
            with self._guard("preparing a sampled step"):
                self._start_step(step)
        if self._settings.keeps_trail:
            with self._guard("keeping the loss"):
                scaler = self._loop.scaler() or self._optimizers.scaler
                self._trail.start_batch(step, position, self._optimizers.known(), scaler)
        if (lookout := self.lookout) is not None:
            lookout.end_batch()
            lookout.on_error = on_error
            options = {"is_eager": self._settings.eager_sampling, "is_searching": self._schedule.is_waiting}
            lookout.tell(lambda: lookout.start_batch(batch, **options))

    def add_loss(self, loss: Tensor | float, position: Position = (None, None), **kind: Any) -> None:
        with self._guard("keeping the loss"):
            self._trail.add_loss(loss, position, **kind)

    def _start_run(self, step: int) -> None:
        self._first_step, self._trail = step, trail.TrailKeeper(step)
        with self._guard("preparing the run"), torch.no_grad():
            self.planner.refresh()
            training = self._loop.training(self.planner.view, self.planner.crew.plan.ranks)
            for source in self.planner.crew.sources:
                source.start_run(training, is_resumed=step > self._loop.first_step)

    def _start_step(self, step: int) -> None:
        self.abandon_step()
        self._step, schedule, is_sampled = step, self._schedule, self._schedule.is_sampled(step)
        # A step that leads up to a logged one, by accumulation, is read for what follows the data.
        leads_up = any(map(schedule.is_logged, self._optimizers.steps_ahead(step)))
        carried, self._carried = self._carried, None
        # `watch` starts a run before the user's loop does, so some sources look again when its first step comes.
        is_first = step == self._first_step and not self._loop.sends_events
        if not (is_sampled or leads_up or (is_first and any(s.sees_first_step for s in self.planner.crew.sources))):
            return
        self.planner.refresh()
        crew, view = self.planner.crew, self.planner.view
        histograms = self._settings.histograms and (schedule.may_log(step) or leads_up)
        goes_on = carried is not None and carried[:2] == (step, crew) and carried[2] >= histograms
        # A model that shows no attention, say, in the first steps isn't searched for it again.
        is_probe = is_sampled and schedule.is_probe(step)
        awake = [s for s in crew.sources if not s.waits_for_probe or (is_probe and s.fruitless < FIRST_STEPS)]
        for source in awake:
            if not (goes_on and source.follows_data):
                source.clear()
                source.failed = False
        training = self._loop.training(view, crew.plan.ranks)
        training.scaler, training.is_first_step = training.scaler or self._optimizers.scaler, step == self._first_step
        stacks = {output.stack for output in view.layout.outputs if not output.is_module}
        passes = Passes(
            training, MaskFinder(self._settings.mask_key, crew.plan.ranks, stacks, self._notices), self._guard
        )
        context = Step(training, passes, carried[2] if carried and goes_on else histograms, step)
        sources = [
            source
            for source in awake
            if is_sampled or (leads_up and source.follows_data and not source.is_evidence) or source.sees_first_step
        ]
        recording = Recording(context, sources, self._loop, self._optimizers, self._guard)
        self.lookout = Lookout(recording, self._loop, self._optimizers, self._guard, self._notices)

    def end_step(self, loss: Tensor | float | None, *, is_salvaged: bool = False) -> Sample | None:
        """The step's sample, if it has one. On several ranks, all must call this after each step."""
        step, self._step = self._step, None
        if step is None:
            return None
        is_sampled, may_log = self._schedule.is_sampled(step), self._schedule.may_log(step) and not is_salvaged
        is_uneven = self.lookout is not None and self.lookout.recording.step.training.has_uneven_steps
        if loss is not None:
            self.add_loss(loss)
        with self._guard("keeping the loss"):
            self._trail.end_step(self._optimizers.known(), self.lookout.recording.rate if self.lookout else None)
        crew, values = self.planner.crew, self._finish(step, loss)
        if not is_sampled:
            return None
        if is_probe := self._schedule.is_probe(step):
            self._schedule.note_probe(step)
        steps, entries = self._trail.take(step)
        self._optimizers.awake.clear()
        histograms = self._settings.histograms and may_log
        with self._guard("merging the ranks' summaries") as agreeing:
            if is_uneven and crew.plan.ranks.world_size > 1:
                why = "under DDP's join() a rank that has run out of data can't take part in a merge"
                self.planner.stop_merging(why, "give all ranks as many batches to have them merged")
            if self.planner.must_agree:
                self.planner.agree(steps)
        if agreeing.failed:
            return None
        if crew is not self.planner.crew:
            crew, values = self.planner.crew, {}
        values.setdefault(crew.failures, np.ones(len(crew.sources)))
        no_trail = trail.blank(steps if self._settings.keeps_trail else range(0))
        merge = None
        if crew.plan.ranks.world_size > 1:
            merge = exchange.RankMerge(crew, list(map(len, no_trail)), histograms=histograms, is_probe=is_probe)
        with self._guard("merging the ranks' summaries"):
            if may_log:
                self._read_on_all_ranks(crew, values)
            if self._settings.histograms and not histograms:
                values |= {c: table[:, :WIDTH] for c, table in values.items() if c.merge is Merge.SUMMARIES}
            if self._settings.keeps_trail:
                values.update(zip(crew.trail, no_trail, strict=True))
                with self._guard("keeping the loss"):
                    packed = trail.pack(steps, entries, crew.plan.ranks, crew.plan.device)
                    values.update(zip(crew.trail, packed, strict=True))
            if merge is None:
                return Sample(step, may_log, crew, values, is_salvaged)
            values[crew.has_changed] = np.array([self.planner.has_changed])
            merge.send(values)
        if merge is None:
            return None
        # After a failure, a collective is left. Should that fail too, its error ends the run, which beats a hang.
        values.clear()
        merge.give_up()
        return Sample(step, may_log, crew, merge.values, merge=merge)

    def trail_so_far(self) -> Trail | None:
        """Of the steps after the last sample. On several ranks it has no losses, since those are yet to be merged."""
        if (packed := self._pack_own(keeps=True)) is None:
            return None
        step, (totals, counts, maxima), size = *packed, self.planner.crew.plan.ranks.world_size
        if size > 1:
            totals = counts = np.zeros(len(counts))
        return trail.unpack(step, totals, counts, maxima, size)

    def last_trails(self, *, may_wait: bool) -> tuple[Trail | None, Trail | None]:
        """Of the steps after the run's last sample: this rank's own, and on rank 0 that of all ranks together.

        No collective is safe at the end, where a rank may have failed. So they meet in the key-value store.
        """
        unmerged, ranks = self.trail_so_far(), self.planner.crew.plan.ranks
        if (packed := self._pack_own(keeps=False)) is None:
            return None, None
        step, (totals, counts, maxima) = packed
        own = trail.unpack(step, totals, counts, maxima, ranks.world_size)
        if ranks.world_size == 1 or not (may_wait and self._settings.history):
            return own, unmerged
        topic = f"trail/{self._settings.prefix}/{own.steps}"
        if (notes := collect(topic, np.concatenate(packed[1]).tobytes(), ranks)) is None:
            return own, unmerged
        table, count = np.array([np.frombuffer(note) for note in notes]), len(own.steps)
        totals, counts = table[:, : 2 * count].sum(0).reshape(2, count)
        return own, trail.unpack(step, totals, counts, table[:, 2 * count :].max(0), ranks.world_size)

    def _pack_own(self, *, keeps: bool) -> tuple[int, list[Floats]] | None:
        if (step := self._trail.last_step) is None:
            return None
        steps, entries = self._trail.up_to(step) if keeps else self._trail.take(step)
        packed = trail.pack(steps, entries, self.planner.crew.plan.ranks, self.planner.crew.plan.device)
        return step, [torch.as_tensor(numbers).cpu().double().numpy() for numbers in packed]

    def _read_on_all_ranks(self, crew: Crew, values: exchange.Values) -> None:
        training = self._loop.training(self.planner.view, crew.plan.ranks)
        for index, source in enumerate(crew.sources):
            if type(source).read_on_all_ranks is Source.read_on_all_ranks:
                continue
            with self._guard(f"reading `{source.name}`") as attempt, torch.no_grad():
                source.read_on_all_ranks(training)
            values[crew.failures][index] = attempt.failed
            for channel in source.channels:
                value, channel.value = channel.resolved(), None
                if value is not None:
                    values[channel] = value

    def _finish(self, step: int, loss: Tensor | float | None) -> exchange.Values:
        lookout, crew, is_real = self.lookout, self.planner.crew, None
        values: exchange.Values = {}
        if lookout is not None:
            recording = lookout.recording
            recording.step.loss = loss
            lookout.tell(lookout.end_batch)
            # A plain loop's step begins as the last one ends, so the user may change the model after it has begun.
            if not self._loop.sends_events:
                lookout.tell(self._check_parameters, lookout, step)
            lookout.tell(lambda: values.update(recording.finish()))
            for seen in () if self._trail.has_loss or recording.step.training.has_unseen_scale else recording.losses:
                self.add_loss(seen, is_scaled=True)
        if lookout is not None and not lookout.has_failed:
            values[crew.failures], is_real = np.array([source.failed for source in crew.sources]), recording.is_real
            if self._schedule.is_logged(step):
                lookout.warn_if_nothing_ran()
            # In a run whose optimizers never step, gradients aren't being accumulated for anything.
            may_step_later = self._optimizers.has_stepped or step - (self._first_step or 0) < LONGEST_WAIT
            if recording.had_backward and not is_real and may_step_later:
                self._carried, values[crew.is_unfinished] = (step + 1, crew, recording.step.histograms), np.ones(1)
        self.abandon_step()
        if not self._loop.announces_every_step:
            with self._guard("following the optimizers"):
                self._optimizers.end_step(step, is_real=is_real)
        return values

    def _check_parameters(self, lookout: Lookout, step: int) -> None:
        if self.planner.has_other_parameters():
            lookout.has_failed = True
            self._notices.warn(
                "changed model",
                f"step {step} has no statistics, because parameters were added to the model, removed or replaced since "
                "the step before it ended. The steps after it cover the model as it is now",
            )

    def restart(self) -> None:
        self._step = self._carried = self._first_step = None
        self.abandon_step()

    def abandon_step(self) -> None:
        """Take everything off the model, and let go of all that the step has read."""
        lookout, self.lookout = self.lookout, None
        if lookout is not None:
            lookout.has_failed = True
            lookout.end_batch()
            for source in lookout.recording.sources:
                if not (self._carried and source.follows_data):
                    source.clear()
                for channel in source.channels:
                    channel.value = None
