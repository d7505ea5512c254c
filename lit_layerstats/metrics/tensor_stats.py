"""The statistics of one tensor, or of many pooled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_layerstats._pickle_migration import public
from lit_layerstats.metrics.base import Metric, as_tensors, state_device
from lit_layerstats.summary import empty, merge, merge_stack, statistics, summarize
from lit_layerstats.summary.table import move, table_device
from lit_layerstats.tensors.shards import Sharding, is_dtensor, local_part, merge_shards, reduce_partials


def compute_tensor_stats(tensor: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Measure one tensor: its mean, spread, extremes and norms, and its fractions of zeros and of NaNs.

    Args:
        tensor: Of any dtype, layout and device. For a DTensor, every rank of its mesh must make the call.
        mask: Non-zero where elements count. It matches the tensor's leading dimensions, or broadcasts to it.

    Returns:
        The statistics of docs/keys.md by name, as 0-dim float64 tensors on the CPU.

    Example:
        A NaN is counted, and doesn't spoil the other statistics:

        >>> import torch
        >>> from lit_layerstats import compute_tensor_stats
        >>> stats = compute_tensor_stats(torch.tensor([3.0, -4.0, 0.0, float("nan")]))
        >>> float(stats["norm_l2"]), float(stats["nonfinite_frac"])
        (5.0, 0.25)
    """
    return _read_out(_summarize(tensor, mask)[0], torch.device("cpu"))


@public()
class TensorStats(Metric):
    """A metric that measures many tensors as if they were one, without keeping them.

    Call `update(tensor, mask=None)` for each tensor. `compute()` gives what `compute_tensor_stats` would for all their
    elements since the last reset, on all ranks. It takes the arguments of `Metric`.

    Example:
        >>> import torch
        >>> from lit_layerstats import TensorStats
        >>> stats = TensorStats()
        >>> stats.update(torch.tensor([1.0, 2.0]))
        >>> stats.update(torch.tensor([6.0]))
        >>> float(stats.compute()["mean"])
        3.0
    """

    # It owns `summary`: a row that this rank sends in a sync, and a row for the DTensors that another rank sends.

    full_state_update = False
    _can_be_cast = False
    summary: Tensor

    def __init__(self, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        self.register_state("summary", empty(2), dist_reduce_fx=_merge_first_rows)

    def update(self, tensor: Tensor, mask: Tensor | None = None) -> None:
        row, is_ours = _summarize(tensor, mask)
        device = table_device(state_device(self, row.device))
        rows = [move(row, device), empty(1, device=device)]
        self.summary = merge(move(self.summary, device), torch.cat(rows if is_ours else rows[::-1]))

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self.summary = merge(self.summary, incoming_state["summary"].to(self.summary.device))

    def compute(self) -> dict[str, Tensor]:
        return _read_out(merge_stack(self.summary[:, None]), self.device)

    def _own_reductions(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {"summary": _merge_first_rows}


def _merge_first_rows(summaries: Tensor) -> Tensor:
    return torch.cat([merge_stack(summaries[:, :1]), empty(1, device=summaries.device)])


def _summarize(tensor: Any, mask: Any) -> tuple[Tensor, bool]:
    """The row, and whether this rank is the one that counts it."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}: convert it with torch.as_tensor")
    if not is_dtensor(tensor):
        return summarize([tensor], masks=[mask]), True
    (sharded,) = reduce_partials([tensor])
    if mask is not None:
        from torch.distributed.tensor import DTensor, Replicate

        mesh = sharded.device_mesh
        whole = mask.full_tensor() if is_dtensor(mask) else mask
        is_leading = whole.shape == sharded.shape[: whole.dim()]
        whole = whole[(..., *[None] * (sharded.dim() - whole.dim()))] if is_leading else whole
        copies = DTensor.from_local(whole.bool().expand(sharded.shape), mesh, [Replicate()] * mesh.ndim)
        mask = local_part(copies.redistribute(mesh, sharded.placements))
    coordinate = sharded.device_mesh.get_coordinate()
    is_first_of_mesh = coordinate is not None and not any(coordinate)
    shard = Sharding().of_tensor(sharded)
    return merge_shards(summarize([shard.local], masks=[mask]), [shard]), is_first_of_mesh


def _read_out(row: Tensor, device: torch.device) -> dict[str, Tensor]:
    return as_tensors({name: values[0] for name, values in statistics(row.cpu()).items()}, device)
