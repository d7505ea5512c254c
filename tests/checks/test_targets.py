"""Targets from which nothing can be learnt are `bad_targets`, and what only looks like them is silent."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.checks.failures.of_the_targets import VOCABULARY, Decoder, chains, token_loss
from tests.checks.held_out import Case, dense
from tests.checks.loops import names, only, small_llama, trained, under_transformers, watching
from tests.checks.runs import watched
from tests.ranks import run_on_ranks

bce = F.binary_cross_entropy_with_logits
slow = pytest.mark.slow
CHECKS = ("bad_targets", "nonfinite")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(loss, draw, *, outputs=1, ending=nn.Identity, steps=4, rows=32, **options):
    net = nn.Sequential(*dense(4, 16, 16, outputs), ending())
    return trained(net, loss, [(torch.randn(rows, 4), draw(rows)) for _ in range(steps)], *CHECKS, **options)


def coins(rows):
    return torch.randint(2, (rows, 1)).float()


def normal(rows, width=1):
    return torch.randn(rows, width)


def with_missing(marker):
    return lambda rows: (15 + 5 * normal(rows)).index_fill(0, torch.tensor([3, 7]), marker)


def by_hand(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def masked(loss, marker):
    return lambda outputs, targets: (loss(outputs, targets, reduction="none") * (targets != marker)).mean()


def kl(outputs, targets):
    return F.kl_div(outputs.log_softmax(1), targets, reduction="batchmean")


FAULTS = {
    "masks of 0 and 255": ("by 255", bce, lambda rows: 255 * coins(rows), {}),
    "labels of -1 and 1": ("from -1 to 1", bce, lambda rows: 2 * coins(rows) - 1, {}),
    "labels of 1 and 2": ("from 1 to 2", bce, lambda rows: 1 + coins(rows), {}),
    "logits as soft labels": ("no probabilities", F.cross_entropy, partial(normal, width=5), {"outputs": 5}),
    "percentages": ("sums to 100", kl, lambda rows: 100 * normal(rows, 5).softmax(1), {"outputs": 5}),
    "a sigmoid before standardised targets": ("sigmoid", F.mse_loss, normal, {"ending": nn.Sigmoid}),
    "a tanh before pixels": ("tanh", by_hand, lambda rows: 255 * torch.rand(rows, 1), {"ending": nn.Tanh}),
    "a ReLU before negative targets": ("relu", F.l1_loss, lambda rows: normal(rows) - 1, {"ending": nn.ReLU}),
    "a marker for missing values": ("-9999", F.mse_loss, with_missing(-9999), {}),
    "that marker in a loss by hand": ("-999,", by_hand, with_missing(-999), {}),
    "a positive marker": ("are 999,", F.mse_loss, with_missing(999), {}),
    "standardised pixels": ("don't standardise", bce, normal, {}),
    "another unit": ("Outliers", F.mse_loss, with_missing(15_300), {}),
    "a sum over no targets": (
        "No target has counted",
        partial(F.cross_entropy, reduction="sum"),
        lambda rows: torch.full((rows,), -100),
        {"outputs": 5},
    ),
}
HEALTHY = {
    "smoothed labels": (bce, lambda rows: 0.05 + 0.9 * coins(rows), {}),
    "masked labels of -1": (masked(bce, -1), lambda rows: torch.randint(-1, 2, (rows, 1)).float(), {}),
    "masked markers": (masked(F.mse_loss, -9999), with_missing(-9999), {}),
    "a teacher's probabilities": (kl, lambda rows: normal(rows, 5).softmax(1), {"outputs": 5}),
    "counts of words": (F.cross_entropy, lambda rows: torch.poisson(torch.full((rows, 5), 2.0)), {"outputs": 5}),
    "actions times advantages": (
        F.cross_entropy,
        lambda rows: F.one_hot(torch.randint(5, (rows,)), 5) * normal(rows),
        {"outputs": 5},
    ),
    "advantages that are all 0": (
        lambda logits, actions: (F.cross_entropy(logits, actions, reduction="none") * torch.zeros(32)).mean(),
        lambda rows: torch.randint(5, (rows,)),
        {"outputs": 5},
    ),
    "noisy pixels": (F.mse_loss, lambda rows: coins(rows) + 0.1 * normal(rows), {"ending": nn.Sigmoid}),
    "a heavy tail": (F.mse_loss, lambda rows: (5 + 2 * normal(rows)).exp(), {}),
    "claims among zeros": (F.mse_loss, lambda rows: 5000 * torch.rand(rows, 1) * (normal(rows) > 1), {}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_targets_out_of_range_or_all_ignored_are_named_with_their_numbers(name):
    words, loss, draw, options = FAULTS[name]
    (finding,) = run(loss, draw, **options).findings
    assert finding.name == "bad_targets"
    assert words in str(finding)


@pytest.mark.parametrize("name", HEALTHY)
def test_unusual_targets_that_are_meant_are_silent(name):
    loss, draw, options = HEALTHY[name]
    watcher = run(loss, draw, **options)
    assert (watcher.findings, watcher.notes) == ([], {})


def test_pixels_under_heavy_noise_are_only_a_note():
    watcher = run(F.mse_loss, lambda rows: torch.rand(rows, 8) + normal(rows, 8), outputs=8, ending=nn.Sigmoid)
    assert watcher.findings == []
    assert "if noise alone" in watcher.notes["bad_targets"]


@slow
@pytest.mark.parametrize(
    ("targets_of", "expected"),
    [(lambda x: 0.5 + x, ["bad_targets"]), (lambda x: (4 * x).sigmoid() + torch.randn_like(x), [])],
)
def test_targets_around_a_sigmoids_range_are_a_finding_once_the_model_foresees_which_lie_outside(targets_of, expected):
    batches = [(x, targets_of(x)) for x in torch.randn(200, 32, 4)]
    net = nn.Sequential(*dense(4, 16, 16, 4), nn.Sigmoid())
    assert names(trained(net, F.mse_loss, batches, *CHECKS)) == expected


@slow
def test_a_negative_target_of_kl_div_between_samples_is_drawn():
    targets = [normal(32, 5).softmax(1) for _ in range(13)]
    targets[12][3, 1] = -0.25
    net = dense(4, 16, 16, 5)
    with watching(net, *CHECKS) as (watcher, optimizer):
        for each in targets:
            optimizer.zero_grad()
            loss = watcher.call(lambda x, y: kl(net(x), y), normal(32, 4), each)
            loss.backward()
            optimizer.step()
            watcher.step(loss)
    (finding,) = watcher.findings
    assert (finding.name, finding.chart.evidence.rows) == ("bad_targets", (("value", (-0.25,)),))


def test_weighted_bags_of_words_are_only_a_note():
    watcher = run(F.cross_entropy, lambda rows: 3 * normal(rows, 9).relu(), outputs=9)
    assert watcher.findings == []
    assert "sums to" in watcher.notes["bad_targets"]


def test_a_price_of_999_is_no_marker_among_others_of_that_size():
    prices = iter([999, 650, 999, 999, 999])
    assert run(F.mse_loss, lambda rows: with_missing(next(prices))(rows), steps=5).findings == []


def zeros(rows):
    return torch.zeros(rows, dtype=torch.long)


@slow
def test_one_class_is_named_but_not_a_rare_one_or_a_retrievers_index():
    options = {"outputs": 5, "steps": 120, "every_n_train_steps": 50}
    (finding,) = run(F.cross_entropy, zeros, **options).findings
    assert "is class 0, of 5 classes" in finding.message

    unsampled = iter(range(120))
    rare = run(F.cross_entropy, lambda rows: (torch.arange(rows) < (next(unsampled) == 70)).long(), **options)
    assert (rare.findings, rare.notes) == ([], {})

    candidates = [(torch.randn(32, 5, 4) + 3 * torch.eye(5, 4)[:, :1], zeros(32)) for _ in range(120)]
    scorer = nn.Sequential(*dense(4, 16, 16, 1), nn.Flatten())
    assert trained(scorer, F.cross_entropy, candidates, "bad_targets", every_n_train_steps=50).findings == []


@slow
@pytest.mark.parametrize(("size", "expected"), [(300, []), (1e9, ["bad_targets"])])
def test_large_targets_are_judged_by_the_pace_of_the_predictions(size, expected):
    watcher = run(by_hand, lambda rows: size * (1 + 0.2 * normal(rows)), steps=200, every_n_train_steps=50)
    assert names(watcher) == expected


class ByHand(Decoder):
    def attend(self, x):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        return (queries @ keys.mT / 4).masked_fill(future, -math.inf).softmax(-1) @ values


class ShiftsItself(Decoder):
    def forward(self, ids):
        x = F.pad(self.embed(ids)[:, :-1], (0, 0, 1, 0))
        return self.head(self.layers(x + self.attend(x)))


class ShiftsItsLogits(Decoder):
    def forward(self, ids):
        return F.pad(super().forward(ids)[:, :-1], (0, 0, 1, 0))


class RollsItsStates(Decoder):
    def forward(self, ids):
        x = self.embed(ids)
        x = self.layers(x + self.attend(x)).roll(1, 1)
        return self.head(x * x.sigmoid())


class Recurrent(nn.Module):
    def __init__(self, kind, *, has_decoder=False, **options):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(kind(8, 8, batch_first=True, **options) for _ in range(1 + has_decoder))
        self.head = nn.Linear(16 if options.get("bidirectional") else 8, VOCABULARY)

    def forward(self, ids):
        x, state = self.layers[0](self.embed(ids))
        for decoder in self.layers[1:]:
            x, _ = decoder(torch.zeros_like(x), state)
        return self.head(x)


def tokens(net, change, steps=6):
    batches = [change(chains(8)) for _ in range(steps)]
    return trained(net, lambda logits, labels: F.cross_entropy(logits.mT, labels), batches, "bad_targets")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Decoder, True),
        (ByHand, True),
        (partial(Recurrent, nn.LSTM, num_layers=2), True),
        (partial(Recurrent, nn.GRU), True),
        (partial(Decoder, is_causal=False), False),
        (ShiftsItself, False),
        (ShiftsItsLogits, False),
        (RollsItsStates, False),
        (partial(Recurrent, nn.LSTM, bidirectional=True), False),
        (partial(Recurrent, nn.GRU, bidirectional=True), False),
        (partial(Recurrent, nn.LSTM, has_decoder=True), False),
        (partial(Recurrent, nn.GRU, has_decoder=True), False),
    ],
)
def test_targets_that_are_the_inputs_are_a_fault_only_in_a_causal_model(make, expected):
    found = tokens(make(), lambda ids: (ids, ids), steps=3).findings
    assert ["not shifted" in each.message for each in found] == [True] * expected


@pytest.mark.parametrize("make", [Decoder, partial(Recurrent, nn.LSTM)])
@pytest.mark.parametrize(
    ("of_logits", "of_labels", "expected"),
    [(slice(-1), slice(-1), True), (slice(1, None), slice(1, None), True), (slice(-1), slice(1, None), False)],
)
def test_sliced_logits_are_judged_at_their_own_positions(make, of_logits, of_labels, expected):
    def loss(logits, labels):
        return F.cross_entropy(logits[:, of_logits].flatten(0, 1), labels[:, of_labels].flatten())

    found = trained(make(), loss, [(chains(8),) * 2 for _ in range(3)], "bad_targets").findings
    assert ["not shifted" in each.message for each in found] == [True] * expected


def test_padding_in_one_of_several_terms_gets_no_note():
    def loss(logits, labels):
        return F.l1_loss(logits, logits.roll(1, 0)) + F.cross_entropy(logits.mT, labels)

    batches = [(chains(8), F.pad(chains(8)[:, :3], (0, 10))) for _ in range(3)]
    assert trained(Decoder(), loss, batches, "bad_targets").notes == {}


@pytest.mark.parametrize(("losses", "has_blown_up"), [((1e-8, 0.02, 0.05), False), ((2.0, 1.0, 500.0), True)])
def test_a_nan_is_put_down_to_a_blow_up_only_after_a_large_loss(losses, has_blown_up):
    def loss(outputs, value):
        return (outputs - outputs.detach()).mean() + value

    batches = [(normal(8, 4), value) for value in (*[losses[0]] * 10, *losses, math.nan)]
    (finding,) = trained(dense(4, 8, 8, 1), loss, batches, "nonfinite").findings
    assert ("blew up" in finding.message) == has_blown_up


@slow
def test_text_of_unknown_tokens_is_named_but_not_a_task_of_two_tokens():
    (finding,) = tokens(Decoder(), lambda ids: (ids, F.pad(torch.ones_like(ids[:, 1:]), (0, 1), value=2))).findings
    assert "only 2 of the 24 classes" in finding.message
    assert tokens(Decoder(), lambda ids: (ids, ids % 2)).findings == []
    assert tokens(Decoder(), lambda ids: (ids, F.pad(ids[:, :1] // 23, (12, 0), value=-100)), 10).findings == []


@slow
def test_padding_that_counts_is_a_note_which_hides_no_later_fault():
    def padded(ids):
        return ids, F.pad(ids[:, 1:4], (0, 10))

    watcher = tokens(Decoder(), padded)
    assert watcher.findings == []
    assert "77% of the targets that count are class 0" in watcher.notes["bad_targets"]

    batches = [padded(chains(8)) for _ in range(4)] + [(chains(8), torch.full((8, 13), -100))] * 5
    summed = partial(F.cross_entropy, reduction="sum")
    watcher = trained(Decoder(), lambda logits, labels: summed(logits.mT, labels), batches, "bad_targets")
    assert [(each.name, each.step) for each in watcher.findings] == [("bad_targets", 8)]


def without_labels(bad, steps=14):
    rows = [chains(4) for _ in range(steps)]
    return [(ids[:, :-1], ids[:, 1:].masked_fill(torch.tensor(step in bad), -100)) for step, ids in enumerate(rows)]


def masked_mean(net, ids, labels):
    return F.cross_entropy(net(ids).mT, labels, reduction="none").sum() / (labels >= 0).sum()


def lightning_run(bad, loss=token_loss, **options):
    case = Case(Decoder(), lambda count, held: (), loss)
    case.batches = without_labels(bad)
    return watched(case, 14, 50, **options)


@slow
@pytest.mark.parametrize("loss", [token_loss, masked_mean])
@pytest.mark.parametrize("bad", [[3], [12], [2, 5, 11], range(14), range(4, 14)])
def test_a_nan_from_labels_that_are_all_ignored_is_one_finding_with_its_line(bad, loss):
    (finding,) = lightning_run(bad, loss).findings
    assert (finding.name, finding.step, finding.repeats) == ("bad_targets", bad[0], True)
    assert finding.line is not None
    assert "ignore_index -100" in finding.message


@pytest.mark.parametrize("replay", [True, False])
def test_a_loss_outside_the_model_is_still_put_down_to_its_ignored_labels(replay):
    loss = lambda logits, labels: F.cross_entropy(logits.mT, labels)  # noqa: E731
    watcher = trained(Decoder(), loss, without_labels([12]), *CHECKS, replay=replay)
    assert [(each.name, each.step) for each in watcher.findings] == [("bad_targets", 12)]


@slow
def test_a_nan_from_a_mask_of_zeros_is_one_finding_with_its_line():
    def loss(net, ids, labels):
        return (F.cross_entropy(net(ids).mT, ids.roll(1), reduction="none") * (labels >= 0)).sum() / (labels >= 0).sum()

    (finding,) = lightning_run(range(14), loss, **only(*CHECKS)).findings
    assert (finding.name, finding.step, finding.op) == ("bad_targets", 0, "div")


@slow
def test_with_bad_targets_off_the_nan_is_still_named():
    assert names(lightning_run([3], **only("nonfinite"))) == ["nonfinite"]


@pytest.mark.parametrize(
    ("options", "updates", "stops"),
    [
        ({"stop_on": ["nonfinite"]}, 11, True),
        ({"stop_on": ["bad_targets"]}, 12, True),
        ({"skip_on": ["nonfinite"]}, 13, False),
        ({"skip_on": ["nonfinite"], "stop_on": "all"}, 13, False),
    ],
)
@slow
def test_stop_on_and_skip_on_treat_that_step_as_any_nan(options, updates, stops):
    net = Decoder()
    with watching(net, *CHECKS, **options) as (watcher, optimizer):
        for batch in without_labels([11]):
            watcher.call(token_loss, net, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            watcher.step()
            if watcher.should_stop:
                break
    assert (names(watcher), watcher.should_stop) == (["bad_targets"], stops)
    assert optimizer.state[net.head.weight]["step"] == updates


@pytest.mark.parametrize("is_replayed_whole", [True, False])
def test_a_nan_from_negative_soft_labels_is_one_finding(is_replayed_whole):
    net = dense(4, 8, 8, 5)
    with watching(net, *CHECKS) as (watcher, optimizer):
        for _ in range(3):
            step = lambda: kl(net(normal(8, 4)), normal(8, 5))  # noqa: E731
            (watcher.call(step) if is_replayed_whole else step()).backward()
            optimizer.step()
            watcher.step()
    assert names(watcher) == ["bad_targets"]


def test_a_class_that_the_head_lacks_is_named_with_the_line_that_raises():
    net = dense(4, 8, 8, 5)
    with pytest.raises(IndexError), watching(net, *CHECKS) as (watcher, _):
        F.cross_entropy(net(normal(2, 4)), torch.tensor([1, 5]))
    (finding,) = watcher.findings
    assert "Target 5 is out of bounds" in finding.message
    assert "test_targets.py:" in finding.line


@slow
@pytest.mark.parametrize(("bad", "expected"), [([5], []), ([22, 23], ["bad_targets"]), (range(24), ["bad_targets"])])
def test_under_transformers_only_a_whole_step_without_labels_is_a_fault(bad, expected):
    rows = [
        {"input_ids": ids, "labels": torch.full_like(ids, -100) if row in bad else ids}
        for row, ids in enumerate(chains(24))
    ]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    callback = under_transformers(small_llama(), rows, *CHECKS, is_shuffled=False, **sizes)
    assert names(callback) == expected


def on_a_rank():
    torch.manual_seed(0)
    is_last = dist.get_rank() == 1
    out_of_range = run(bce, lambda rows: coins(rows) * (255 if is_last else 1))
    net = nn.parallel.DistributedDataParallel(Decoder())
    loss = lambda logits, labels: F.cross_entropy(logits.mT, labels)  # noqa: E731
    options = {"every_n_train_steps": 14, "skip_on": ["nonfinite"]}
    ignored = trained(net, loss, without_labels([11] if is_last else []), *CHECKS, **options)
    return [[(each.name, each.step) for each in watcher.findings] for watcher in (out_of_range, ignored)]


@slow
def test_all_ranks_name_bad_targets_that_only_one_has():
    assert run_on_ranks(on_a_rank, 2) == [[[("bad_targets", 0)], [("bad_targets", 11)]]] * 2
