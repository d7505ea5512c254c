"""Gives TensorBoard a step's values at once: all scalars as one event, and the histograms' events as one batch.

Through its own methods, an event takes 0.1 ms or more. This stands in only for the stock methods, so a subclass or a
patch that overrides one still sees every value.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from lit_layerstats._compat.event_files import can_queue_on, queue_events
from lit_layerstats.engine.sinks.histograms import Histogram

_TORCH = {"torch.utils.tensorboard.writer"}
_TENSORBOARD = {"tensorboard.summary.writer.event_file_writer"}
_LOG_METRICS = {"lightning.fabric.loggers.tensorboard", "lightning_fabric.loggers.tensorboard"}


def _is_from(method: object, modules: set[str]) -> bool:
    """By where its code was written, since a wrapper copies the `__module__` of what it wraps."""
    module = getattr(method, "__globals__", {}).get("__name__", "")
    if module.startswith("lightning_utilities."):  # Its rank_zero_only
        return _is_from(getattr(method, "__wrapped__", None), modules)
    return module in modules


def _is_stock(writer: Any, method: object) -> bool:
    # A closed writer has no file, and its own methods open one again.
    return _is_from(method, _TORCH) and writer.file_writer is not None


def _takes_batches(file_writer: Any) -> bool:
    """Whether nothing but stock code would see an event between this `FileWriter` and its file."""
    return (
        _is_from(file_writer.add_summary, _TORCH)
        and _is_from(file_writer.add_event, _TORCH)
        and _is_from(file_writer.event_writer.add_event, _TENSORBOARD)
        and can_queue_on(file_writer.event_writer)
    )


def add_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    if not _is_stock(writer, writer.add_scalar):
        for key, value in values.items():
            writer.add_scalar(key, value, step)
        return
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=int(step))
    add = event.summary.value.add
    for key, value in values.items():
        add(tag=key, simple_value=value)
    if _takes_batches(writer.file_writer):
        queue_events(writer.file_writer.event_writer, [event.SerializeToString()])
    else:
        writer.file_writer.add_summary(event.summary, step)


def add_histograms(writer: Any, histograms: Iterable[Histogram], step: int) -> None:
    # TensorBoard takes each bucket's upper edge, and an empty first bucket to mark the lower end.
    if not (_is_stock(writer, writer.add_histogram_raw) and _takes_batches(writer.file_writer)):
        for h in histograms:
            sums = h.size, h.total, h.total_of_squares
            writer.add_histogram_raw(h.key, h.edges[0], h.edges[-1], *sums, h.edges, [0.0, *h.counts], step)
        return
    from tensorboard.compat.proto.event_pb2 import Event

    events = []
    for h in histograms:
        event = Event(wall_time=time.time(), step=int(step))
        fields: dict[str, Any] = {"min": h.edges[0], "max": h.edges[-1], "num": h.size, "sum": h.total}
        fields |= {"sum_squares": h.total_of_squares, "bucket_limit": h.edges, "bucket": [0.0, *h.counts]}
        event.summary.value.add(tag=h.key, histo=fields)
        events.append(event.SerializeToString())
    queue_events(writer.file_writer.event_writer, events)


def log_metrics(logger: Any, values: Mapping[str, float], step: int) -> bool:
    """False, with nothing logged, unless this is Lightning's TensorBoardLogger on the rank that writes."""
    if not (_is_from(logger.log_metrics, _LOG_METRICS) and _is_from(logger.experiment.add_scalar, _TORCH)):
        return False
    stem = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
    add_scalars(logger.experiment, {stem + key: value for key, value in values.items()}, step)
    return True
