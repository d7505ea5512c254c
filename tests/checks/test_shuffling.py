"""Batches that come sorted by label are `unshuffled_data`, and other orders are silent."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_layerstats.checks.loss_terms import Kind
from lit_layerstats.checks.repetition import Batches, BatchFingerprints, Feeding
from lit_layerstats.checks.target_samples import SampledTargets, Targets, TermSample
from lit_layerstats.tensors.loaders import LoaderSettings
from tests.checks import built
from tests.checks.held_out import dense
from tests.checks.loops import names, only, trained, under_transformers

SAMPLED = [*range(10), 49, 99, 149, 199, 249]


def found(labels, classes, size=16, *, knows_epochs=True, is_shuffled=None, ranks=1, knows_length=True):
    """The steps of the findings in epochs over `labels`, of which each rank reads its own stretch."""
    steps = []
    for number in SAMPLED:
        terms = []
        for rank, own in enumerate(np.array_split(np.asarray(labels, float), ranks)):
            length = -(-len(own) // size)
            epoch, index = divmod(number, length)
            batch = own[index * size : (index + 1) * size]
            facts = {"rank": rank, "is_by_row": True, "has_own_outputs": True}
            terms.append(TermSample(Kind.CLASSES, classes, len(batch), batch, batch.min(), batch.max(), **facts))
        results = {Targets: SampledTargets(tuple(terms), is_shuffled)}
        if knows_length:
            results[BatchFingerprints] = Batches([], Feeding(batches=1, epoch_length=length), LoaderSettings())
        steps.append(built.step(number, results=results))
        if knows_epochs:
            steps[-1].scalars.epoch[:] = epoch
            steps[-1].scalars.batch_idx[:] = index
    return [step for _, step, _ in built.found(steps, checks=only("unshuffled_data")["checks"])]


def generator():
    return np.random.default_rng(0)


@pytest.mark.parametrize("knows_epochs", [True, False])
@pytest.mark.parametrize(
    ("labels", "classes", "latest"),
    [
        (np.arange(4000) // 400, 10, 49),
        (np.arange(2400) // 1200, 2, 149),
        (np.arange(150) // 50, 3, 9),
        (np.arange(64) // 32, 2, 9),
        (np.arange(5000) // 10, 500, 9),
        (np.arange(600) // 60, 10, 9),
        (np.repeat([3, 0, 4, 1, 2], 500), 5, 99),
    ],
)
def test_sorted_labels_are_named_with_many_or_few_classes_and_short_epochs(labels, classes, latest, knows_epochs):
    (step,) = found(labels, classes, knows_epochs=knows_epochs)
    assert step <= latest


ORDERS = {
    "shuffled": (generator().integers(10, size=4000), 10, 16),
    "batches of one": (generator().integers(2, size=4000), 2, 1),
    "batches of two": (generator().integers(2, size=4000), 2, 2),
    "a constant target": (np.zeros(4000), 5, 16),
    "a rare class": (generator().random(8000) < 0.002, 2, 16),
    "task after task": (np.arange(4000) // 800 * 2 + generator().integers(2, size=4000), 10, 16),
    "episodes": (np.arange(4000) // 4 % 4, 5, 16),
    "one sorted batch": (np.arange(50) // 5, 12, 50),
    "four examples each of four identities": (np.repeat(generator().permutation(1000), 4), 1000, 16),
    "a class for each batch": (np.repeat(generator().permutation(250), 16), 250, 16),
    "classes in turn": (np.arange(4000) % 1000, 1000, 16),
    "a time series of regimes": (np.repeat(generator().integers(3, size=200), generator().integers(5, 50, 200)), 3, 16),
    "a long series whose classes go round": (np.arange(40_000) // 500 % 5, 5, 16),
}


@pytest.mark.parametrize("knows_epochs", [True, False])
@pytest.mark.parametrize("name", ORDERS)
def test_other_orders_are_silent(name, knows_epochs):
    assert found(*ORDERS[name], knows_epochs=knows_epochs) == []


def test_a_short_sorted_stream_is_named_when_it_has_ended():
    assert found(np.arange(4000) // 1000, 4, knows_length=False) == [249]


def test_a_sampler_that_shuffles_clears_the_order():
    assert found(np.arange(4000) // 400, 10, is_shuffled=True) == []


def test_ranks_that_have_a_class_each_are_silent_and_ranks_that_read_sorted_stretches_are_not():
    assert found(np.arange(4000) // 2000, 2, ranks=2) == []
    assert found(np.arange(8000) // 800, 10, ranks=2) == [99]


@pytest.mark.slow
def test_in_a_plain_loop_it_is_the_only_finding_although_the_loss_leaps_before_it_is_sure():
    torch.manual_seed(0)
    labels = (torch.arange(2560) >= 640).float()[:, None]
    batches = zip((torch.randn(2560, 4) + labels).split(16), labels.split(16), strict=True)
    checks = ("unshuffled_data", "loss_spike", "loss_diverged", "gradient_spike", "bad_targets")
    options = {"every_n_train_steps": 50, "sources": ["act", "grad"]}
    watcher = trained(dense(4, 16, 16, 1), F.binary_cross_entropy_with_logits, batches, *checks, **options)
    assert names(watcher) == ["unshuffled_data"]


@pytest.mark.slow
@pytest.mark.parametrize(("is_sorted", "has_loader"), [(False, True), (False, False), (True, True), (True, False)])
def test_a_time_series_with_long_runs_is_a_note_and_its_rows_sorted_by_label_are_a_finding(is_sorted, has_loader):
    torch.manual_seed(0)
    labels = torch.tensor([0, 2, 0, 1, 4, 3, 1, 2, 4, 3, 2, 4, 0, 3, 1]).repeat_interleave(14 * 16)
    labels = labels.sort().values if is_sorted else labels
    inputs = torch.randn(len(labels), 5) + 2 * F.one_hot(labels)
    loader = DataLoader(TensorDataset(inputs, labels), 16)
    batches = iter(loader) if has_loader else zip(inputs.split(16), labels.split(16), strict=True)
    checks = ("unshuffled_data", "loss_spike", "loss_diverged", "gradient_spike")
    watcher = trained(dense(5, 16, 16, 5), F.cross_entropy, batches, *checks, sources=["act", "grad"])
    assert names(watcher) == ["unshuffled_data"] * is_sorted
    if is_sorted and has_loader:  # Its length shows, although it was begun before the watcher was made.
        assert watcher.findings[0].step == 49
    assert ("time series" in watcher.notes.get("unshuffled_data", "")) == (not is_sorted)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = dense(4, 8, 8, 3)

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [True, False])
def test_under_transformers_it_names_a_loader_that_reads_in_order(is_shuffled):
    rows = [{"x": torch.randn(4), "labels": row // 25} for row in range(75)]
    callback = under_transformers(Classifier(), rows, "unshuffled_data", is_shuffled=is_shuffled)
    assert ["its stored order" in each.message for each in callback.findings] == [True] * (not is_shuffled)
