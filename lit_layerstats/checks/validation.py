"""Validation inputs of a kind that training never shows."""

import math
from dataclasses import dataclass

import numpy as np

from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.batch_reading import FitInputs, Input, Inputs
from lit_layerstats.checks.evidence import Evidence, bars, grouped_bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import RunEnd, SampledStep

_FEWEST_BATCHES = 8
_FEWEST_VALIDATION_ROWS = 4
# Training that drops a channel from every fourth batch has shown that in this many, in all but 3 runs of 1,000.
_BATCHES_TO_RULE_OUT_DROPPING = 20
# A channel with fewer values in a row is a feature, which may well be constant for a site or a time of day.
_SMALLEST_CHANNEL = 16
# The first layer gets an input as it was loaded if their rms differ by no more than two samples of it do.
_SAME_RMS = 0.05


class ValidationMismatch(BuiltInCheck):
    """A model is fitted only to inputs like those that it trains on, so the question is whether any training row is
    like the validation's. Augmentation and another domain shift the statistics, but leave the rows overlapping.

    A channel that is constant in all validation rows and in no training row is a missing modality. Masks and one-hot
    codes, which have two values, don't count. The threshold is on the ratio of the first input's rms: a missing
    division by 255 is far over it, and a change of contrast far under. The steps may scale or drop what the loader
    gave, so what the first layer gets has the last word. Where only that differs, one of the two steps must pass its
    input on untouched, after some training: anything else may be a running normaliser that hasn't settled.
    """

    threshold = 10.0
    collectors = (Inputs,)
    causes = ("bad_inputs",)

    @dataclass
    class State:
        waiting: str | None = None
        """The message about a constant channel, while more training batches may yet clear it."""
        ranges: Evidence | None = None
        """What goes with that message."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        reading = step.find(Inputs)
        return reading is not None and bool(_pairs(reading))

    def examine(self, step: SampledStep) -> Detection | None:
        return self._judge(step.read(Inputs))

    def _judge(self, reading: FitInputs) -> Detection | None:
        self.state.waiting = None
        for training, validation in _pairs(reading):
            if found := self._other_scale(training, validation, reading):
                return found
            if message := _constant_channels(training, validation, reading):
                self.state.ranges = _ranges(training, validation)
                if training.batches >= _BATCHES_TO_RULE_OUT_DROPPING:
                    return self._missing_channel(message)
                self.state.waiting = message
        return None

    def conclude(self, end: RunEnd) -> Detection | None:
        if Inputs in end.late and (found := self._judge(end.late[Inputs])):
            return found
        return self._missing_channel(self.state.waiting) if self.state.waiting and end.is_complete else None

    def describe(self, found: Detection) -> str:
        return found.message

    def _other_scale(self, training: Input, validation: Input, reading: FitInputs) -> Detection | None:
        if not training.is_first:
            return None
        entries = [
            (reading.entries[key], each) for key, each in reading.validation_entries.items() if key in reading.entries
        ]
        # Where the first layer wasn't seen in validation, it is taken to get the loader's input there.
        at_the_layer = entries or [(each, validation) for each in _alike(reading.entries, training)]
        is_unmended = all(self._is_apart(*pair) or self._has_other_range(*pair) for pair in at_the_layer)
        if is_unmended and self._is_apart(training, validation):
            advice = "Scale and normalise the validation data as the training data, with the same statistics."
            return self._apart(training.name, training, validation, advice)
        if reading.is_sanity_check or not all(self._is_apart(*pair) for pair in at_the_layer):
            return None
        for in_training, in_validation in entries:
            is_one_untouched = _is_untouched(in_training, training) or _is_untouched(in_validation, validation)
            if is_one_untouched and in_validation.rows >= _FEWEST_VALIDATION_ROWS:
                advice = (
                    "The loaders agree, so do the same to the batch in both steps, best inside the model's forward."
                )
                return self._apart("The first layer's input", in_training, in_validation, advice)
        return None

    def _apart(self, name: str, training: Input, validation: Input, advice: str) -> Detection:
        sizes = {
            use: (each.smallest_row, each.rms, each.largest_row)
            for use, each in (("training", training), ("validation", validation))
        }
        evidence = grouped_bars("the input's rms", ("smallest row", "whole batch", "largest row"), sizes)
        ratio = max(validation.rms / training.rms, training.rms / validation.rms)
        return Detection(
            f"{name} has an rms of {validation.rms:.3g} in validation and of {training.rms:.3g} in training, "
            f"{ratio:.0f} times apart. None of {training.rows} training rows has the scale of a validation row.",
            advice=advice,
            value=ratio,
            limit=self.threshold,
            chart=Chart(evidence=evidence),
        )

    def _missing_channel(self, message: str) -> Detection:
        advice = (
            "Give validation the inputs that training has. If it is meant to lack some, drop those in training too."
        )
        return Detection(message, advice=advice, chart=Chart(evidence=self.state.ranges))

    def _is_apart(self, training: Input, validation: Input) -> bool:
        small, large = sorted((training, validation), key=lambda each: each.rms)
        return 0 < self.threshold * small.rms <= large.rms < math.inf and large.smallest_row > small.largest_row

    def _has_other_range(self, training: Input, validation: Input) -> bool:
        """A shift on the way to the first layer, as from bytes to -1 to 1, hides a wrong scale from the rms."""
        small, large = sorted(float(each.highest.max() - each.lowest.min()) for each in (training, validation))
        return self.threshold * small < large


def _is_untouched(entry: Input, loaded: Input) -> bool:
    return entry.row_size == loaded.row_size and math.isclose(entry.rms, loaded.rms, rel_tol=_SAME_RMS)


def _pairs(reading: FitInputs) -> list[tuple[Input, Input]]:
    """The inputs of which both training and validation have shown enough. Tokens and ids have no scale."""
    pairs = [(reading.training[key], each) for key, each in reading.validation.items() if key in reading.training]
    return [
        (training, validation)
        for training, validation in pairs
        if training.is_floating and training.batches >= _FEWEST_BATCHES and validation.rows >= _FEWEST_VALIDATION_ROWS
    ]


def _alike(entries: dict[int, Input], training: Input) -> list[Input]:
    """Those that may be this input, after what the step has done to it."""
    return [entry for entry in entries.values() if len(entry.highest) in (1, len(training.highest))]


def _constant_channels(training: Input, validation: Input, reading: FitInputs) -> str | None:
    count = len(training.highest)
    is_missing = (validation.highest == validation.lowest) & training.is_graded & ~training.has_constant_row
    for entry in _alike(reading.entries, training):
        is_missing &= ~entry.has_constant_row
    for entry in reading.validation_entries.values():
        if len(entry.highest) == count > 1:  # The step may fill a channel in.
            is_missing &= entry.highest == entry.lowest
    if not is_missing.any() or min(training.row_size, validation.row_size) < _SMALLEST_CHANNEL * count:
        return None
    channels = ", ".join(map(str, np.flatnonzero(is_missing)))
    where = f" in channel{'s' * int(is_missing.sum() > 1)} {channels} of its {count}" if count > 1 else ""
    return (
        f"{training.name} is constant{where} in all {validation.rows} validation rows that were read, and in none of "
        f"{training.rows} training rows."
    )


def _ranges(training: Input, validation: Input) -> Evidence:
    title = "the input's range, max - min"
    ranges = {"training": training.highest - training.lowest, "validation": validation.highest - validation.lowest}
    if len(training.highest) == 1:
        return bars(title, {use: values[0] for use, values in ranges.items()})
    return grouped_bars(title, (f"channel {index}" for index in range(len(training.highest))), ranges)
