"""What the user is told: the layout at the start, each finding as a warning, and a table at the end.

A further fit of a model that is built alike, such as the next fold's, gets one line in place of both tables.
"""

import re
import sys
from collections.abc import Sequence
from weakref import WeakKeyDictionary, ref

import numpy as np
from tabulate import tabulate
from torch import nn

from lit_layerstats._failures import warn_again
from lit_layerstats._pages import where_to_read, with_pointer
from lit_layerstats._scopes import MODULE
from lit_layerstats._wording import counted
from lit_layerstats.checks import Finding
from lit_layerstats.engine.early_findings import fault_of
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.engine.results import Results
from lit_layerstats.stats.snapshot import Floats, Snapshot, rows_by_name

_COLUMNS = (
    ("weight", "rms"),
    ("grad", "rms"),
    ("update", "ratio"),
    ("act", "rms"),
    ("act", "absmax"),
    ("act_grad", "rms"),
)
_MOST_ROWS = 16
_ROWS_AT_EACH_END = 5
# A value stands out if it differs by this factor from its neighbour, or from all that would be shown without it.
_STANDS_OUT = 2
_MOST_JUMPS_IN_A_COLUMN = 4
_IN_A_LINE = (("weight", "rms"), ("grad", "norm_l2"), ("update", "ratio"))
# It outlives the monitors, since each fold may make its own.
_FITS: WeakKeyDictionary[object, dict[object, list[ref[nn.Module]]]] = WeakKeyDictionary()


class Console(Sink):
    """Owns the run's last snapshot."""

    work = "printing"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last: Snapshot | None = None
        self._label: str | None = None
        if run.settings.verbose:
            with run.guard(self.work):
                table = str(run.results.layout)
                self._label = _label_of_further_fit(run.adapter.bare_model(), table)
                if self._label is None:
                    print(f"{run.adapter.name} found this layout:\n{table}\n", flush=True)

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        self._last = snapshot if snapshot.info else self._last
        for finding in findings:
            text = _with_step(finding)
            if self.run.settings.stops_at(finding):
                text += " Stopping, as stop_on asks."
            elif fault_of(finding) in self.run.settings.skip_on:
                text += " Such steps are skipped, as skip_on asks."
            warn_again(with_pointer(text, finding.name))

    def close(self) -> None:
        settings = self.run.settings
        results = self.run.results
        if not settings.verbose:
            return
        history = f"History: {results.history['path']}" if settings.history and results.history else ""
        pages = where_to_read([*(finding.name for finding in results.findings), *results.notes])
        if self._label:
            values = _model_line(self._last) if self._last else "no step was sampled"
            verdict = _verdict(results) if settings.thresholds else ""
            parts = (f"{self.run.adapter.name}, {self._label}: {values}.", verdict, pages, history)
            print(" ".join(filter(None, parts)), *_notes(results), sep="\n", flush=True)
            return
        lines = [layer_table(self._last)] if self._last else ["No step was sampled."]
        if settings.thresholds:
            lines += map(_with_step, results.findings)
            lines += _notes(results)
            lines.append(pages)
            lines.append(closing_line(results, has_history=bool(history)))
        print("", *filter(None, [*lines, history]), sep="\n", flush=True)


def _with_step(finding: Finding) -> str:
    """A check of the user's may not say when."""
    says_when = re.search(r"\bstep \d", finding.message, re.IGNORECASE)
    return str(finding) if says_when else f"{finding} (Step {finding.step}.)"


def _notes(results: Results) -> list[str]:
    return [f"Note ({name}): {message}" for name, message in results.notes.items()]


def _label_of_further_fit(model: nn.Module, table: str) -> str | None:
    """None unless a model with these modules and this layout has had a fit in the output that the user is reading."""
    # Rich's progress bar puts a new proxy before the stream for each fit, and a notebook's cells share one stream.
    stream = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
    cell = getattr(stream, "parent_header", {}).get("msg_id")
    try:
        fits = _FITS.setdefault(stream, {})
    except TypeError:  # Such a stream, or None in place of one, can't be referred to weakly.
        return None
    kinds = tuple(type(module).__name__ for module in model.modules())
    earlier = fits.setdefault((cell, table, kinds), [])
    earlier.append(ref(model))
    if len(earlier) == 1:
        return None
    count = sum(each() is model for each in earlier)
    return f"fit {count} of this model" if count > 1 else "a new model with the same layout"


def _model_line(snapshot: Snapshot) -> str:
    cells = [f"step {snapshot.step}"]
    for source, statistic in _IN_A_LINE:
        row = rows_by_name(snapshot.sources[source].scopes).get("model") if source in snapshot.sources else None
        cell = "" if row is None else _cell(_value(snapshot, source, statistic, row))
        if cell:
            cells.append(f"{source} {statistic} {cell}")
    return ", ".join(cells)


def _verdict(results: Results) -> str:
    """Each finding's own text has been a warning already."""
    found = dict.fromkeys(f"{f.name} in {f.scope}" if f.scope else f.name for f in results.findings)
    if found:
        return f"Findings: {', '.join(found)}."
    return f"{_count(results)}."


def _count(results: Results) -> str:
    """How many checks ran, so that silence means something."""
    found = counted(len(results.findings), "finding") if results.findings else "No findings"
    return f"{found} from {counted(len(results.checks_that_ran), 'check')}"


def _value(snapshot: Snapshot, source: str, statistic: str, row: int) -> float:
    """Infinite if any element isn't finite, and NaN where there is none."""
    values = snapshot.sources[source].values
    if "nonfinite_frac" in values and values["nonfinite_frac"][row] > 0:
        return np.inf
    return float(values[statistic][row]) if values["size"][row] else np.nan


def _cell(value: float) -> str:
    return "non-finite" if np.isinf(value) else f"{value:.3g}".replace("nan", "")


def closing_line(results: Results, *, has_history: bool) -> str:
    line = _count(results)
    line += ", which the report lists." if has_history and results.checks_that_ran else "."
    if results.checks_that_failed:
        line += f" Turned off after an error: {', '.join(results.checks_that_failed)}."
    return line


def layer_table(snapshot: Snapshot) -> str:
    """A row for each layer; of a deep model, for some at each end and for those that stand out."""
    columns = [(source, statistic) for source, statistic in _COLUMNS if source in snapshot.sources]
    rows: dict[str, list[float]] = {}
    for column, (source, statistic) in enumerate(columns):
        stats = snapshot.sources[source]
        for row, scope in enumerate(stats.scopes):
            if (scope.detail == "layer" or scope.name.startswith(MODULE)) and stats.values["size"][row]:
                rows.setdefault(scope.name, [np.nan] * len(columns))[column] = _value(snapshot, source, statistic, row)
    shown = _rows_to_show(np.array(list(rows.values())))
    lines = []
    for row, (name, values) in enumerate(rows.items()):
        if row in shown or {row - 1, row + 1} <= shown:
            lines.append([name, *map(_cell, values)])
        elif row - 1 in shown:
            lines.append(["...", *[""] * len(columns)])
    headers = [f"step {snapshot.step}", *(" ".join(column) for column in columns)]
    return tabulate(lines, headers, disable_numparse=True) if lines else ""


def _rows_to_show(table: Floats) -> set[int]:
    """The ends, both sides of each column's greatest jumps, and its extremes where it reaches them gradually."""
    count = len(table)
    if count <= _MOST_ROWS:
        return set(range(count))
    shown = {*range(_ROWS_AT_EACH_END), *range(count - _ROWS_AT_EACH_END, count)}
    least = np.log(_STANDS_OUT)
    for column in np.log(table.clip(1e-300, 1e300)).T:
        rows = np.flatnonzero(~np.isnan(column))
        if not len(rows):
            continue
        jumps = np.abs(np.diff(column[rows]))
        for index in np.argsort(-jumps, kind="stable")[:_MOST_JUMPS_IN_A_COLUMN]:
            if jumps[index] >= least:
                shown.update(rows[index : index + 2].tolist())
        for signed in (column, -column):
            extreme = int(np.nanargmax(signed))
            if not (signed[list(shown)] > signed[extreme] - least).any():
                shown.add(extreme)
    return shown
