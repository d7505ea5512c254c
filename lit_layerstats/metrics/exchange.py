"""Merges a step's readings over ranks in one collective, and brings readings to the host in one copy.

The collective is a sum of 64-bit integers. Marks and bucket counts are meant to add up. A summary's floats travel as
their bits, each rank's in a place of its own where the other ranks send zeros, so they arrive unchanged.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lit_layerstats.sources.base import Plan, Readings
from lit_layerstats.sources.optim import Optim
from lit_layerstats.sources.sampler import SOURCE_TYPES
from lit_layerstats.summary import WIDTH, Column, empty, merge_stack

StepReadings = Mapping[str, Readings]


def merge_over_ranks(readings: StepReadings, plan: Plan, add_up: Callable[[Tensor], object]) -> None:
    """Replace this rank's readings by those of all ranks. `add_up` sums a tensor over them in place."""
    ranks = plan.ranks
    tables, marks = [], []
    for name, source in readings.items():
        # Only rank 0 counts what every rank holds whole, so that needs one place, however many ranks there are.
        is_spread = plan.is_sharded or SOURCE_TYPES[name].follows_data or name == Optim.name
        replicas = ranks.tensor_parallel_size if SOURCE_TYPES[name].follows_data else 1
        tables += [(source.tables, key, ranks.world_size if is_spread else 1, replicas) for key in source.tables]
        marks += [(source.marks, key) for key in source.marks]
    lengths = []
    for holder, key, places, _ in tables:
        lengths += [places * len(holder[key]) * WIDTH, holder[key][:, WIDTH:].numel()]
    # Two 32-bit marks share an integer: their sums are too small to carry.
    lengths += [(len(holder[key]) + 1) // 2 for holder, key in marks]
    buffer = torch.zeros(sum(lengths), dtype=torch.int64, device=plan.device)
    parts = buffer.split(lengths)
    moments = [
        part.view(torch.float64).view(entry[2], -1, WIDTH) for entry, part in zip(tables, parts[::2], strict=False)
    ]
    buckets, counts = parts[1 : 2 * len(tables) : 2], [part.view(torch.int32) for part in parts[2 * len(tables) :]]

    for (holder, key, places, _), stack, bucket_counts in zip(tables, moments, buckets, strict=True):
        if ranks.rank < places:
            stack[ranks.rank] = holder[key][:, :WIDTH]
        bucket_counts.copy_(holder[key][:, WIDTH:].flatten())
    for (holder, key), part in zip(marks, counts, strict=True):
        part[: len(holder[key])] = holder[key]

    add_up(buffer)

    for (holder, key, _, replicas), stack, bucket_counts in zip(tables, moments, buckets, strict=True):
        merged = merge_stack(_without_replicas(stack, replicas))
        if bucket_counts.numel():
            share = merged[:, Column.SIZE] / stack[..., Column.SIZE].sum(0).clamp(min=1)
            merged = torch.cat([merged, (bucket_counts.view(len(merged), -1) * share[:, None]).round_()], 1)
        holder[key] = merged
    for (holder, key), part in zip(marks, counts, strict=True):
        holder[key] = part[: len(holder[key])].clone()


def _without_replicas(stack: Tensor, replicas: int) -> Tensor:
    """Tensor-parallel ranks hold either copies of an output or parts of it, and a plain tensor doesn't say which."""
    if replicas == 1:
        return stack
    groups = stack.view(-1, replicas, *stack.shape[1:])
    is_copy = groups.isclose(groups[:, :1], rtol=1e-9, atol=0).all(-1, keepdim=True).all(1, keepdim=True)
    others = torch.where(is_copy, empty(1, device=stack.device), groups[:, 1:])
    return torch.cat([groups[:, :1], others], 1).flatten(0, 1)


def move_to_host(steps: Sequence[StepReadings]) -> None:
    """The one point at which the host waits for the device."""
    slots = [
        (holder, key)
        for readings in steps
        for source in readings.values()
        for holder in (source.tables, source.marks)
        for key, value in holder.items()
        if not value.is_cpu
    ]
    if slots:
        joined = torch.cat([holder[key].flatten().double() for holder, key in slots]).cpu()
        for (holder, key), part in zip(
            slots, joined.split([holder[key].numel() for holder, key in slots]), strict=True
        ):
            holder[key] = part.view(holder[key].shape)


def size_in_bytes(readings: StepReadings) -> int:
    return sum(
        value.nbytes for source in readings.values() for value in (*source.tables.values(), *source.marks.values())
    )
