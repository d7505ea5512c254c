"""A resumed run whose weights, optimizer or loss aren't what training had when it saved."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import MOST_BARS, Evidence, bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_form import LossForm
from lit_layerstats.checks.repetition import BatchFingerprints
from lit_layerstats.checks.saved_elements import Restored, SavedElements
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.checks.unsaved import UnsavedAttributes
from lit_layerstats.stats.parameters import Update

# The loss's level is known from so many steps before the checkpoint, and is compared with so many after it.
_FEWEST_LOSSES_BEFORE = 10
_LOSSES_AFTER = 5
_RATES_AFTER = 3


class ResumeMismatch(BuiltInCheck):
    """A resumed run should go on as if it had never stopped, so its weights and its optimizer's state must be those
    that were saved, but for rounding. A loop may save its parts an update apart, and may clip or normalise weights
    between two steps. So the threshold is on a weight's difference, in units of the first step's largest update.

    Weights that were loaded and then adjusted are a note, since a hook may shrink, project or swap them as each epoch
    starts. No such hook makes them anew, or puts back those that the run began with.

    A loss that leaves its level with all that intact may be a new stage on other data, which is a note. It is a finding
    if nothing speaks of a new stage, as the loader, the optimizer, the rate and the loss's terms are as before, or if
    an attribute that training had changed is back at its starting value.
    """

    threshold = 3.0
    collectors = (SavedElements, UnsavedAttributes, Update, BatchFingerprints, LossForm)
    causes = ("repeated_data",)

    @dataclass
    class State:
        resumed_at: int | None = None
        """The resume that the other fields are of."""
        has_judged_weights: bool = False
        has_fault: bool = False
        notes: dict[str, str] = field(default_factory=dict)
        """By what they are about."""
        lost: str | None = None
        before: list[float] = field(default_factory=list)
        """The last losses that the checks saw before the checkpoint."""
        after: list[float] = field(default_factory=list)
        rates: list[float] = field(default_factory=list)

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return step.resumed_at is not None and step.find(SavedElements) is not None

    def examine(self, step: SampledStep) -> Detection | None:
        restored = step.read(SavedElements)
        if self.state.resumed_at != step.resumed_at or step.step == step.resumed_at:
            progress = step.progress
            before = progress.window[: len(progress.window) - len(progress.levels)]
            attribute = step.find(UnsavedAttributes)
            self.state = self.State(step.resumed_at, lost=attribute.path if attribute else None, before=before)
        self.state.after += [level.loss for level in step.progress.levels]
        if step.lr is not None:
            self.state.rates.append(step.lr)
        notes = self.state.notes
        for judge in (self._weights, _optimizer, self._rate, self._loss):
            found = None if self.state.has_fault else judge(step, restored)
            if found is None:
                continue
            if not found.is_note:
                self.state.has_fault = True
                return found
            notes[judge.__name__] = found.message
        return Detection(" ".join(notes.values()), is_note=True) if notes and not self.state.has_fault else None

    def _weights(self, step: SampledStep, restored: Restored) -> Detection | None:
        if self.state.has_judged_weights or not restored.is_compared.any():
            return None
        info = step.info
        is_trainable = (info.stepped | info.idle | info.unowned) & restored.is_compared
        differs = restored.gaps > 0
        is_matrix = step.parts.is_matrix
        have_most_changed = (differs & is_trainable).sum() > is_trainable.sum() / 2

        # An update that is skipped, or has a learning rate of 0, says nothing of how far one goes.
        updates = step.by_tensor("update", "absmax")
        self.state.has_judged_weights = bool(updates.any())
        # One tensor's update varies far more from step to step than the model's largest does.
        is_replaced = is_matrix & restored.is_unrelated & (updates > 0)
        allowed = self.threshold * np.where(is_replaced, updates, updates.max() or math.inf)
        is_wrong = is_trainable & (restored.gaps > allowed)
        if have_most_changed and restored.changed_states == 0:  # So the two weren't saved an update apart.
            is_wrong = is_trainable & differs
        # Other code than an optimizer moves frozen tensors, such as a teacher's, and by any amount.
        is_wrong |= ~is_trainable & is_matrix & restored.is_unrelated & ~restored.was_loaded
        if not is_wrong.any():
            return None

        was_loaded = bool(restored.was_loaded[is_wrong].all())
        is_related = (restored.is_unrelated & is_matrix).sum() <= (differs & is_matrix).sum() / 2
        if is_related and restored.has_other_mode:
            return None
        of_matrices = is_wrong & is_matrix
        row = int(np.argmax(restored.gaps * (of_matrices if of_matrices.any() else is_wrong)))
        path = step.tensors[row].path
        seen = (
            f"After the resume at step {step.resumed_at}, {is_wrong.sum()} of {restored.is_compared.sum()} weights "
            f"aren't what training had when it saved: an element of {path} is off by {restored.gaps[row]:.2g}."
        )
        # A bias or a gain may have been clamped to its starting value.
        is_at_start = bool((restored.is_at_start & is_wrong & is_matrix).any())
        is_adjusted = (is_related and have_most_changed) or not (restored.is_unrelated & is_wrong).any()
        if is_at_start:
            seen += " Weights that training had changed are back at the values that the run began with."
        elif was_loaded and is_adjusted:
            hook = "They were changed after loading, which is right if a hook adjusts them, or swaps an average out."
            return Detection(f"{seen} {hook}", is_note=True)
        if was_loaded:
            advice = "They were loaded, and then changed. Initialise weights, or load pretrained ones, before resuming."
        else:
            advice = (
                "Save the weights that are being trained, with an average only beside them. Load them with "
                "strict=True, or read the keys that load_state_dict returns, and initialise nothing afterwards."
            )
        worst = np.argsort(-restored.gaps * is_wrong)[: min(MOST_BARS - 1, is_wrong.sum())].tolist()
        gaps = {step.tensors[each].path: restored.gaps[each] for each in dict.fromkeys([row, *worst])}
        levels = (("the largest change in one update", updates.max()),) if updates.any() else ()
        return Detection(
            seen,
            advice=advice,
            scope=step.parts.name_of(row),
            tensor=path,
            source="weight",
            value=restored.gaps[row],
            step=step.resumed_at,
            causes=(),
            chart=_beside_the_loss(bars("how far the weights are from those that were saved", gaps, levels=levels)),
        )

    def _loss(self, step: SampledStep, restored: Restored) -> Detection | None:
        """Only a rise counts, since the losses from before may be as old as the interval between two samples."""
        before = self.state.before
        after = self.state.after[:_LOSSES_AFTER]
        if len(before) < _FEWEST_LOSSES_BEFORE or len(after) < _LOSSES_AFTER:
            return None
        level = statistics.median(before)
        now = statistics.median(after)
        if min(after) <= max(before) or now - level <= max(max(before) - min(before), abs(level) / 4):
            return None
        seen = f"After the resume at step {step.resumed_at}, the loss has gone from {level:.3g} to {now:.3g}."
        batches = step.find(BatchFingerprints)
        has_same_data = batches is not None and not batches.feeding.may_be_other_data
        if self.state.lost is not None:
            seen += f" {self.state.lost}, which training had changed and no state dict holds, has started anew."
            advice = "Have it saved: make it a buffer with register_buffer, or return it from get_extra_state."
        elif step.find(LossForm):
            terms = "The loss has other terms than before, or weighs them otherwise, which is right in a new stage."
            return Detection(f"{seen} {terms}", is_note=True)
        elif has_same_data and restored.is_compared.any() and not self.state.notes:
            seen += " The weights, the optimizer, the learning rate and the loader's size are as they were."
            advice = (
                "Unless you have changed the loss or the data, compare what else the two runs make for themselves and "
                "no checkpoint holds: the same batch should give the same loss before and after loading."
            )
        else:
            return Detection(f"{seen} That is right if a new stage begins here, as on other data.", is_note=True)
        chart = Chart(scalars=("loss", "lr"), marks=(("before the resume", level), ("after it", now)))
        return Detection(seen, advice, source="loss", value=now, reference=level, step=step.resumed_at, chart=chart)

    def _rate(self, step: SampledStep, restored: Restored) -> Detection | None:
        """The first step may still have the rate that came with the optimizer, so this looks at the next two."""
        saved = restored.saved_lr
        if len(self.state.rates) < _RATES_AFTER or math.isnan(saved):
            return None
        _, second, third = self.state.rates[:_RATES_AFTER]
        # A schedule that goes on keeps its pace for the few steps between, or steps down.
        if abs(second - saved) <= 4 * abs(third - second) + 0.02 * saved:
            return None
        if restored.has_same_schedule and third <= second < saved:
            return None
        why = ", as when a schedule starts again or is made longer" if restored.has_same_schedule else ""
        return Detection(
            f"The learning rate was {saved:.3g} when the checkpoint was saved, and is {second:.3g} after the "
            f"resume{why}.",
            is_note=True,
        )


def _beside_the_loss(evidence: Evidence) -> Chart:
    return Chart(scalars=("loss", "lr"), evidence=evidence)


def _optimizer(step: SampledStep, restored: Restored) -> Detection | None:
    resumed = f"After the resume at step {step.resumed_at},"
    if restored.has_other_optimizer:
        return Detection(f"{resumed} the optimizer is of another class, or has other parameters.", is_note=True)
    is_of_another_step = restored.counter_gap > 1
    # With no counter, or one that is a step off, a state that differs may have been saved an update apart.
    is_mixed_up = restored.counter_gap == 0 and restored.changed_states > 0.5
    if restored.has_lost_state:
        seen = "the optimizer starts afresh, though it had a state when the checkpoint was saved"
        advice = (
            "Save optimizer.state_dict(), which transformers' save_only_model leaves out, and load it into the "
            "optimizer that trains. To begin a new run from these weights, load only the model's state."
        )
        kept = {"when it was saved": 1.0, "after the resume": restored.kept_states}
        evidence = bars("the fraction of the optimizer's state that is there", kept)
    elif is_of_another_step:
        seen = f"the optimizer's count of steps is {restored.counter_gap:.0f} off what it was at the checkpoint"
        advice = "Load the optimizer's state from the same checkpoint as the rest."
        gaps = {"after the resume": restored.counter_gap, "the most that the time of saving explains": 1.0}
        evidence = bars("how far the optimizer's count of steps is off", gaps)
    elif is_mixed_up:
        seen = (
            f"{restored.changed_states:.0%} of the optimizer's compared states aren't what training had when it saved"
        )
        advice = "Its state is loaded by position, so give the optimizer its parameters in the same order as before."
        fractions = {"as they were saved": 1 - restored.changed_states, "different": restored.changed_states}
        evidence = bars("the fraction of the optimizer's compared states that are", fractions)
    else:
        return None
    chart = _beside_the_loss(evidence)
    return Detection(f"{resumed} {seen}.", advice, source="optim", step=step.resumed_at, causes=(), chart=chart)
