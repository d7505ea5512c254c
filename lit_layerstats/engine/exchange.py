"""Merges a step's channels over the ranks in two collectives, and brings channels to the host in one copy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lit_layerstats.engine.planning import Crew
from lit_layerstats.sources.channel import Buffer, Channel, Merge
from lit_layerstats.sources.shards import collective_device
from lit_layerstats.summary import BUCKETS, WIDTH, empty, merge, reductions
from lit_layerstats.summary.table import move, upload

Values = dict[Channel, Buffer]


class RankMerge:
    """One sample's merge over the ranks. `summary.reductions` explains its two collectives.

    It owns those that this rank has yet to join. Their sizes follow from the plan, so a rank that fails at any point
    can still `give_up` without leaving the others waiting. The last number of the sum counts the ranks that did.
    """

    def __init__(self, crew: Crew, trail_lengths: Sequence[int], *, histograms: bool, is_probe: bool) -> None:
        self._crew = crew
        self._histograms = histograms
        self._lengths = dict(zip(crew.trail, trail_lengths, strict=True))
        sources = [source for source in crew.sources if is_probe or not source.waits_for_probe]
        channels = [crew.failures, crew.has_changed, crew.is_unfinished, *crew.trail]
        channels += [channel for source in sources for channel in source.channels]
        self._channels = {how: [channel for channel in channels if channel.merge is how] for how in Merge}
        self._channels[Merge.SUM].append(crew.is_lost)
        # Tensor-parallel ranks hold either copies of an output or parts of it, and a plain tensor doesn't say which. So
        # each group's first rank sends its tables apart from the others, and a checksum tells afterwards.
        is_split = crew.plan.ranks.tensor_parallel_size > 1
        self._doubled = {c for source in sources if source.follows_data and is_split for c in source.channels}
        self._to_join = self._sizes()

    def _sizes(self) -> dict[Merge, int]:
        """Of the two collectives, in their order."""
        sizes = {
            how: sum(self._lengths.get(channel, channel.rows) for channel in self._channels[how])
            for how in (Merge.MAX, Merge.SUM)
        }
        for channel in self._channels[Merge.SUMMARIES]:
            is_doubled = channel in self._doubled
            rows = channel.rows * (1 + is_doubled)
            buckets = BUCKETS if self._histograms and channel.has_histograms else 0
            sizes[Merge.MAX] += rows * reductions.EXTREMES
            sizes[Merge.SUM] += rows * (reductions.SUMS + buckets) + channel.rows * is_doubled
        return sizes

    def all_reduce(self, buffer: Tensor, how: Merge) -> Tensor:
        if len(buffer) != self._to_join[how]:
            raise ValueError(f"this rank has {len(buffer)} numbers to merge, and the others {self._to_join[how]}")
        sent = move(buffer, collective_device(None, buffer.device))
        del self._to_join[how]
        dist.all_reduce(sent, dist.ReduceOp.MAX if how is Merge.MAX else dist.ReduceOp.SUM)
        return move(sent, buffer.device)

    def give_up(self) -> Values:
        """Join what is left of the merge. It tells every rank to drop the sample."""
        device = collective_device(None, self._crew.plan.device)
        for how, size in list(self._to_join.items()):
            self.all_reduce(torch.ones(size, dtype=torch.float64, device=device), how)
        return {self._crew.is_lost: np.ones(1)}

    def merged(self, values: Mapping[Channel, Buffer]) -> Values:
        """Every channel of the crew, as all ranks together have it."""
        device, ranks = self._crew.plan.device, self._crew.plan.ranks
        summaries = self._channels[Merge.SUMMARIES]
        is_first = ranks.rank % ranks.tensor_parallel_size == 0

        def blank(channel: Channel) -> Tensor:
            return empty(channel.rows, histograms=self._histograms and channel.has_histograms, device=device)

        tables, checksums = [], []
        for channel in summaries:
            table = torch.as_tensor(values[channel]) if channel in values else blank(channel)
            table = table if channel.has_histograms else table[:, :WIDTH]
            tables += [table] if channel not in self._doubled else [table, blank(channel)][:: 1 if is_first else -1]
            if channel in self._doubled:
                checksums.append(_checksum(table) * (ranks.tensor_parallel_size - 1 if is_first else -1))
        moments = torch.cat([table[:, :WIDTH] for table in tables]) if tables else empty(0, device=device)
        buckets = [table[:, WIDTH:] for table in tables if table.shape[1] > WIDTH]

        def send(parts: list[Tensor], how: Merge) -> list[Tensor]:
            plain = self._channels[how]
            parts = [*parts, *(_on_device(values.get(channel, channel.blank()), device) for channel in plain)]
            joined = self.all_reduce(torch.cat([part.flatten() for part in parts]), how)
            flat = joined.split([part.numel() for part in parts])
            pieces = [piece.view(part.shape) for piece, part in zip(flat, parts, strict=True)]
            merged.update(zip(plain, pieces[len(parts) - len(plain) :], strict=True))
            return pieces

        merged: Values = {}
        extremes = send([reductions.extremes_of(moments)], Merge.MAX)[0]
        totals, *others = send([reductions.sums_of(moments, extremes), *buckets, *checksums], Merge.SUM)
        counts, differences = iter(others), iter(others[len(buckets) :])
        pooled = (
            torch.cat([table, next(counts)], 1) if own.shape[1] == WIDTH + BUCKETS else table
            for table, own in zip(
                reductions.table_from(totals, extremes).split(list(map(len, tables))), tables, strict=True
            )
        )
        for channel in summaries:
            merged[channel] = table = next(pooled)
            if channel in self._doubled:
                merged[channel] = torch.where(next(differences)[:, None] == 0, table, merge(table, next(pooled)))
        return merged


def _checksum(table: Tensor) -> Tensor:
    """A whole number for each row, small enough to add up exactly over any number of ranks."""
    halves = table[:, :WIDTH].contiguous().view(torch.int32).long()
    weights = torch.arange(1, 2 * WIDTH + 1, device=table.device) * 40503
    return ((halves * weights).sum(1) % 2_147_483_647).double()


def _on_device(numbers: Buffer, device: torch.device) -> Tensor:
    return move(numbers, device).double() if isinstance(numbers, Tensor) else upload(numbers, device, torch.float64)


def move_to_host(steps: Sequence[Values]) -> None:
    """Replace each tensor by an array. This is the one point at which the host waits for the device."""
    slots = [(values, channel, v) for values in steps for channel, v in values.items() if isinstance(v, Tensor)]
    # A model may have moved to another device between two steps.
    for device in {tensor.device for _, _, tensor in slots}:
        chosen = [slot for slot in slots if slot[2].device == device]
        # They are cast first, since `cat` would copy tensors of mixed types with a launch for each.
        joined = torch.cat([tensor.reshape(-1).double() for _, _, tensor in chosen]).cpu().numpy()
        parts = np.split(joined, np.cumsum([tensor.numel() for _, _, tensor in chosen]))
        for (values, channel, tensor), part in zip(chosen, parts, strict=False):
            values[channel] = part.reshape(tensor.shape)
