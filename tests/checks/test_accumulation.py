"""Accumulation that drops micro-batches or weighs targets unequally is named, and other uses of passes aren't."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lit_layerstats.checks.accumulation import Accumulated, MicroBatches
from tests.checks import built
from tests.checks.failures.of_the_targets import Decoder, answers, chains
from tests.checks.held_out import Case, dense
from tests.checks.loops import names, small_llama, trained, under_transformers, watching
from tests.checks.runs import watched

CHECK = "accumulation_mismatch"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def batch():
    return torch.randn(8, 4), torch.randint(3, (8,))


def loss_of(net, inputs, labels):
    return F.cross_entropy(net(inputs), labels)


def loop(update, steps=10):
    net = dense(4, 8, 8, 3)
    with watching(net, CHECK) as (watcher, optimizer):
        for step in range(steps):
            update(net, optimizer, step)
            watcher.step()
    return watcher


def clears_each(net, optimizer, step, *, count, divisor, set_to_none=True):
    for _ in range(count):
        optimizer.zero_grad(set_to_none)
        (loss_of(net, *batch()) / divisor).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()


def steps_on_every_nth(net, optimizer, step, *, count):
    optimizer.zero_grad()
    (loss_of(net, *batch()) / count).backward()
    if (step + 1) % count == 0:
        optimizer.step()


@pytest.mark.parametrize(
    "update",
    [
        partial(clears_each, count=4, divisor=1),
        partial(clears_each, count=2, divisor=2),
        partial(clears_each, count=4, divisor=4, set_to_none=False),
        partial(steps_on_every_nth, count=4),
        partial(steps_on_every_nth, count=8),
    ],
)
def test_gradients_that_are_cleared_for_each_micro_batch_are_named(update):
    (finding,) = loop(update).findings
    assert (finding.name, finding.reference) == (CHECK, update.keywords["count"])


def accumulates(net, optimizer, step):
    optimizer.zero_grad(set_to_none=False)
    for _ in range(4):
        (loss_of(net, *batch()) / 4).backward()
    optimizer.step()


def passes_over_one_batch(net, optimizer, step):
    same = batch()
    for _ in range(2):
        optimizer.zero_grad()
        (loss_of(net, *same) / 2).backward()
    optimizer.step()


def attacks(net, optimizer, step):
    inputs, labels = batch()
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(net, inputs.requires_grad_(), labels).backward()
        inputs = (inputs + 0.1 * inputs.grad.sign()).detach()
    optimizer.zero_grad()
    loss_of(net, inputs, labels).backward()
    optimizer.step()


def skips_batches(net, optimizer, step):
    clears_each(net, optimizer, step, count=[3, 1, 3, 1, 2][step % 5], divisor=1)


def keeps_gradients_aside(net, optimizer, step):
    kept = []
    for _ in range(4):
        optimizer.zero_grad()
        (loss_of(net, *batch()) / 4).backward()
        kept.append([parameter.grad.clamp(-1, 1) for parameter in net.parameters()])
    for parameter, *gradients in zip(net.parameters(), *kept, strict=True):
        parameter.grad = sum(gradients)
    optimizer.step()


@pytest.mark.parametrize("update", [accumulates, passes_over_one_batch, attacks, skips_batches, keeps_gradients_aside])
@pytest.mark.slow
def test_loops_that_clear_gradients_on_purpose_are_silent(update):
    watcher = loop(update)
    assert (watcher.findings, watcher.notes) == ([], {})


class ByHand(Case):
    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(self.net, *batch) / 4)
        if index % 4 == 3:
            optimizer.step()


@pytest.mark.slow
def test_lightnings_manual_optimization_is_followed_across_its_batches():
    case = ByHand(dense(64, 16, 16, 10), size=8)
    case.automatic_optimization = False
    assert names(watched(case, 3)) == [CHECK]


def mean(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def masked_mean(logits, labels):
    counts = labels >= 0
    return (F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none") * counts).sum() / counts.sum()


def mean_of_sequences(logits, labels):
    return (F.cross_entropy(logits.mT, labels, reduction="none").sum(1) / (labels >= 0).sum(1)).mean()


def summed(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="sum")


def pair(long):
    ids = chains(2, 25)
    lengths = torch.tensor([[24], [20]] if long else [[1], [3]])
    return ids[:, :-1], ids[:, 1:].masked_fill(torch.arange(24) >= lengths, -100)


@pytest.mark.parametrize(
    ("loss", "is_finding"), [(mean, True), (masked_mean, True), (mean_of_sequences, False), (summed, False)]
)
def test_a_mean_of_means_that_weighs_targets_tenfold_is_named_unless_it_is_by_sequence(loss, is_finding):
    watcher = trained(Decoder(), loss, [pair(index % 2) for index in range(10)], CHECK, accumulate=2)
    assert [each.value for each in watcher.findings] == [pytest.approx(44 / 4)] * is_finding
    assert watcher.notes == {}


@pytest.mark.slow
def test_a_mild_mean_of_means_is_a_note_and_a_short_last_batch_is_nothing():
    watcher = trained(Decoder(), mean, [answers(1, False, shortest=6) for _ in range(24)], CHECK, accumulate=4)
    assert watcher.findings == []
    assert "about 4 times" in watcher.notes[CHECK]

    batches = [(torch.randn(rows, 4), torch.randint(3, (rows,))) for rows in [32, 2] * 6]
    watcher = trained(dense(4, 8, 8, 3), F.cross_entropy, batches, CHECK, accumulate=2)
    assert (watcher.findings, watcher.notes) == ([], {})


@pytest.mark.slow
@pytest.mark.parametrize("counts_the_step", [True, False])
def test_under_transformers_num_items_in_batch_is_right_and_a_model_without_it_is_named(counts_the_step):
    model = small_llama()
    model.accepts_loss_kwargs = counts_the_step
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(25) > (2 if row % 2 else 24), -100)}
        for row, ids in enumerate(chains(12, 25))
    ]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    callback = under_transformers(model, rows, CHECK, is_shuffled=False, **sizes)
    assert names(callback) == [CHECK] * (not counts_the_step)
    assert callback.notes == {}


def test_a_loop_that_is_known_to_drop_micro_batches_is_named_at_once():
    update = Accumulated(0, 0, keeps_only_the_last=False, is_divided=False, leftover=3, expected=4)
    (finding,) = built.findings_of([built.step(0), built.step(1, results={MicroBatches: update})])
    assert (finding.name, finding.step, finding.scope) == (CHECK, 1, "model")
    assert finding.chart.evidence.rows == (("value", (4, 3)),)
