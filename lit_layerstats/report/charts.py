"""Reads one run into what the page shows of it: its verdict, its scalars, its histograms and its statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lit_layerstats.history.comparing import ForwardOrder, compare, step_shift
from lit_layerstats.history.comparison import LENGTH, RTOL, Difference
from lit_layerstats.history.format import (
    LEVELS_IN_AN_OCTAVE,
    OWN_SCALARS,
    SKIPPED,
    ZERO_BUCKET,
    About,
    Kind,
    StoredFinding,
)
from lit_layerstats.history.frames import Scalars, first_nonfinite_loss, read_scalars, union
from lit_layerstats.history.reader import ALL_STEPS, Reader, Selection, Steps
from lit_layerstats.report.events import events_of
from lit_layerstats.report.finding_chart import shown_finding, title_of
from lit_layerstats.report.grids import Grids, Landmarks, Survey, columns_of, encode_scalar, pack, pack_whole
from lit_layerstats.report.ratios import add_ratios, scalar_ratios, shown_parting, shown_verdict

# Fractions of a run's room. The grids of statistics get the rest.
_FOR_SCALARS = 0.1
_FOR_HISTOGRAMS = 0.2

_MOST_SCALAR_COLUMNS = 2000
_FEWEST_SCALAR_COLUMNS = 16
# Twice the value, its offset, and the column's first step, last step and count.
_SCALAR_COLUMN_BYTES = 40
# These scalars say where a step is, and aren't drawn.
_POSITIONS = ("epoch", "batch_idx")

_MOST_HISTOGRAM_STEPS = 300
_FEWEST_HISTOGRAM_STEPS = 2
# A bin's step, octave and count take 12 bytes, and it pools about three rows.
_HISTOGRAM_ROW_BYTES = 4

_STATES = {"running": "The run is still going, or was killed.", "failed": "The run ended in an exception."}


@dataclass(frozen=True)
class Budget:
    """The steps and the room that each run of a report gets."""

    span: Steps
    room: int
    """In bytes."""

    @property
    def is_capped(self) -> bool:
        """Whoever names steps wants every sample of them, even more than a screen has pixels for."""
        return self.span == ALL_STEPS

    def has_step(self, step: int) -> bool:
        first, last = self.span
        return first <= step <= last


class ChartedRun:
    """What was in a run's history when it was first looked at. Samples that come later are left out."""

    def __init__(self, name: str, reader: Reader, findings: list[StoredFinding], budget: Budget) -> None:
        self._name = name
        self._reader = reader
        self._findings = findings
        self._budget = budget
        self._about = reader.about()
        self._survey = Survey.of(reader, budget.span)
        self._scalars = read_scalars(reader, budget.span)
        self._landmarks = Landmarks(findings=tuple(finding["step"] for finding in findings))
        self.is_empty = not self._survey.steps and not self._scalars

    def encode(self) -> dict[str, Any]:
        budget = self._budget
        fraction = 1 - _FOR_SCALARS
        if self._reader.parts(Kind.HISTOGRAMS):
            fraction -= _FOR_HISTOGRAMS
        grids = Grids(self._survey, int(fraction * budget.room), self._landmarks, is_capped=budget.is_capped)
        nonfinite_weights = self._fill(grids)
        nonfinite = _nonfinite_in_words(loss=first_nonfinite_loss(self._scalars), weights=nonfinite_weights)
        samples = len(union(self._survey.steps.values()))
        has_samples = samples > 0 or not budget.is_capped
        return {
            "verdict": _verdict(list(self._reader.abouts()), self._findings, nonfinite, has_samples),
            "findings": [self._with_chart(finding) for finding in self._findings],
            "events": events_of(self._reader, self._scalars),
            "samples": samples,
            "scopes": self._scopes(),
            "note": grids.note,
            "hasAllTensors": grids.has_all_tensors,
            "grids": list(grids.encode()),
            "scalars": self._encode_scalars(self._scalars, self._landmarks),
            "histograms": _encode_histograms(self._reader, budget.span, int(_FOR_HISTOGRAMS * budget.room)),
        }

    def compare_with(self, baseline: "ChartedRun") -> dict[str, Any]:
        """The comparison's verdict, and this run's numbers divided by the baseline's at the steps that both have.

        The verdict is of the whole runs, whichever steps are charted. Call this before either run is encoded, so that
        both keep the step at which they part.
        """
        try:
            comparison = compare(baseline._reader, self._reader, RTOL)
        except ValueError as error:
            reason = str(error)
            # A page holds no path. The longer one goes first, since it may hold the other.
            for run in sorted((baseline, self), key=lambda run: -len(run._url)):
                reason = reason.replace(run._url, run._name)
            return {"lines": [f"They can't be compared: {reason}."], "details": [], "first": None, "ratios": None}

        shift = step_shift(baseline._about, self._about)
        first = comparison.first
        is_charted = first is None or self._budget.has_step(first.step)
        parting = first if first is not None and is_charted and first.source != LENGTH else None
        if parting is not None:
            baseline._keep(parting)
            self._keep(replace(parting, step=parting.step + shift))
        return {
            **shown_verdict(comparison, is_charted=is_charted),
            "first": parting and shown_parting(parting),
            "ratios": self._ratios_to(baseline, shift, parting),
        }

    def _keep(self, parting: Difference) -> None:
        self._landmarks = replace(self._landmarks, partings=(*self._landmarks.partings, parting))

    def _ratios_to(self, baseline: "ChartedRun", shift: int, parting: Difference | None) -> dict[str, Any]:
        """Their steps are numbered as the baseline numbers them."""
        budget = self._budget
        findings = (*(step - shift for step in self._landmarks.findings), *baseline._landmarks.findings)
        landmarks = Landmarks(findings=findings, partings=(parting,) if parting else ())
        shared = baseline._survey.shared_with(self._survey, shift)
        grids = Grids(shared, int((1 - _FOR_SCALARS) * budget.room), landmarks, is_capped=budget.is_capped)
        add_ratios(grids, baseline._reader, self._reader, shift, union(shared.steps.values()))
        return {
            "hasAllTensors": grids.has_all_tensors,
            "grids": list(grids.encode()),
            "scalars": self._encode_scalars(scalar_ratios(baseline._scalars, self._scalars, shift), landmarks),
        }

    @property
    def _url(self) -> str:
        return self._reader.run.url

    def _fill(self, grids: Grids) -> int | None:
        """Read the statistics into the grids. Returns the first step at which a weight is NaN or infinite."""
        catalog = self._survey.catalog
        nonfinite: list[int] = []
        for table in self._reader.tables(Selection(steps=self._budget.span)):
            indices = catalog.indices(table)
            steps = table["step"].to_numpy()
            values = columns_of(table)
            grids.add(catalog.series, indices, steps, values)
            is_weight = np.array([each.source == "weight" for each in catalog.series])[indices]
            is_nonfinite = is_weight & (values.get("nonfinite_frac", 0) > 0)
            if is_nonfinite.any():
                nonfinite.append(int(steps[is_nonfinite].min()))
        return min(nonfinite, default=None)

    def _encode_scalars(self, scalars: Scalars, landmarks: Landmarks) -> list[dict[str, Any]]:
        """A grid of one row for each. The monitor's own get half of the room, and the user's the other half."""
        room = int(_FOR_SCALARS * self._budget.room)
        monitors = [name for name in OWN_SCALARS if name in scalars and name not in _POSITIONS]
        users = [name for name in scalars if name not in (*OWN_SCALARS, SKIPPED)]
        encoded = []
        for names in (monitors, users):
            for name in names:
                steps, values = scalars[name]
                columns = max(_FEWEST_SCALAR_COLUMNS, room // (2 * len(names) * _SCALAR_COLUMN_BYTES))
                if self._budget.is_capped:
                    columns = min(columns, _MOST_SCALAR_COLUMNS)
                starts = landmarks.column_starts(steps, columns, around=(0, -1))
                encoded.append({"name": name, **encode_scalar(steps, values, starts)})
        return encoded

    def _with_chart(self, finding: StoredFinding) -> dict[str, Any]:
        is_charted = self._budget.has_step(finding["step"])
        return shown_finding(finding, self._about, self._survey, list(self._scalars), is_charted=is_charted)

    def _scopes(self) -> list[tuple[str, str | None, str | None]]:
        """Each scope with its component and its path, from the input to the output."""
        catalog = self._survey.catalog
        depths = ForwardOrder(catalog, [self._about]).depths()
        ordered = sorted(catalog.series, key=lambda series: depths.get(series.top_scope, len(depths)))
        components = {series.scope: series.component for series in ordered}
        return [(scope, component, self._about.paths.get(scope)) for scope, component in components.items()]


def findings_in_words(findings: list[StoredFinding]) -> str:
    first = findings[0]
    count = f"{len(findings)} findings, first " if len(findings) > 1 else ""
    return f"{count}{title_of(first)} at step {first['step']}"


def _nonfinite_in_words(*, loss: int | None, weights: int | None) -> list[str]:
    """Each argument is the first charted step at which that is NaN or infinite."""
    firsts = {"The loss is": loss, "Some weights are": weights}
    return [f"{what} NaN or infinite at step {step}." for what, step in firsts.items() if step is not None]


def _verdict(
    abouts: Sequence[tuple[About, float]], findings: list[StoredFinding], nonfinite: list[str], has_samples: bool
) -> dict[str, Any]:
    """`nonfinite` says what is NaN or infinite, if anything. `abouts` are the reader's."""
    about = abouts[0][0] if abouts else About()
    details = []
    if not any(finding["name"] == "nonfinite" for finding in findings):
        details += nonfinite
    if about.state in _STATES:
        details.append(_STATES[about.state])
    unchecked = [end for earlier, end in abouts[1:] if earlier.checks == {} and about.checks]
    if unchecked:
        details.append(f"Checks were off in a fit before the resume at step {unchecked[0]:.0f}.")
    if about.checks_that_failed:
        details.append(f"Turned off after an error: {', '.join(about.checks_that_failed)}.")
    details += [f"Note ({name}): {message}" for name, message in about.notes.items()]

    tone, headline = _headline(about, findings, has_samples)
    if tone == "good" and (nonfinite or unchecked or about.state == "failed"):
        tone = "unknown"
    idle = [name for name in about.checks or () if name not in (*about.checks_that_ran, *about.checks_that_failed)]
    return {"tone": tone, "headline": headline, "details": details, "ran": about.checks_that_ran, "idle": idle}


def _headline(about: About, findings: list[StoredFinding], has_samples: bool) -> tuple[str, str]:
    """The tone of the verdict, and its words."""
    if findings:
        return "bad", findings_in_words(findings)
    if about.checks == {}:
        return "unknown", "No verdict: checks were off"
    if about.checks is None:
        return "unknown", "No findings, but this history doesn't say whether checks were on"
    if not about.checks_that_ran or not has_samples:
        return "unknown", "No verdict: no check has had anything to read"
    so_far = " so far" if about.state == "running" else ""
    count = len(about.checks_that_ran)
    return "good", f"No findings{so_far} from {count} {'check' if count == 1 else 'checks'}"


def _encode_histograms(reader: Reader, span: Steps, room: int) -> dict[str, Any] | None:
    """Octave n or -n holds the magnitudes over 2 ** (n - 128) and up to twice that. Octave 0 holds zeros."""
    stored: set[int] = set()
    rows = 0
    for table in reader.tables(Selection(Kind.HISTOGRAMS, span, statistics=())):
        stored.update(np.unique(table["step"].to_numpy()).tolist())
        rows += len(table)
    if not stored:
        return None
    fitting = room * len(stored) // (rows * _HISTOGRAM_ROW_BYTES)
    count = np.clip(fitting, _FEWEST_HISTOGRAM_STEPS, _MOST_HISTOGRAM_STEPS)
    evenly = np.linspace(0, len(stored) - 1, count).round().astype(np.int64)
    shown = np.unique(np.array(sorted(stored))[evenly])

    tables = reader.tables(Selection(Kind.HISTOGRAMS, span))
    frame = pd.concat(table.filter(np.isin(table["step"].to_numpy(), shown)).to_pandas() for table in tables)
    frame = frame.drop_duplicates(["step", "source", "scope", "bucket"], keep="last")
    levels = frame["bucket"].to_numpy() - ZERO_BUCKET
    frame["octave"] = np.sign(levels) * ((abs(levels) + LEVELS_IN_AN_OCTAVE - 1) // LEVELS_IN_AN_OCTAVE)
    all_bins = frame.groupby(["source", "scope", "step", "octave"], observed=True)["count"].sum().reset_index()
    series = [
        {
            "source": source,
            "scope": scope,
            "steps": pack_whole(bins["step"].to_numpy()),
            "octaves": pack(bins["octave"].to_numpy(np.int16)),
            "counts": pack_whole(bins["count"].to_numpy(np.int64)),
        }
        for (source, scope), bins in all_bins.groupby(["source", "scope"], observed=True)
    ]
    return {"shown": len(shown), "stored": len(stored), "series": series}
