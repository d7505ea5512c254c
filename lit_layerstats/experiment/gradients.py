"""Averages gradients over ranks, for loops that go around DDP."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lit_layerstats.tensors.shards import is_dtensor

_BUCKET_BYTES = 25 << 20
# What a rank has of a parameter's gradient. Of the ranks' values the greatest holds.
_ABSENT = 0
_DENSE = 1
_SPARSE = 2


@torch.no_grad()
def manual_average_gradients(model: nn.Module, accelerator: Any = None, *, group: Any = None) -> None:
    """Average the gradients over ranks, in a loop that doesn't use DDP.

    Call it on every rank, between `backward()` and `optimizer.step()`. On one process it does nothing. A gradient that
    only some ranks have counts as zero on the others. One that no rank has stays None.

    Args:
        model: The same parameters on every rank.
        accelerator: An Accelerator, Fabric or Trainer, if there is one.
        group: The ranks to average over; by default all.

    Example:
        >>> import torch
        >>> from lit_layerstats.experiment import manual_average_gradients
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([1.0, 2.0])).backward()
        >>> manual_average_gradients(model)
        >>> model.weight.grad
        tensor([[1., 2.]])
    """
    stated = getattr(accelerator, "num_processes", None) or getattr(accelerator, "world_size", None)
    if not (dist.is_available() and dist.is_initialized()):
        if stated not in (None, 1):
            raise RuntimeError(
                f"the accelerator has {stated} processes, but they haven't been started: launch it first"
            )
        return
    world = dist.get_world_size(group)
    parameters = list(model.parameters())
    if world <= 1 or not parameters or (stated == 1 and group is None):
        return
    if any(is_dtensor(p) or hasattr(p, "_fsdp_flattened") for p in parameters):
        raise ValueError("this model is sharded, and its wrapper reduces its gradients: drop manual_average_gradients")
    flags = torch.tensor([_kind_of(p) for p in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    kinds = dict(zip(parameters, flags.tolist(), strict=True))
    for bucket in _buckets([p for p in parameters if kinds[p] != _ABSENT]):
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in bucket])
        dist.all_reduce(flat.div_(world), group=group)  # Dividing first keeps half precision from overflowing.
        for parameter, mean in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            if kinds[parameter] == _SPARSE:
                parameter.grad = mean.view_as(parameter).to_sparse(1)
            else:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(mean.view_as(parameter))


def _buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    for kind in dict.fromkeys((p.device, p.dtype) for p in parameters):
        bucket: list[nn.Parameter] = []
        size = 0
        for parameter in (p for p in parameters if (p.device, p.dtype) == kind):
            if bucket and size + parameter.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket = []
                size = 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket


def _kind_of(parameter: nn.Parameter) -> int:
    if parameter.grad is None:
        return _ABSENT
    return _SPARSE if parameter.grad.is_sparse else _DENSE
