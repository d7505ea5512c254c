"""The metrics that are alive."""

import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

# Keyed by a serial number: a torchmetrics metric's hash changes with its state.
_LIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


def register(metric: object) -> None:
    _LIVE[next(_SERIALS)] = metric


def get_all_metrics() -> Iterator[tuple[str, Any]]:
    """Yield `(name, metric)` for every live `Metric`, oldest first, with `name.0`, `name.1` where a name repeats."""
    # A metric refers to itself, so a dropped one lingers until a collection, which ranks run at different times.
    gc.collect()
    metrics = list(_LIVE.values())
    total = Counter(metric.name for metric in metrics)
    seen: Counter[str] = Counter()
    for metric in metrics:
        yield (metric.name if total[metric.name] == 1 else f"{metric.name}.{seen[metric.name]}"), metric
        seen[metric.name] += 1
