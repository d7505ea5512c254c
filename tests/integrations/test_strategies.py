"""Real processes against the same global batch on one process."""

from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.data import DataLoader

from lit_layerstats.stats.parameters import Grad
from lit_layerstats.tensors.shards import collective_device
from tests.models import (
    Block,
    InTurns,
    Task,
    assert_same_steps,
    examples,
    full_monitor,
    loader,
    logged,
    monitor,
    trainer,
    with_warnings,
)
from tests.ranks import run_on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


class CpuFsdp(FSDPStrategy):
    """Lightning's own passes a device index, and refuses a CPU only if the class is exactly its own."""

    def _setup_model(self, model):
        options = {"sharding_strategy": self.sharding_strategy, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, **options, **self.kwargs)


def fsdp1(kind, **options):
    if kind == "HYBRID_SHARD":
        options["device_mesh"] = dist.device_mesh.init_device_mesh("cpu", (2, 2))
    return CpuFsdp(sharding_strategy=kind, auto_wrap_policy={Block}, **options)


class Parallel(Task):
    def __init__(self, *, sequence=False):
        super().__init__()
        self.sequence = sequence

    def configure_model(self):
        tensor, data = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        plan = {"layers.*.mlp.up": ColwiseParallel(), "layers.*.mlp.down": RowwiseParallel()}
        if self.sequence:
            plan = {
                "embed": ColwiseParallel(output_layouts=Shard(1)),
                "layers.*.norm": SequenceParallel(),
                "layers.*.mlp.up": ColwiseParallel(input_layouts=Shard(1)),
                "layers.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
                "norm": SequenceParallel(),
                "head": PrepareModuleInput(
                    input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
                ),
            }
        if tensor.size() > 1:
            parallelize_module(self.net, tensor, plan)
        if data.size() > 1:
            for module in (*self.net.layers, self.net):
                fully_shard(module, mesh=data)


def zero_redundancy(parameters):
    return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, lr=1e-3, eps=1e-3)


CASES = {
    "ddp": (2, Task, lambda: "ddp"),
    "ddp with sharded optimizer state": (2, partial(Task, zero_redundancy), lambda: "ddp"),
    "fsdp1 full": (4, Task, partial(fsdp1, "FULL_SHARD")),
    "fsdp1 gradients only": (2, Task, partial(fsdp1, "SHARD_GRAD_OP")),
    "fsdp1 hybrid": (4, Task, partial(fsdp1, "HYBRID_SHARD")),
    "fsdp1 no shard": (2, Task, partial(fsdp1, "NO_SHARD")),
    "fsdp2": (4, Parallel, partial(ModelParallelStrategy, 4, 1)),
    "tensor parallel": (2, Parallel, partial(ModelParallelStrategy, 1, 2)),
    "sequence parallel": (2, partial(Parallel, sequence=True), partial(ModelParallelStrategy, 1, 2)),
    "2-d mesh": (4, Parallel, partial(ModelParallelStrategy, 2, 2)),
}


def fit_case(name, accumulation):
    world, make_task, make_strategy = CASES[name]
    strategy = make_strategy()
    data_ranks = getattr(strategy, "_data_parallel_size", world)
    options = {"strategy": strategy, "devices": world, "accumulate_grad_batches": accumulation}
    return logged(make_task(), loader(8 // data_ranks // accumulation, replicas=world // data_ranks), **options)


@cache
def on_one_process():
    return logged(Task(), loader())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_every_strategy_gives_the_values_of_one_process(name, accumulation):
    for steps in run_on_ranks(fit_case, CASES[name][0], name, accumulation):
        assert_same_steps(steps, on_one_process(), rel=1e-3)


def fit_with_histograms(**options):
    size = 8 // options.get("devices", 1)
    return logged(
        Task(), loader(size), full_monitor(histograms=True, sources=["weight", "act"]), max_steps=1, **options
    )


def test_histograms_merge_over_ranks():
    for steps in run_on_ranks(partial(fit_with_histograms, strategy="ddp", devices=2), 2):
        assert_same_steps(steps, fit_with_histograms(), rel=1e-3)


def test_ddp_spawn_hands_the_results_back():
    watcher = full_monitor()
    fit = trainer(watcher, strategy="ddp_spawn", devices=2)
    fit.fit(Task(), loader(4))
    assert fit.callback_metrics["model/grad/norm_l2"] == watcher.latest["model/grad/norm_l2"]
    assert_same_steps({2: watcher.latest}, {2: on_one_process()[2]}, rel=1e-3)


class Routed(Task):
    """An example goes through layer 1 only if it comes from an even place in the data."""

    def training_step(self, batch):
        x = self.net.layers[0](self.net.embed(batch["input_ids"]))
        x = self.net.layers[1](x) if batch["index"][0] % 2 == 0 else x
        return self.net.head(self.net.norm(self.net.layers[2](x))).square().mean()


def fit_routed(devices):
    data = DataLoader([example | {"index": index} for index, example in enumerate(examples())], sampler=InTurns(32, 1))
    if devices == 2:
        return logged(Routed(), data, strategy=DDPStrategy(find_unused_parameters=True), devices=2)
    return logged(Routed(), data, accumulate_grad_batches=2)


def test_ranks_may_run_different_layers():
    for steps in run_on_ranks(fit_routed, 2, 2):
        assert_same_steps(steps, fit_routed(1), rel=1e-3)


def count_collectives():
    counts = []
    for callbacks in ([], [full_monitor(checks=False, histograms=True, history=True)]):
        before = dist.group.WORLD._get_sequence_number_for_group()
        trainer(*callbacks, strategy="ddp", devices=2, max_steps=9, log_every_n_steps=4).fit(Task(), loader(4))
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts[1] - counts[0]


def test_a_sampled_step_costs_two_collectives_and_the_others_none():
    assert run_on_ranks(count_collectives, 2) == [4, 4]


def fit_failing_on_one_rank():
    read = (lambda *args: 1 / 0) if dist.get_rank() else Grad.read_gradients
    with mock.patch.object(Grad, "read_gradients", read):
        return with_warnings(lambda: logged(Task(), loader(4), monitor(), strategy="ddp", devices=2))


def test_a_failure_on_one_rank_neither_stops_nor_hangs_training():
    for steps, said in run_on_ranks(fit_failing_on_one_rank, 2):
        assert [("model/rms" in values, "model/grad/rms" in values) for values in steps.values()] == [(True, False)] * 3
        assert len(said) == 1


def fit_flat():
    strategy = fsdp1("FULL_SHARD", use_orig_params=False)
    return with_warnings(lambda: logged(Task(), loader(4), monitor(), strategy=strategy, devices=2))


def test_flat_fsdp_parameters_get_one_warning_and_no_numbers():
    steps, said = run_on_ranks(fit_flat, 2)[0]
    assert ["use_orig_params=True" in message for message in said] == [True]
    assert not any(steps.values())


def fit_attaching(ranks, step):
    class Attaching(Task):
        def training_step(self, batch):
            if self.global_rank in ranks and self.global_step == step:
                self.judge = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.ReLU()).requires_grad_(False)
            return super().training_step(batch)

    steps, said = with_warnings(lambda: logged(Attaching(), loader(4), strategy="ddp", devices=2, max_steps=5))
    return [values["model/size"] - steps[0]["model/size"] for values in steps.values()], said


@pytest.mark.parametrize("step", [0, 1])
def test_a_module_that_one_rank_attaches_is_left_out_with_one_warning(step):
    (sizes, said), (others, _) = run_on_ranks(fit_attaching, 2, [0], step)
    assert sizes == others == [0] * 5
    assert ["not all ranks have" in message and "judge.0" in message for message in said] == [True]


def test_a_module_that_all_ranks_attach_counts_once_they_have_agreed():
    assert run_on_ranks(fit_attaching, 2, [0, 1], 1) == [([0, 0, 0, 30, 30], [])] * 2


@pytest.mark.parametrize(
    ("backends", "preferred", "expected"),
    [("cuda:nccl", "cpu", "cuda"), ("cpu:gloo,cuda:nccl", "cpu", "cpu"), ("cpu:gloo,cuda:gloo", "mps", "cpu")],
)
def test_collectives_use_a_device_that_the_group_has_a_back_end_for(backends, preferred, expected, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    assert collective_device(None, torch.device(preferred)).type == expected
