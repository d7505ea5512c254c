"""How many tokens, targets and sequences batches hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._pickle_migration import public
from lit_layerstats.batches.conventions import Conventions, conventions_of
from lit_layerstats.batches.reading import read_entries
from lit_layerstats.batches.structure import Structure
from lit_layerstats.metrics.base import Metric, as_tensors, state_device
from lit_layerstats.summary.table import move

# Tokens, targets, sequences and places, which add up, and the longest sequence.
COUNTS = 5
_METRIC_ARGUMENTS = (
    "cumulative",
    "compute_on_cpu",
    "compute_with_cache",
    "dist_sync_fn",
    "dist_sync_on_step",
    "distributed_available_fn",
    "process_group",
    "sync_on_compute",
)


@public()
class BatchStats(Metric):
    """A metric that counts the tokens in a language model's batches, in any loop.

    Call `update(batch)` for each batch, which never waits for the device. `compute()` gives `tokens`, `targets`,
    `sequences`, `padding_frac`, `seq_len_mean` and `seq_len_max` since the last reset, over all ranks. See
    docs/batches.md.

    Args:
        name: The name under which `get_all_metrics` lists it.
        conventions: The keyword arguments of `analyze_batch`, such as `objective`, and those of `Metric`.

    Example:
        >>> from lit_layerstats import BatchStats
        >>> stats = BatchStats()
        >>> stats.update({"input_ids": [[5, 6, 7, 0]], "attention_mask": [[1, 1, 1, 0]]})
        >>> counts = stats.compute()
        >>> float(counts["tokens"]), float(counts["padding_frac"])
        (3.0, 0.25)
    """

    # It owns `counts`, the five numbers of `count_batch` pooled since the last reset.

    full_state_update = False
    _can_be_cast = False
    counts: Tensor

    def __init__(self, name: str | None = None, **conventions: Any) -> None:
        arguments = {key: conventions.pop(key) for key in _METRIC_ARGUMENTS if key in conventions}
        super().__init__(name, **arguments)
        self._conventions = conventions_of(conventions)
        self.register_state("counts", torch.zeros(COUNTS, dtype=torch.int64), dist_reduce_fx=merge_counts)

    def update(self, batch: object) -> None:
        counts = count_batch(batch, self._conventions)
        device = state_device(self, counts.device)
        self.counts = merge_counts(torch.stack([move(self.counts, device), move(counts, device)]))

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self.counts = merge_counts(torch.stack([self.counts, incoming_state["counts"].to(self.counts.device)]))

    def compute(self) -> dict[str, Tensor]:
        return as_tensors(read_counts(self.counts.tolist()), self.device)

    def _own_reductions(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {"counts": merge_counts}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_conventions": dict(vars(self._conventions))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(fields := state["_conventions"], dict):  # Version 0.1 pickled the object itself.
            self._conventions = Conventions(**fields)


def count_batch(batch: object, conventions: Conventions) -> Tensor:
    entries = read_entries(batch, conventions)
    if entries.mismatches:
        raise ValueError(entries.mismatches[0])
    structure = Structure(entries, conventions)
    real = structure.real.flatten().long()
    numbers = structure.starts.flatten().cumsum(0)
    longest = real.new_zeros(len(real) + 1).index_add_(0, numbers, real).max()
    return torch.stack([real.sum(), structure.targets.sum(), numbers[-1], real.new_full((), len(real)), longest])


def merge_counts(stack: Tensor) -> Tensor:
    return torch.cat([stack[:, :-1].sum(0), stack[:, -1:].amax(0)])


def read_counts(counts: list[int]) -> dict[str, float]:
    tokens, targets, sequences, places, longest = map(float, counts)
    return {
        "tokens": tokens,
        "targets": targets,
        "sequences": sequences,
        "padding_frac": (places - tokens) / max(places, 1),
        "seq_len_mean": tokens / max(sequences, 1),
        "seq_len_max": longest,
    }
