"""What the loop's loggers get: a logged step's values and its histograms."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lit_layerstats._failures import WarnOnce
from lit_layerstats.checks import Finding
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.layout import Detail, format_key
from lit_layerstats.sinks import comet, tensorboard
from lit_layerstats.sinks.services import is_a, is_wandb_run, services_of, sets_wandb_step, wandb_runs_of
from lit_layerstats.sinks.tensorboard import Histogram
from lit_layerstats.stats.snapshot import Snapshot
from lit_layerstats.summary.buckets import BucketCounts, bucket_edges

_MOST_WANDB_BINS = 512


def is_logger(logger: object) -> bool:
    return hasattr(logger, "log_metrics") or hasattr(logger, "add_scalar") or is_wandb_run(logger) or callable(logger)


def log_to(logger: Any, values: Mapping[str, Any], step: int) -> None:
    """To a Lightning logger, a SummaryWriter or a function."""
    if hasattr(logger, "log_metrics"):
        if not tensorboard.log_metrics(logger, values, step):
            logger.log_metrics(dict(values), step=step)
        getattr(logger, "save", lambda: None)()
    elif hasattr(logger, "add_scalar"):
        tensorboard.add_scalars(logger, values, step)
    else:
        logger(dict(values), step)


class Loggers(Sink):
    """Owns, for each bare W&B run, the value of its step counter when it was last logged to."""

    is_on_every_rank = True  # A Lightning logger decides for itself which ranks write.

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wandb_steps: dict[int, int] = {}
        self._warn_once = WarnOnce()

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        if not (snapshot.is_logged and self.run.results.latest):
            return
        step = self.run.adapter.logged_step(snapshot.step)
        for logger in self.run.adapter.loggers():
            with self.run.guard(f"logging to {getattr(logger, '__qualname__', type(logger).__name__)}"):
                self._log(logger, snapshot, step)

    def _log(self, logger: Any, snapshot: Snapshot, step: int) -> None:
        settings = self.run.settings
        values: dict[str, Any] = self.run.results.latest
        if self.run.adapter.is_global_zero:
            values = comet.within_allowance(logger, values, comet.FOR_LAYERS, self._warn_once)
        if not values:
            return
        if settings.histograms and self.run.adapter.is_global_zero:
            histograms = partial(histograms_of, snapshot, settings.detail, settings.prefix)
            if is_a(logger, "WandbLogger") or is_wandb_run(logger):
                values = values | for_wandb(histograms())
            else:
                _to_services(logger, histograms, step)
        if is_wandb_run(logger):
            self._to_wandb(logger, values, step)
        else:
            log_to(logger, values, step)

    def _to_wandb(self, run: Any, values: dict[str, Any], step: int) -> None:
        """The values join the row that the user logs next, so that the run's step counter stays the user's."""
        if self._wandb_steps.get(id(run)) == run.step:  # The user has logged nothing since, so that row is ours alone.
            run.log({})
        run.log(values | {"trainer/global_step": step}, commit=False)
        self._wandb_steps[id(run)] = run.step

    def flush(self, *, after_exception: bool) -> None:
        for logger in self.run.adapter.loggers():
            if hasattr(logger, "add_scalar"):
                logger.flush()


def _to_services(logger: Any, histograms: Callable[[], Iterable[Histogram]], step: int) -> None:
    """Past a logger that may take only numbers. In W&B the histograms open the row that the step's values then join."""
    for service in services_of(logger):
        if hasattr(service, "add_histogram_raw"):
            tensorboard.add_histograms(service, histograms(), step)
    for run in wandb_runs_of([logger]):
        run.log(for_wandb(histograms()), step=step if sets_wandb_step(logger) else None, commit=False)


def histograms_of(snapshot: Snapshot, detail: Detail, prefix: str) -> Iterator[Histogram]:
    """A run of empty buckets becomes one, and the outer edges close in on the data."""
    for source, stats in snapshot.sources.items():
        if stats.histograms is None:
            continue
        rows, names = stats.shown_at(detail)
        histograms = stats.histograms[rows]
        edges, counts, stops = _bins(histograms)
        sizes = histograms.counts.sum(1)
        low, high, mean, rms = (stats.values[name][rows] for name in ("min", "max", "mean", "rms"))
        with np.errstate(over="ignore", invalid="ignore"):  # For float64 values near the end of their range.
            by_scope = np.array([low, high, sizes, mean * sizes, np.float_power(rms, 2) * sizes]).T.tolist()
        for name, (start, stop), (least, most, *sums) in zip(names, pairwise([0, *stops]), by_scope, strict=True):
            if own := edges[start:stop]:
                if least < own[1] and most > own[-2] and least < most:
                    own[0] = least
                    own[-1] = most
                yield Histogram(format_key(prefix, name, source, "histogram"), counts[start : stop - 1], own, *sums)


def _bins(histograms: BucketCounts) -> tuple[list[float], list[float], list[int]]:
    """The edges of all rows' filled buckets, the count from each edge to the next, and where each row's end."""
    rows, buckets, counts = histograms.nonzero()
    # A bucket brings both of its edges, unless the upper one is also the next bucket's lower one.
    is_kept = np.ones((len(rows), 2), bool)
    is_kept[:-1, 1] = (np.diff(buckets) != 1) | (np.diff(rows) != 0)
    entries, is_upper = np.divmod(np.flatnonzero(is_kept), 2)
    edges = bucket_edges()[buckets[entries] + is_upper]
    stops = np.bincount(rows[entries], minlength=len(histograms.counts)).cumsum()
    return edges.tolist(), (counts[entries] * (1 - is_upper)).tolist(), stops.tolist()


def for_wandb(histograms: Iterable[Histogram]) -> dict[str, Any]:
    import wandb

    values = {}
    for h in histograms:
        stride = -(-len(h.counts) // _MOST_WANDB_BINS)
        counts = np.add.reduceat(h.counts, np.arange(0, len(h.counts), stride))
        bins = counts.tolist(), [*h.edges[:-1:stride], h.edges[-1]]
        values[h.key] = wandb.Histogram(np_histogram=bins)
    return values
