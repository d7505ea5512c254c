"""Inputs that have lost their content, and batches that have lost most of their rows."""

import math
from dataclasses import dataclass, field

from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.batch_reading import Company, Input, InputReading, Inputs
from lit_layerstats.checks.evidence import Readings, bars, lines
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.checks.tokens import Tokens, problem_of_inputs

# Before a change counts, this many samples must have shown what an input is usually like.
_USUAL_SAMPLES = 3
# With fewer rows, or shorter ones, a batch may be blank or all alike by chance, as empty patches and nights are.
_FEWEST_ROWS = 4
_SURE_ROWS = 8
_SURE_ROW_SIZE = 32
# Layers are initialised for inputs of about 1. Pixels from 0 to 255 have an rms of 70 to 140.
_UNSCALED_RMS = 50
# Pixels that are divided by 255 twice span this much. Standardising then divides that by 0.2 to 1, and puts them
# between these two values.
_ONE_LEVEL = 1 / 255
_SMALLEST_STD = 0.2
_BLACK_WHEN_STANDARDISED = (-2.5, -0.4)
_MOST_REMEMBERED = 16


@dataclass
class _Past:
    """What earlier samples have shown of one input."""

    usual: int = 0
    """In how many it had content."""
    flat: int = 0
    """In how many in a row, up to the last, it had none."""
    had_constant_row: bool = False
    ranges: Readings = field(default_factory=Readings)
    """Its largest value less its least, in the channel where that is most."""


class BadInputs(BuiltInCheck):
    """An input that is the same for all examples says nothing about their targets.

    Dropped conditioning and dropped modalities come and go, so an input must stay flat for four samples, in a run in
    which none has ever come back. One sample is enough for a model's only input if no row of it was constant before.
    From the first step on, only that one input counts: beside others, a constant may be a placeholder or a grid.

    The threshold is the fraction of the loader's batch size under which a batch is short. At a half, a collate
    function that pairs examples up is silent.
    """

    threshold = 0.5
    collectors = (Inputs, Tokens)
    patience = 4

    @dataclass
    class State:
        inputs: dict[int, _Past] = field(default_factory=dict)
        drops_inputs: bool = False
        """Whether an input has been flat, and has come back."""
        had_full_batch: bool = False
        short_batches: Readings = field(default_factory=Readings)
        """Their rows."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        reading = step.find(Inputs)
        has_inputs = reading is not None and (bool(reading.now) or math.isfinite(reading.examples))
        return has_inputs or step.find(Tokens) is not None

    def examine(self, step: SampledStep) -> Detection | None:
        of_tokens = problem_of_inputs(step)
        if of_tokens is not None and not of_tokens.is_note:
            return of_tokens
        reading = step.find(Inputs)
        if reading is None:
            return of_tokens
        flat = self._flat_input(reading, step)
        short = self._short_batch(reading, step)
        return flat or short or _scaled_twice(reading) or of_tokens or _unscaled(reading)

    def _flat_input(self, reading: InputReading, step: SampledStep) -> Detection | None:
        state = self.state
        found = None
        for key, now in reading.now.items():
            if key not in state.inputs and len(state.inputs) >= _MOST_REMEMBERED:
                continue
            past = state.inputs.setdefault(key, _Past())
            past.ranges.add(step.step, 0.0 if now.is_blank else (now.highest - now.lowest).max())
            if _is_flat(now):
                past.flat += 1
                judge = _gone_flat if past.usual else _flat_from_the_start
                found = found or judge(now, past, reading, step)
            else:
                state.drops_inputs |= past.flat > 0
                past.flat = 0
                past.usual += 1
                past.had_constant_row |= bool(now.has_constant_row.all())
        return None if state.drops_inputs else found

    def _short_batch(self, reading: InputReading, step: SampledStep) -> Detection | None:
        told = reading.loader.batch_size
        self.state.had_full_batch |= reading.examples >= told
        _, index = step.position
        if index is None or not reading.examples < self.threshold * told:
            return None
        if math.isnan(reading.loader.length):
            # Any batch of a stream may be its last, unless it follows another and none has been full.
            may_be_last = index == 0 or self.state.had_full_batch
        else:
            may_be_last = index >= reading.loader.length - 1
        if may_be_last or reading.examples * step.world_size == told:  # Ranks may split one batch among them.
            return None
        short = self.state.short_batches
        short.add(step.step, reading.examples)
        levels = (("the loader's batch_size", told), ("limit", self.threshold * told))
        return Detection(
            f"The batch of step {step.step} has {reading.examples:.0f} rows, and the loader's batch_size is "
            f"{told:.0f}. The {self.patience - 1} samples before were short too, and none was an epoch's last batch.",
            advice="See what the collate function leaves out, and why the dataset gives it such examples.",
            value=reading.examples,
            limit=self.threshold * told,
            chart=Chart(evidence=lines("rows in the short batches", {"rows": short}, levels=levels)),
        )


def _is_flat(now: Input) -> bool:
    """Equal rows count only in a model's sole input. Beside others they may be a grid, or one prompt for a group."""
    is_one_example = now.has_equal_rows and now.rows >= _FEWEST_ROWS * now.batches
    return now.is_blank or (is_one_example and now.is_floating and now.company is Company.NONE)


def _described(now: Input) -> str:
    low = now.lowest.min()
    if not now.is_blank:
        return "has the same example in all of its rows"
    if low != now.highest.max():
        return "is constant in each channel"
    return "is all zero" if low == 0 else f"is {low:.4g} everywhere"


def _chart_of_flat(now: Input, past: _Past) -> Chart:
    if now.is_blank:
        return Chart(evidence=lines("the input's range, max - min", {now.name: past.ranges}))
    counts = {"its rows differ": past.usual, "all its rows are the same": past.flat}
    return Chart(evidence=bars(f"sampled steps, by what {now.name} was like", counts))


def _gone_flat(now: Input, past: _Past, reading: InputReading, step: SampledStep) -> Detection | None:
    if past.usual < _USUAL_SAMPLES:
        return None
    is_large = now.rows >= _SURE_ROWS and now.row_size >= _SURE_ROW_SIZE
    is_alone = now.company is Company.NONE and len(reading.now) == 1
    is_sure = now.is_blank and is_large and is_alone and not past.had_constant_row
    since = "" if past.flat == 1 else f", as in the {past.flat - 1} samples before"
    return Detection(
        f"At step {step.step}, {now.name} {_described(now)}{since}. It had content in all {past.usual} earlier "
        "samples.",
        advice="Look at that part of the data, and at code that puts a default in the place of what it can't read.",
        value=past.flat,
        is_certain=is_sure,
        chart=_chart_of_flat(now, past),
    )


def _flat_from_the_start(now: Input, past: _Past, reading: InputReading, step: SampledStep) -> Detection | None:
    """A loader's batch whose labels don't differ either may be a dummy, for a step that makes its own data."""
    is_dummy = reading.is_loaded and not now.labels_differ
    has_others = now.company is Company.OTHER_INPUTS or len(reading.now) > 1
    if has_others or is_dummy or now.rows < _FEWEST_ROWS:
        return None
    advice = "See that __getitem__ uses its index, and returns a new array each time and not one that it fills again."
    if now.is_blank:
        advice = (
            "Look at one example after each stage of loading. A read that fails in silence does this, and so does a "
            "cast to integers after scaling."
        )
    return Detection(
        f"In all {past.flat} samples up to step {step.step}, {now.name} {_described(now)}, and the model has no "
        "other input to tell examples apart.",
        advice=advice,
        value=past.flat,
        chart=_chart_of_flat(now, past),
    )


def _scaled_twice(reading: InputReading) -> Detection | None:
    """The brightest pixel is then just one level over black. Other small inputs don't stop at exactly that value."""
    for entry in reading.entries.values():
        if entry.row_size < _SURE_ROW_SIZE or entry.rows < _SURE_ROWS or not entry.is_graded.all():
            continue
        low = entry.lowest.min()
        high = entry.highest.max()
        levels = (entry.highest - entry.lowest) / _ONE_LEVEL
        is_plain = 0 <= low < 0.1 * _ONE_LEVEL and math.isclose(high, _ONE_LEVEL, rel_tol=0.01)
        is_dark = _BLACK_WHEN_STANDARDISED[0] < low and high < _BLACK_WHEN_STANDARDISED[1]
        is_standardised = is_dark and bool(((levels > 0.9) & (levels < 1 / _SMALLEST_STD)).all())
        if is_plain or is_standardised:
            span = levels.max() * _ONE_LEVEL
            ranges = {"as the first layer gets it": span, "if it were divided by 255 once": 255 * span}
            return Detection(
                f"The first layer's input runs only from {low:.4g} to {high:.4g} in {entry.rows} rows, as pixels do "
                "that have been divided by 255 twice. To the model, every picture is nearly black.",
                advice="Divide once. ToTensor, image processors and albumentations' Normalize each do it themselves.",
                value=high - low,
                chart=Chart(evidence=bars("the input's range, max - min", ranges)),
            )
    return None


def _unscaled(reading: InputReading) -> Detection | None:
    """A note, since an adaptive optimizer or a norm after the layer often copes."""
    for entry in reading.entries.values():
        for given in reading.training.values():
            if entry.rms > _UNSCALED_RMS and given.is_floating and given.rms / 2 < entry.rms < 2 * given.rms:
                return Detection(
                    f"The first layer gets {given.name} unscaled: it runs from {given.lowest.min():.4g} to "
                    f"{given.highest.max():.4g}, with an rms of {given.rms:.3g}.",
                    advice="Layers are initialised for inputs of about 1, so scaling them usually trains faster.",
                    is_note=True,
                )
    return None
