"""A few charts with a line for every layer, in TensorBoard and W&B. They show keys that are logged anyway."""

import math
import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import fsspec

from lit_layerstats._scopes import MODULE
from lit_layerstats.checks import Finding
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.layout import Layout, format_key
from lit_layerstats.layout.keys import legal_name
from lit_layerstats.sinks.services import services_of, wandb_runs_of
from lit_layerstats.stats.snapshot import Snapshot

# Each source has one chart, of the first of these statistics that is logged.
_CHARTS = {
    "act": ("rms", "absmax", "std", "norm_l2"),
    "grad": ("rms", "norm_l2", "absmax", "std"),
    "update": ("ratio", "rms", "norm_l2", "absmax", "std"),
    "weight": ("rms", "norm_l2", "absmax", "std"),
}
# W&B sorts a page's sections by their names.
_SECTION = "all_layers"
_MOST_POINTS = 2000
_FEWEST_STEPS = 8
_SHORTEST_WAIT_SECONDS = 60
_LAYOUT_TAG = b"custom_scalars__config__"
_MOST_SEARCHED_BYTES = 16 << 20

Chart = tuple[str, str]
"""A source and a statistic."""
_Column = tuple[int, dict[Chart, dict[str, float]]]
"""A step, and each chart's values there by layer."""


class Charts(Sink):
    """TensorBoard is told once which keys belong together. W&B's charts hold their own points, which this owns."""

    work = "logging the charts of all layers"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_layout = False
        self.start(0)

    def start(self, step: int) -> None:
        self._columns: list[_Column] = []
        self._latest: _Column | None = None
        self._is_sent = True
        self._count = 0
        self._stride = 1
        self._start_time = monotonic()
        self._next_time = self._start_time

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        results = self.run.results
        if not (snapshot.is_logged and results.layout):
            return
        loggers = self.run.adapter.loggers()
        has_wandb = bool(wandb_runs_of(loggers))
        if self._has_layout and not has_wandb:
            return
        prefix = self.run.settings.prefix
        layers = _layers_of(results.layout)
        charts = _charted(results.latest, layers, prefix)
        if charts and not self._has_layout:
            self._has_layout = True
            for service in (service for logger in loggers for service in services_of(logger)):
                if hasattr(service, "add_custom_scalars"):
                    with self.run.guard(self.work):
                        _add_layout(service, list(charts), layers, prefix)
        if charts and has_wandb:
            self._keep((self.run.adapter.logged_step(snapshot.step), charts), len(layers))
            if monotonic() >= self._next_time:
                self._send_to_wandb()

    def conclude(self) -> None:
        if not self._is_sent:
            self._send_to_wandb()

    def _keep(self, column: _Column, layers: int) -> None:
        """Evenly spaced steps of the whole run, and the latest."""
        self._latest = column
        self._is_sent = False
        if self._count % self._stride == 0:
            self._columns.append(column)
        self._count += 1
        if len(self._columns) >= max(_FEWEST_STEPS, _MOST_POINTS // layers):
            del self._columns[1::2]
            self._stride *= 2

    def _send_to_wandb(self) -> None:
        """Each chart is uploaded whole, so the wait grows with the run: one of ten days sends them about 45 times."""
        import wandb

        assert self._latest is not None
        now = monotonic()
        self._next_time = now + max(_SHORTEST_WAIT_SECONDS, (now - self._start_time) / 4)
        self._is_sent = True
        lines: dict[Chart, dict[str, dict[int, float]]] = {}
        for step, charts in [*self._columns, self._latest]:
            for chart, values in charts.items():
                for layer, value in values.items():
                    if math.isfinite(value):
                        lines.setdefault(chart, {}).setdefault(layer, {})[step] = value
        for run in wandb_runs_of(self.run.adapter.loggers()):
            plots = {
                f"{self.run.settings.prefix}{_SECTION}/{source}_{statistic}": wandb.plot.line_series(
                    xs=[list(points) for points in by_layer.values()],
                    ys=[list(points.values()) for points in by_layer.values()],
                    keys=list(by_layer),
                    title=f"{source} {statistic}",
                    xname="step",
                    split_table=True,
                )
                for (source, statistic), by_layer in lines.items()
            }
            run.log(plots, commit=False)  # A row of their own would move the run's step counter.


def _layers_of(layout: Layout) -> list[str]:
    """The hidden layers, or else whatever parts the model has."""
    parts = [scope for scope in layout.scopes if scope.detail == "layer" or scope.name.startswith(MODULE)]
    return [scope.name for scope in parts if scope.layer is not None] or [scope.name for scope in parts]


def _charted(values: Mapping[str, float], layers: list[str], prefix: str) -> dict[Chart, dict[str, float]]:
    charts = {}
    for source, statistics in _CHARTS.items():
        for statistic in statistics:
            keys = {layer: format_key(prefix, layer, source, statistic) for layer in layers}
            if found := {layer: values[key] for layer, key in keys.items() if key in values}:
                charts[source, statistic] = found
                break
    return charts


def _add_layout(writer: Any, charts: list[Chart], layers: list[str], prefix: str) -> None:
    """TensorBoard keeps one layout for a folder, and merges those of different folders."""
    any_layer = "|".join(dict.fromkeys(re.sub(r"_\d+$", r"_\\d+", re.escape(layer)) for layer in layers))
    start = f"(.+-)?{re.escape(prefix)}"  # A Lightning logger may put a prefix of its own before a hyphen.
    lines = {" ".join(chart): ["Multiline", [f"{format_key(start, f'({any_layer})', *chart)}$"]] for chart in charts}
    layout = {f"{prefix}{_SECTION}": lines}
    writer.flush()
    folder = str(writer.get_logdir())
    if not _may_have_layout(folder):
        writer.add_custom_scalars(layout)
        return
    stock = next(kind for kind in reversed(type(writer).__mro__) if hasattr(kind, "add_custom_scalars"))
    with stock(f"{folder}/{legal_name(prefix + _SECTION)}") as beside:
        beside.add_custom_scalars(layout)


def _may_have_layout(folder: str) -> bool:
    filesystem, path = fsspec.core.url_to_fs(folder)
    files = [file for file in filesystem.ls(path, detail=True) if "tfevents" in file["name"].rpartition("/")[2]]
    if sum(file["size"] for file in files) > _MOST_SEARCHED_BYTES:
        return True
    return any(_LAYOUT_TAG in filesystem.cat_file(file["name"]) for file in files)
