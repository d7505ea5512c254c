"""The back end for any device: torch ops on slabs of a fixed size, each a matrix of blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_layerstats.summary.kernels import torch_kernel
from lit_layerstats.summary.kernels.work import Item, Work, zero_limits
from lit_layerstats.summary.merging import Groups, merge_groups
from lit_layerstats.summary.table import WIDTH, ZERO_BELOW, Column, empty, move, table_device, upload

BLOCK = 4096
SLAB = 64 * BLOCK
# Blocks merge once a span of them is done, so that their sums never pile up.
SPAN = 64 * SLAB
_TAILS_AT_ONCE = 256


def run(work: Work) -> Tensor:
    home = table_device(work.device)
    table = empty(len(work.items), histograms=work.histograms, device=home)
    parts: list[Tensor] = []
    members: list[list[int]] = [[] for _ in work.items]
    done = 0
    for owners, sums in _sums(work, table):
        summaries = torch_kernel.to_summaries(move(sums, home).double())
        if len(owners) < len(summaries):
            summaries = merge_groups(summaries, Groups([range(len(summaries))]))
        parts.append(summaries)
        for owner in owners:
            members[owner].append(done)
            done += 1
    table[:, :WIDTH] = merge_groups(torch.cat(parts), Groups(members))
    # So far only finite elements were counted, since padding and masked elements pass as NaN.
    sizes = upload([item.values.numel() for item in work.items], home, torch.float64)
    for row, (values, mask, _) in enumerate(work.items):
        if mask is not None:
            sizes[row] = move(torch.count_nonzero(mask), home) * (values.numel() // mask.numel())
    table[:, Column.NONFINITE] = sizes - table[:, Column.SIZE]
    table[:, Column.SIZE] = sizes
    return table


def _sums(work: Work, table: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """Sums of blocks, with the one item that they all belong to or the item of each. Buckets go straight to `table`."""
    limits = _limits(work)

    def count_buckets(x: Tensor, owners: list[int]) -> None:
        if work.histograms:
            scale = None if work.scale is None else move(work.scale.to(x.dtype), work.device)
            counts = move(torch_kernel.bucket_counts(x, scale), table.device)
            counts = counts.sum(0, keepdim=True) if len(owners) == 1 else counts
            table[:, WIDTH:].index_add_(0, upload(owners, table.device), counts.double())

    tails: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for row, item in enumerate(work.items):
        size = item.values.numel()
        whole = size - size % BLOCK
        for first in range(0, whole, SPAN):
            sums = []
            for start in range(first, min(first + SPAN, whole), SLAB):
                x = _read(item, start, min(start + SLAB, whole)).view(-1, BLOCK)
                sums.append(torch_kernel.careful_sums(x, limits[x.dtype]))
                count_buckets(x, [row])
            yield [row], torch.cat(sums, 1)
        if whole < size:
            tails[1 << (size - whole - 1).bit_length(), item.values.dtype == torch.float64].append(row)

    # Small tensors, and the ends of large ones, share slabs with others of about their length.
    for (width, _), rows in tails.items():
        step = min(SLAB // width, _TAILS_AT_ONCE if work.histograms else SLAB)
        for start in range(0, len(rows), step):
            owners = rows[start : start + step]
            ends = [_read_tail(work.items[row]) for row in owners]
            x = pad_sequence([*ends, ends[0].new_empty(width)], batch_first=True, padding_value=math.nan)[:-1]
            count_buckets(x, owners)
            yield owners, torch_kernel.careful_sums(x, limits[x.dtype])


def _limits(work: Work) -> dict[torch.dtype, float | Tensor]:
    if work.scale is None or work.scale.is_cpu:
        double, single = zero_limits(1.0 if work.scale is None else work.scale.numpy().item())
        return {torch.float64: double, torch.float32: single}
    limit = ZERO_BELOW / work.scale.abs()
    nearest = limit.float()
    above = nearest.nextafter(torch.full_like(nearest, math.inf))
    return {torch.float64: limit, torch.float32: torch.where(nearest.double() < limit, above, nearest)}


def _read_tail(item: Item) -> Tensor:
    size = item.values.numel()
    return _read(item, size - size % BLOCK, size)


def _read(item: Item, start: int, stop: int) -> Tensor:
    """A stretch of an item in float32 or float64, with NaN where it is masked. It may be a view of the input."""
    values, mask, minus = item
    x = values if values.dim() == 1 else values.view(-1)
    if stop - start < values.numel():
        x = x[start:stop]
    if x.itemsize < 4:
        x = x.float()
    if minus is not None:
        x = x - minus.view(-1)[start:stop]
    if mask is not None:
        run = values.numel() // mask.numel()
        flags = mask.view(-1)[start // run : (stop - 1) // run + 1]
        if run > len(x):  # At most two runs, and each may be far too long to write out.
            keep = flags[-1].repeat(len(x))
            keep[: run - start % run] = flags[0]
        else:
            keep = flags[:, None].expand(-1, run).reshape(-1)[start % run :][: len(x)]
        x = x.where(keep, math.nan)
    return x
