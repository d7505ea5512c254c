"""Shows a source whole weights, gathering those that are DTensors, in a way that one rank's failure can't hang."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lit_layerstats.sources.agreement import Ranks, preparing
from lit_layerstats.sources.model_view import ModelView
from lit_layerstats.sources.shards import collective_device, is_dtensor

MOST_GATHERED_BYTES = 1 << 30


def read_whole_weights(
    view: ModelView,
    ranks: Ranks,
    rows: Sequence[int],
    read: Callable[[int, Tensor | None], None],
    work: str = "gather weights",
) -> None:
    """Call `read` with each row and its whole weight, which lasts only for that call. All ranks give the same rows.

    The weight is None where no rank can have it, as under FSDP1, or where it is over `MOST_GATHERED_BYTES`. The ranks
    make sure that each has the memory before any gather begins. A later error is raised once all gathers are done.
    """
    parameters: list[Any] = view.parameters
    gathered = {row for row in rows if _is_gathered(parameters[row], ranks)}
    if gathered:
        with preparing(work, gathered, ranks):
            largest = max((parameters[row] for row in gathered), key=_bytes_of)
            device = collective_device(None, torch.device(largest.device_mesh.device_type))
            memory = torch.empty(_bytes_of(largest), dtype=torch.uint8, device=device)
    errors: list[Exception] = []
    for row in rows:
        parameter = parameters[row]
        whole = None
        if row in gathered:
            # Each byte comes from one rank and is zero on the others, so their sum is exact for any type.
            sent = memory[: _bytes_of(parameter)].zero_()
            whole = sent.view(parameter.dtype).view(parameter.shape)
            with _kept_in(errors):
                _place_own_part(view, parameter, whole)
            dist.all_reduce(sent)
        elif is_dtensor(parameter) and parameter.device_mesh.size() == 1 and not parameter.is_meta:
            whole = view.sharding.of_weight(parameter).local
        elif view.sharding.is_plain(parameter):
            whole = parameter
        if not errors:
            with _kept_in(errors):
                read(row, whole)
    if errors:
        raise errors[0]


@contextmanager
def _kept_in(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  The other ranks wait for this one in the gathers that are left.
        errors.append(error)


def _bytes_of(parameter: Tensor) -> int:
    return parameter.numel() * parameter.itemsize


def _is_gathered(parameter: Any, ranks: Ranks) -> bool:
    if not is_dtensor(parameter) or parameter.is_meta or any(each.is_partial() for each in parameter.placements):
        return False
    return 1 < parameter.device_mesh.size() <= ranks.world_size and _bytes_of(parameter) <= MOST_GATHERED_BYTES


def _place_own_part(view: ModelView, parameter: Any, whole: Tensor) -> None:
    shard = view.sharding.of_weight(parameter)
    if shard.local is None:
        raise ValueError("this rank is outside the device mesh of a weight")
    if not shard.is_first_copy:
        return
    indices = [_own_indices(parameter, dim) for dim in range(parameter.dim())]
    if tuple(map(len, indices)) != shard.local.shape and shard.local.numel():
        raise ValueError(f"a DTensor that is placed as {parameter.placements} has shards of unexpected shapes")
    for runs in product(*map(_runs, indices)):
        whole[tuple(there for there, _ in runs)].copy_(shard.local[tuple(here for _, here in runs)])


def _own_indices(parameter: Any, dim: int) -> Tensor:
    """Which indices of a dimension this rank holds. Each dimension of the mesh cuts what the ones before it left."""
    mesh = parameter.device_mesh
    indices = torch.arange(parameter.shape[dim], device="cpu")
    for placement, place, ranks in zip(parameter.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if not placement.is_replicate() and placement.dim % parameter.dim() == dim:
            # Where FSDP2 cuts what tensor parallelism has cut, a rank gets its share of each of several pieces.
            pieces = indices.chunk(getattr(placement, "split_factor", 1))
            shares = [share for piece in pieces for share in piece.chunk(ranks)[place : place + 1]]
            indices = torch.cat([indices[:0], *shares])
    return indices


def _runs(indices: Tensor) -> list[tuple[slice, slice]]:
    """Each stretch of consecutive indices, as a slice of the whole and one of the shard."""
    numbers = indices.numpy()
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
    bounds = zip(starts, [*starts[1:], len(numbers)], strict=False)
    return [(slice(numbers[start], numbers[end - 1] + 1), slice(start, end)) for start, end in bounds]
