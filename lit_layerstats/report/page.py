"""Puts runs and sweeps into one HTML file that needs no network."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from lit_layerstats._warnings import warn
from lit_layerstats.layout.keys import shared_length
from lit_layerstats.report.cells import CellResult, find_cells
from lit_layerstats.report.series import SIGNED, encode, read_grids
from lit_layerstats.report.sweep import summarize_sweep
from lit_layerstats.storage.findings import Record
from lit_layerstats.storage.folder import Folder
from lit_layerstats.storage.reader import Notify, read_findings
from lit_layerstats.storage.runs import find_runs

# With plotly's 5 MB, this many float32 values in base64 keep the file under 15 MB.
_MOST_VALUES = 1_600_000
_MOST_COLUMNS, _FEWEST_COLUMNS = 600, 16
_MOST_RUNS = 40


def write_report(paths: Sequence[str], output: Path) -> None:
    """`paths` are histories, folders above them, or a sweep's folders."""
    runs, cells = _gather(paths)
    notes: list[str] = []

    def notify(message: str) -> None:
        notes.append(message)
        warn(message)

    findings = {name: read_findings(run, notify) for name, run in runs.items()}
    if len(runs) > _MOST_RUNS:
        notify(f"of {len(runs)} runs, {_MOST_RUNS} have charts, those with findings first: name runs to see others")
    charted = sorted(runs, key=lambda name: not findings[name])[:_MOST_RUNS]
    share = _MOST_VALUES // max(1, len(charted))
    data = {
        "runs": [_run_data(name, run, findings[name], share, notify) for name, run in runs.items() if name in charted],
        "sweep": [asdict(group) for group in summarize_sweep(cells)],
        "signed": SIGNED,
    }
    notes += [f"{cell.name}: {cell.trouble}" for cell in cells if cell.trouble]
    slots = {
        "style": _asset("report.css"),
        "title": escape(next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs" if runs else "k-shot sweep"),
        "findings": _findings_html(findings) + "".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        "data": json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
        "plotly": get_plotlyjs(),
        "script": _asset("charts.js") + _asset("report.js"),
    }
    Folder.at(output.parent.resolve()).write(
        output.name, _asset("report.html").format(**slots).encode(errors="replace")
    )


def _asset(name: str) -> str:
    return (files("lit_layerstats.report") / "assets" / name).read_text(encoding="utf-8")


def _gather(paths: Sequence[str]) -> tuple[dict[str, Folder], list[CellResult]]:
    runs: dict[str, Folder] = {}
    cells: dict[str, CellResult] = {}
    for path in paths:
        found = find_cells(Path(path)) if os.path.isdir(path) else []
        cells |= {cell.name: cell for cell in found}
        try:
            runs |= {run.identity: run for run in find_runs(path)}
        except FileNotFoundError:
            if not found:
                raise
    ordered = sorted(cells.values(), key=lambda cell: (cell.task, cell.k))
    return dict(zip(_short_names([run.url for run in runs.values()]), runs.values(), strict=True)), ordered


def _short_names(urls: list[str]) -> list[str]:
    """Without what all share, and without the history's own id where the rest tells them apart."""
    for candidates in ([url.rpartition("/layerstats/")[0] or url for url in urls], urls):
        parts = [name.split("/") for name in candidates]
        shared = min([shared_length(parts), *(len(p) - (1 if parts[1:] else 3) for p in parts)])
        if len(set(names := ["/".join(p[max(0, shared) :]) for p in parts])) == len(names):
            return names
    return urls


def _run_data(name: str, run: Folder, findings: list[Record], budget: int, notify: Notify) -> dict[str, Any]:
    sources = read_grids(run, notify)
    series = sum(len(grids.scopes) * len(grids.values) for grids in sources.values())
    columns = min(_MOST_COLUMNS, max(_FEWEST_COLUMNS, budget // max(1, series)))
    return {
        "name": name,
        "sources": {source: encode(grids, columns) for source, grids in sources.items()},
        "findings": [{key: finding[key] for key in ("name", "step", "scope", "source")} for finding in findings],
    }


def _findings_html(findings: dict[str, list[Record]]) -> str:
    cards = [
        f'<div class="finding"><h3>{escape(str(finding["name"]))} <span>{escape(str(finding["scope"]))}, step '
        f"{escape(str(finding['step']))}{escape(f', in {run}') * (len(findings) > 1)}</span></h3>"
        f'<p>{escape(str(finding["message"]))}</p><p class="advice">{escape(str(finding["advice"]))}</p></div>'
        for run, records in findings.items()
        for finding in records
    ]
    return "<h2>Findings</h2>" + ("".join(cards) or '<p class="calm">No findings.</p>') if findings else ""
