"""What the page is given of a finding, with its chart fitted to the history. It knows no check by name."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import Any

from lit_layerstats.checks import Chart
from lit_layerstats.history.format import COLLECTOR_SOURCES, About, StoredFinding
from lit_layerstats.report.chart_migration import migrate_chart
from lit_layerstats.report.grids import Survey

_MOST_NAMED = 6
# A finding with such a scope lies in no one part of the model.
_NO_PLACE = ("", "model", "batch")
# It shows how a run went, for a finding that names no statistic in a history that has no loss.
_OVERVIEW = Chart(source="grad", statistic="rms", otherwise=Chart(source="weight", statistic="rms"))


def title_of(finding: StoredFinding) -> str:
    """Such as "dead_units in layer_2", or "unshuffled_data"."""
    return finding["name"] if finding["scope"] in _NO_PLACE else f"{finding['name']} in {finding['scope']}"


def shown_finding(
    finding: StoredFinding, about: About, survey: Survey, scalars: list[str], *, is_charted: bool
) -> dict[str, Any]:
    """It has no path that would tell of the folders above the run or the code."""
    fields = {name: value for name, value in finding.items() if name not in ("value", "reference", "incident")}
    if "line" in finding:
        fields["line"] = PureWindowsPath(finding["line"]).name  # It splits at slashes of both kinds.
    return fields | {"title": title_of(finding), "chart": is_charted and _chart_of(finding, about, survey, scalars)}


def _chart_of(finding: StoredFinding, about: About, survey: Survey, scalars: list[str]) -> dict[str, Any]:
    """The statistic to draw, if the history has one, the scalars that go with it, and the levels to mark."""
    if "chart" in finding:
        chart = Chart.from_fields(finding["chart"])
    else:
        chart = migrate_chart(finding, (about.checks or {}).get(finding["name"], math.nan))
    wanted = _OVERVIEW if chart.source is None and not {"loss", *chart.scalars} & set(scalars) else chart
    drawn = next((each for each in _in_turn(wanted) if _is_held(each, survey)), None)
    names = [name for name in chart.scalars or (() if drawn else ("loss",)) if name in scalars]
    # A statistic's limit means nothing for the loss that is drawn in its place.
    marked = drawn or (chart if chart.source is None else Chart())
    levels = [("limit", marked.limit), *marked.marks]
    return {
        "statistic": drawn and _statistic(finding, drawn, about, survey),
        "scalars": names,
        "levels": [(label, level) for label, level in levels if level is not None and math.isfinite(level)],
        "bad": marked.bad,
        "isStructural": chart.is_structural,
        "evidence": chart.evidence and asdict(chart.evidence),
        "since": chart.since,
    }


def _in_turn(chart: Chart | None) -> Iterator[Chart]:
    while chart is not None:
        yield chart
        chart = chart.otherwise


def _is_held(chart: Chart, survey: Survey) -> bool:
    return chart.source is not None and chart.statistic in survey.statistics.get(chart.source, ())


def _statistic(finding: StoredFinding, chart: Chart, about: About, survey: Survey) -> dict[str, Any]:
    return {
        "source": chart.source,
        "statistic": chart.statistic,
        "scopes": _named_scopes(finding, chart, about, survey),
        "absent": chart.absent,
        "isBrief": chart.source in COLLECTOR_SOURCES,
        "isLimitShared": chart.is_limit_shared,
    }


def _named_scopes(finding: StoredFinding, chart: Chart, about: About, survey: Survey) -> list[str]:
    """Those that are drawn in colour, before their peers."""
    scope = chart.scope or finding["scope"]
    tensor = finding.get("tensor")
    own = [each.scope for each in survey.catalog.series if each.source == chart.source]
    # Where absence is the fault, a scope that has weights is drawn though it never had a value.
    known = [each.scope for each in survey.catalog.series if each.source == "weight" and chart.absent]
    inside = [name for name in own if name.startswith(f"{scope}/")]
    matrices = [name for name in inside if name.split("/")[1] not in ("norm", "bias")]
    if chart.shows == "matrices" and matrices:
        return matrices[:_MOST_NAMED]
    if scope in known and scope not in own:
        return [scope]
    if tensor and tensor != about.paths.get(scope) and (chart.shows == "tensor" or chart.absent):
        tensors = (name for name in dict.fromkeys([*own, *known]) if "/" in name)
        named = [name for name in tensors if f"{about.paths.get(name)}.".startswith(f"{tensor}.")]
        if named:
            return sorted(named, key=lambda name: "/bias/" in name)[:_MOST_NAMED]
    if scope in own:
        return [scope]
    return inside[:_MOST_NAMED] or sorted(own, key=lambda name: name not in ("model", "global_global"))[:1]
