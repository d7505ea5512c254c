"""The chart of a finding whose check names none, as with most users' checks. It follows from what the check read."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lit_layerstats.checks.base import Check, Collector, Detection
from lit_layerstats.checks.evidence import MOST_ROWS, Evidence, Levels, Readings, bars, lines
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep

# Of more keys than this, the last that a check has read may well be innocent.
_FEW_KEYS = 3


def own_collectors(check: Check) -> list[type[Collector]]:
    return [each for each in check.collectors if issubclass(each, Collector)]


def default_chart(check: Check, found: Detection, step: SampledStep, readings: Mapping[str, Readings]) -> Chart:
    """`readings` are those of the check's collectors that give one number. With nothing to go by, it is the loss."""
    if found.key:
        return _of_key(found.key, found, step)
    if readings:
        return Chart(evidence=_over_the_steps(found, readings))
    for collector in own_collectors(check):
        if isinstance(values := step.find(collector), np.ndarray):
            return Chart(evidence=_entries(f"{collector.name} at step {step.step}", values, found))
    keys = [key for key, is_there in step.lookups.items() if is_there]
    if found.value is not None:
        key = next((key for key in reversed(keys) if step[key] == found.value), None)
        if key is not None:
            return _of_key(key, found, step)
        if found.limit is not None:
            return Chart(evidence=bars("what the check saw", {"value": found.value}, levels=_limit(found)))
    key = _likeliest_key(keys, found, step)
    return Chart() if key is None else _of_key(key, replace(found, value=step[key]), step)


def _of_key(key: str, found: Detection, step: SampledStep) -> Chart:
    parsed = step.parse(key)
    if parsed is not None:
        chart = Chart(source=parsed.source, statistic=parsed.statistic, scope=parsed.scope)
    elif key in ("loss", "lr"):
        chart = Chart(scalars=(key,))
    else:
        return Chart()
    if found.limit is None:
        return chart
    is_under = found.value is not None and float(found.value) < float(found.limit)
    return replace(chart, limit=found.limit, bad="low" if is_under else "high")


def _likeliest_key(keys: list[str], found: Detection, step: SampledStep) -> str | None:
    """The key that the detection names, or else one of a scope that it names, or else the last of a few."""
    named = {word.rstrip(".") for word in re.findall(r"[\w./-]+", found.message)} | {found.scope}
    of_named_scopes = [key for key in keys if (parsed := step.parse(key)) and parsed.scope in named]
    candidates = [key for key in keys if key in named] or of_named_scopes or keys
    return candidates[-1] if 0 < len(candidates) <= _FEW_KEYS else None


def _over_the_steps(found: Detection, readings: Mapping[str, Readings]) -> Evidence:
    """A limit is drawn only beside the reading that it is of."""
    judged = {name: each for name, each in readings.items() if found.value is None or each.values[-1] == found.value}
    shown = judged or readings
    values = [value for each in shown.values() for value in each.values if math.isfinite(value)]
    is_wide = bool(values) and 0 < 100 * min(values) < max(values)
    return lines(", ".join(shown), shown, levels=_limit(found) if len(judged) == 1 else (), is_log=is_wide)


def _entries(title: str, values: np.ndarray, found: Detection) -> Evidence:
    """Of many entries, the least and the greatest."""
    order = np.argsort(values).tolist()
    if len(order) > MOST_ROWS:
        title += f", the least and the greatest of its {len(order):,} entries"
        order = order[: MOST_ROWS // 2] + order[-MOST_ROWS // 2 :]
    is_of_an_entry = found.value is None or float(found.value) in values
    entries = {f"entry {index}": values[index] for index in sorted(order)}
    return bars(title, entries, levels=_limit(found) if is_of_an_entry else ())


def _limit(found: Detection) -> Levels:
    return () if found.limit is None else (("limit", found.limit),)
