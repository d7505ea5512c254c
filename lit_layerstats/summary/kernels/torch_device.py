"""The torch back end on an accelerator. It never waits for the device, and takes under 64 MiB besides its result.

Tensors are laid out as the rows of *slabs*, with NaN for padding and for masked elements. A slab takes the same number
of ops whatever it holds, so small tensors share one, and a large tensor is cut into as few as the memory allows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.summary.buckets import BUCKETS
from lit_layerstats.summary.deferred import MaybeDeferred, apply, defer_move
from lit_layerstats.summary.inputs import cut, is_addressable, working_dtype
from lit_layerstats.summary.kernels import torch_device_kernel as kernel
from lit_layerstats.summary.kernels.torch_device_kernel import Sum
from lit_layerstats.summary.kernels.work import Item, Work, zero_limits
from lit_layerstats.summary.merging import merge
from lit_layerstats.summary.table import WIDTH, table_device, upload

# A full slab takes 44 MiB, its inverted masks up to 11, its bucket counts 5.5, and a batch's results under 3.
_SLAB_ROWS = 704
_LONGEST_ROW_BYTES = 1 << 16
_SHORTEST_ROW = 256
_BATCH_ROWS = 1 << 14
_BATCH_PIECES = 256


@dataclass(frozen=True)
class _Piece:
    """A view of an item that fits into a slab, where it starts on a row of its own."""

    owner: int
    item: Item
    rows: int


_Slab = list[_Piece]


def run(work: Work) -> MaybeDeferred:
    """Unlike other back ends, it also takes items of any strides and real dtype, with masks that broadcast."""
    home = table_device(work.device)
    columns = WIDTH + BUCKETS * work.histograms
    table: MaybeDeferred = torch.zeros(len(work.items), columns, dtype=torch.float64, device=home)
    is_first = True
    dtypes = list(map(working_dtype, work.items))
    for dtype in dict.fromkeys(dtypes):
        items = {owner: item for owner, item in enumerate(work.items) if dtypes[owner] == dtype}
        width = _row_length([item.values.numel() for item in items.values()], dtype)
        # Deterministic additions sort their indices, in many times the memory.
        most_rows = _SLAB_ROWS // (16 if work.histograms and torch.are_deterministic_algorithms_enabled() else 1)
        for batch in _batches(_slabs(items, width, most_rows)):
            results = [defer_move(each, home) for each in _measure(batch, work, dtype, width, most_rows)]
            table = apply(partial(_add_batch, _describe(batch), is_first), table, *results)
            is_first = False
    return table


def _row_length(sizes: list[int], dtype: torch.dtype) -> int:
    """The longest that pads the tensors by no more than a small share of their size."""
    allowed = max(sum(sizes) // 8, 1 << 18)
    width = _LONGEST_ROW_BYTES // dtype.itemsize
    while width > _SHORTEST_ROW and sum(-size % width for size in sizes) > allowed:
        width //= 2
    return width


def _slabs(items: dict[int, Item], width: int, most_rows: int) -> Iterator[_Slab]:
    """A shared slab is at most half full, which leaves room to keep its values beside the scratch memory."""
    shared: _Slab = []
    shared_rows = 0
    for owner, item in items.items():
        for view in cut(item, most_rows * width):
            piece = _Piece(owner, view, -(-view.values.numel() // width))
            if 2 * piece.rows > most_rows:
                yield [piece]
                continue
            if 2 * (shared_rows + piece.rows) > most_rows or len(shared) == _BATCH_PIECES:
                yield shared
                shared = []
                shared_rows = 0
            shared.append(piece)
            shared_rows += piece.rows
    if shared:
        yield shared


def _rows_of(slab: _Slab) -> int:
    return sum(piece.rows for piece in slab)


def _batches(slabs: Iterator[_Slab]) -> Iterator[list[_Slab]]:
    """The slabs whose sums are merged together."""
    batch: list[_Slab] = []
    rows = pieces = 0
    for slab in slabs:
        if rows + _rows_of(slab) > _BATCH_ROWS or pieces + len(slab) > _BATCH_PIECES:
            yield batch
            batch = []
            rows = pieces = 0
        batch.append(slab)
        rows += _rows_of(slab)
        pieces += len(slab)
    yield batch


def _measure(batch: list[_Slab], work: Work, dtype: torch.dtype, width: int, most_rows: int) -> list[Tensor]:
    """The sums of each row, and with histograms the slot counts of each piece."""
    heights = list(map(_rows_of, batch))
    memory = torch.empty(min(2 * max(heights), most_rows), width, dtype=dtype, device=work.device)
    sums = memory.new_zeros(len(Sum), sum(heights))
    limit = zero_limits(work.scale)[dtype]
    counter = kernel.SlotCounter(max(heights), dtype, work.device, work.scale) if work.histograms else None
    counts = memory.new_empty(sum(map(len, batch)) * work.histograms, kernel.SLOTS, dtype=torch.int32)

    def measure_slab(slab: _Slab, own_sums: Tensor, own_counts: Tensor) -> None:
        read = _reader(slab, memory, own_sums[Sum.DROPPED])
        scratch = memory[: _rows_of(slab)]
        kernel.row_sums(read, scratch, limit, own_sums)
        if counter is not None:
            by_piece = counter(read, scratch).split([piece.rows for piece in slab])
            for rows, total in zip(by_piece, own_counts, strict=True):
                torch.sum(rows, 0, dtype=torch.int32, out=total)

    first = 0
    for slab, own_sums in zip(batch, sums.split(heights, 1), strict=True):
        measure_slab(slab, own_sums, counts[first : first + len(slab)])
        first += len(slab)
    return [sums, counts] if work.histograms else [sums]


def _reader(slab: _Slab, memory: Tensor, dropped: Tensor) -> kernel.Read:
    """What gives the slab's values. Each mask's count of flags that are off goes to its first row in `dropped`."""
    rows, width = _rows_of(slab), memory.shape[1]
    values, mask, minus = slab[0].item
    is_whole = mask is None and minus is None and values.numel() == rows * width
    if is_whole and values.dtype == memory.dtype and is_addressable(values):
        return partial(values.view, rows, width)

    # The values stay where there is room for them, and else they share the scratch memory.
    stays = 2 * rows <= len(memory)
    matrix = memory[rows : 2 * rows] if stays else memory[:rows]
    flat = matrix.view(-1)
    steps = []
    row = 0
    for piece in slab:
        values, mask, minus = piece.item
        is_off = None if mask is None else mask.logical_not()
        if is_off is not None:  # `sum` would make a wider copy of its own.
            torch.sum(flat[: is_off.numel()].view(is_off.shape).copy_(is_off).view(-1), 0, out=dropped[row])
        steps.append((flat[row * width :][: values.numel()].view(values.shape), values, minus, is_off))
        row += piece.rows
    padded = flat[slab[0].item.values.numel() :]

    def load() -> Tensor:
        if len(padded):
            padded.fill_(math.nan)
        for place, values, minus, is_off in steps:
            place.copy_(values)
            if minus is not None:
                place.sub_(minus)
            if is_off is not None:
                place.masked_fill_(is_off, math.nan)
        return matrix

    if not stays:
        return load
    load()
    return lambda: matrix


def _describe(batch: list[_Slab]) -> np.ndarray:
    """Each piece's owner, rows, elements, and elements to a flag of its mask. Unlike a batch, it keeps no tensor."""
    described = []
    for slab in batch:
        for piece in slab:
            values, mask, _ = piece.item
            run = 0 if mask is None else values.numel() // mask.numel()
            described.append((piece.owner, piece.rows, values.numel(), run))
    return np.array(described, np.int64).T


def _add_batch(described: np.ndarray, is_first: bool, table: Tensor, sums: Tensor, *counts: Tensor) -> Tensor:
    piece_owners, rows = described[:2]
    owners = piece_owners.repeat(rows)
    order = owners.argsort(kind="stable")
    offsets = owners[order].searchsorted(np.arange(len(table) + 1))
    sizes_and_runs = np.zeros((2, len(owners)), np.int64)
    sizes_and_runs[:, rows.cumsum() - rows] = described[2:]
    arrays = [*sizes_and_runs[:, order], owners[order], offsets, order, piece_owners]
    *layout, by_owner, owners_of_counts = upload(np.concatenate(arrays), table.device).split(list(map(len, arrays)))

    is_sorted = bool((np.diff(piece_owners) >= 0).all())
    moments = kernel.to_summaries((sums if is_sorted else sums.index_select(1, by_owner)).double(), *layout)
    table[:, :WIDTH] = moments if is_first else merge(table[:, :WIDTH], moments)
    if counts:
        kernel.add_to_buckets(table[:, WIDTH:], owners_of_counts, *counts)
    return table
