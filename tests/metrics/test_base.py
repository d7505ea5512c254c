import copy
import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torchmetrics
from torch import nn

from lit_layerstats import Metric, get_all_metrics
from tests.ranks import run_on_ranks


class Total(Metric):
    def reset(self):
        self.register_state("total", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, value):
        self.total += value

    def compute(self):
        return self.total


class Unreduced(Metric):
    def __init__(self):
        super().__init__()
        self.register_state("lonely", torch.zeros(()))

    def update(self):
        self.lonely += 1

    def compute(self):
        return self.lonely


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.metric = nn.Linear(2, 2), Total()
        self.register_buffer("ordinary", torch.zeros(1))

    def forward(self, value):
        self.metric.update(value)
        return self.linear(torch.ones(2)).sum()


def test_a_state_is_a_buffer_that_checkpoints_leave_out():
    parent = Parent()
    assert isinstance(parent.metric, torchmetrics.Metric)
    assert dict(parent.metric.named_buffers()) == {"total": 0}
    assert parent.get_buffer("metric.total") is parent.metric.total
    assert "metric.total" not in parent.state_dict()


def test_a_persistent_state_is_saved_and_loaded():
    saved, loaded = Total(), Total()
    for metric in (saved, loaded):
        metric.register_state("kept", torch.zeros(()), persistent=True, dist_reduce_fx="sum")
    saved.kept += 4
    loaded.load_state_dict(saved.state_dict())
    assert loaded.kept == 4


def test_calling_gives_the_running_value_and_counts_updates():
    metric = Total()
    assert [float(metric(value)) for value in (1, 2, 4)] == [1, 3, 7]
    assert (metric.num_updates, float(metric)) == (3, 7)
    metric.reset()
    assert (metric.num_updates, metric.total) == (0, 0)


def test_without_cumulative_calling_gives_the_batch_its_own_value():
    metric = Total(cumulative=False)
    assert [float(metric(value)) for value in (1, 2, 4)] == [1, 2, 4]
    assert (metric.num_updates, float(metric)) == (3, 7)


def test_compute_is_cached_until_the_next_update():
    metric = Total()
    metric.update(1)
    first = metric.compute()
    assert metric.compute() is first
    metric.update(1)
    assert (first, metric.compute()) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_of_the_parent_leaves_the_state_alone(dtype):
    parent = Parent().to(dtype)
    for _ in range(5000):
        parent.metric.update(1)
    assert (parent.ordinary.dtype, float(parent.metric)) == (dtype, 5000)


def test_training_goes_on_after_a_reset_in_inference_mode():
    metric = Total()
    with torch.inference_mode():
        metric.update(5)
        metric.reset()
    assert metric(1) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_its_own_protected_state(duplicate):
    parent = Parent()
    parent.metric.update(2)
    other = duplicate(parent).half()
    other.metric.update(1)
    assert (float(parent.metric), float(other.metric), other.metric.total.dtype) == (2, 3, torch.float32)


def test_a_state_sent_to_a_spawned_process_is_not_shared_with_it():
    metric = Total()
    ForkingPickler.loads(ForkingPickler.dumps(metric)).update(1)
    assert metric.total == 0


def test_the_registry_numbers_repeats_and_keeps_nothing_alive():
    def ours():
        return [name for name, _ in get_all_metrics() if name.startswith("registry")]

    metrics = [Total("registry"), Total("registry"), Total("registry-other")]
    assert ours() == ["registry.0", "registry.1", "registry-other"]
    del metrics[1:]
    gc.collect()
    assert ours() == ["registry"]


def add_under_ddp():
    parent = Parent()
    wrapped = nn.parallel.DistributedDataParallel(parent)
    for _ in range(3):
        wrapped([1, 10][torch.distributed.get_rank()]).backward()
    lonely = Unreduced()
    lonely.update()
    with pytest.raises(RuntimeError, match="'lonely'"):
        lonely.compute()
    return float(parent.metric(0)), float(parent.metric)


@pytest.mark.xdist_group("ranks")
def test_ddp_leaves_each_ranks_state_alone_and_compute_syncs():
    assert run_on_ranks(add_under_ddp, 2) == [(3, 33), (30, 33)]
