"""The metrics give their results where Lightning and NCCL need them, and the functions give theirs on the CPU."""

import pytest
import torch
import torchmetrics

from lit_layerstats import (
    BatchStats,
    HiddenLayerStats,
    TensorStats,
    analyze_batch,
    compute_layer_metrics,
    compute_tensor_stats,
)
from tests.device.standin import counting
from tests.models import Net, Task, loader, trainer

BATCH = {"input_ids": torch.tensor([[5, 6, 7], [8, 0, 0]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}
# Each metric, what it is given on a device, and a key with its value.
METRICS = {
    "tensor": (TensorStats, lambda device: torch.tensor([3.0, -4.0], device=device), "norm_l2", 5),
    "layers": (HiddenLayerStats, lambda device: Net().to(device), "embedding/size", 99),
    "batch": (BatchStats, lambda device: {key: value.to(device) for key, value in BATCH.items()}, "tokens", 4),
}


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("is_given_the_cpus", [False, True])
def test_results_are_on_the_metrics_device(device, name, is_given_the_cpus):
    kind, make, key, expected = METRICS[name]
    metric = kind().to(device)
    given = make("cpu" if is_given_the_cpus else device)
    for results in (metric(given), metric.compute()):
        assert {value.device.type for value in results.values()} == {device}
        assert results[key].item() == pytest.approx(expected)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("name", METRICS)
def test_all_that_a_metric_syncs_is_on_its_device_even_if_its_data_is_not(name):
    kind, make, *_ = METRICS[name]
    sent = []

    def gather(state, group=None):
        sent.append(state.device)
        return [state, state]

    metric = kind(dist_sync_fn=gather, distributed_available_fn=lambda: True).to("cuda:1")
    metric.update(make("cpu"))
    metric.compute()
    assert set(sent) == {torch.device("cuda:1")}


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("name", METRICS)
def test_an_update_never_waits_for_the_device(name):
    kind, make, *_ = METRICS[name]
    metric, given = kind().to("cuda"), make("cuda")
    with counting() as counts:
        metric.update(given)
        metric.update(given)
    assert counts.syncs == []


def test_lightning_logs_a_dict_a_key_and_a_collection(device):
    class Logging(Task):
        def __init__(self):
            super().__init__()
            self.stats = TensorStats()
            self.std = TensorStats()["std"]
            self.collection = torchmetrics.MetricCollection({"counts": BatchStats()})

        def training_step(self, batch):
            x = torch.tensor([1.0, 3.0], device=self.device)
            self.log_dict(self.stats(x), sync_dist=True)
            self.log_dict(self.collection(batch), sync_dist=True)
            self.std(x)
            self.log("composed", self.std, on_epoch=True)
            return super().training_step(batch)

    fit = trainer(accelerator=device, max_steps=2)
    fit.fit(Logging(), loader())
    found = {key: fit.callback_metrics[key].item() for key in ("mean", "sequences", "composed_step", "composed_epoch")}
    std = torch.tensor([1.0, 3.0, 1.0, 3.0]).std().item()
    assert found == pytest.approx({"mean": 2, "sequences": 16, "composed_step": std, "composed_epoch": std})


def test_the_functions_give_float64_on_the_cpu(device):
    net = Net()
    norm = torch.cat([parameter.flatten() for parameter in net.parameters()]).double().norm().item()
    of_layers = compute_layer_metrics(net.to(device))["model/norm_l2"]
    of_a_tensor = compute_tensor_stats(torch.tensor([3.0, 9.0, -4.0], device=device), torch.tensor([1, 0, 1]))[
        "norm_l2"
    ]
    assert {(value.device.type, value.dtype) for value in (of_layers, of_a_tensor)} == {("cpu", torch.float64)}
    assert (of_layers.item(), of_a_tensor.item()) == pytest.approx((norm, 5))


def test_a_batch_on_a_device_is_analysed_as_on_the_cpu(device):
    batch = BATCH | {"labels": torch.full((2, 3), -100)}
    report = analyze_batch({key: value.to(device) for key, value in batch.items()})
    assert not report.ok
    assert report.problems == analyze_batch(batch).problems
