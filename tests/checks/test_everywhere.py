"""The findings in every loop, on several ranks, and in the loggers."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lit_layerstats import watch
from lit_layerstats.integrations.transformers import LayerStatsCallback
from tests.models import Net, Task, adamw, examples, loader, loss_of, monitor, trainer, with_warnings
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")
QUIET = {"history": False, "verbose": False}


def plain_loop(net, batches, step, **options):
    optimizer = adamw(net.parameters())
    with watch(net, optimizer, **QUIET | options) as watcher:
        for number, batch in enumerate(batches):
            watcher.step(step(number, loss_of(net, batch), optimizer))
    return watcher.findings


def healthy_step(number, loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


STEPS = {
    "": healthy_step,
    "stale_gradients optimizer.zero_grad()": lambda n, loss, o: loss.backward() or o.step(),
    "not_training doesn't come between": lambda n, loss, o: loss.backward() or o.zero_grad() or o.step(),
    "not_training step()": lambda n, loss, o: o.zero_grad() or loss.backward(),
    "nonfinite watcher.call": lambda n, loss, o: healthy_step(n, loss * (torch.nan if n == 31 else 1), o),
}


@pytest.mark.filterwarnings("ignore:lit_layerstats. no optimizer stepped")
@pytest.mark.filterwarnings("ignore:lit_layerstats. every .grad was None")
@pytest.mark.parametrize("case", STEPS)
def test_a_plain_loops_faults_in_its_own_words(case):
    name, _, advice = case.partition(" ")
    found = plain_loop(Net(), list(loader()) * 14, STEPS[case])
    assert [(finding.name, advice in finding.advice) for finding in found] == [(name, True)] * bool(case), found
    if name == "nonfinite":
        assert found[0].step == 31


@pytest.mark.slow
def test_lightnings_automatic_optimization_is_advised_of_its_hook_for_stale_gradients():
    task = Task()
    task.optimizer_zero_grad = lambda *arguments: None
    watcher = monitor(**QUIET)
    trainer(watcher, max_steps=5).fit(task, loader())
    (finding,) = watcher.findings
    assert "hook optimizer_zero_grad" in finding.advice


def test_accumulating_by_hand_is_not_stale():
    def every_third(number, loss, optimizer):
        loss.backward()
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()

    assert plain_loop(Net(), list(loader()) * 6, every_third, record_every_step=True) == []


@pytest.mark.filterwarnings("ignore:lit_layerstats. no optimizer stepped")
def test_steps_that_all_fall_between_the_samples_are_training():
    def every_32nd(number, loss, optimizer):
        loss.backward()
        if number % 32 == 31:
            optimizer.step()
            optimizer.zero_grad()

    assert plain_loop(Net(depth=2), list(loader()) * 38, every_32nd) == []


def test_gradients_that_are_assigned_are_not_stale():
    def assign(number, loss, optimizer):
        gradients = torch.autograd.grad(loss, list(net.parameters()), retain_graph=True)
        loss.backward()
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()

    net = Net()
    assert plain_loop(net, list(loader()) * 2, assign) == []


def test_a_loop_that_passes_no_loss_still_learns_the_step_of_a_nan():
    (found,) = plain_loop(Net(), list(loader()) * 13, lambda *given: [STEPS["nonfinite watcher.call"](*given), None][1])
    assert (found.name, found.step) == ("nonfinite", 31)


def test_a_model_that_an_evaluation_leaves_in_eval_mode():
    net = Net(dropout=0.1)
    found = plain_loop(net, list(loader()) * 25, lambda n, *rest: (healthy_step(n, *rest), net.train(n < 20))[0])
    assert [(finding.name, finding.step) for finding in found] == [("eval_mode", 99)]


class WithLoss(Net):
    calls = 0

    def forward(self, input_ids, attention_mask, target):
        self.calls += 1
        return {"loss": (super().forward(input_ids) - target).square().mean() * (torch.nan if self.calls == 28 else 1)}


def test_transformers_trainer_gives_a_nan_loss_its_step_and_batch():
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 20, "logging_steps": 20}
    arguments = transformers.TrainingArguments("out", use_cpu=True, save_strategy="no", report_to=[], **options)
    fit = transformers.Trainer(
        WithLoss(), arguments, train_dataset=examples(), callbacks=[found := LayerStatsCallback(**QUIET)]
    )
    fit.train()
    # The 28th batch is the fourth of the fourth epoch of eight, in the step that the Trainer calls 14.
    assert [(f.name, f.step, f.epoch, f.batch_idx) for f in found.findings] == [("nonfinite", 14, 3, 3)]
    assert "training_step" not in vars(fit)


def test_findings_reach_the_loggers_and_the_closing_line_counts_them(capsys):
    task = Task(lambda parameters: adamw(list(parameters)[1:]))
    logger = TensorBoardLogger(".")
    trainer(monitor(prefix="m/", verbose=True), logger=logger, max_steps=4, log_every_n_steps=2).fit(task, loader())
    events = EventAccumulator(logger.log_dir).Reload()
    assert [(event.step, event.value) for event in events.Scalars("m/findings/count")] == [(1, 1), (3, 1)]
    (text,) = events.Tensors("m/findings/not_in_optimizer/text_summary")
    assert b"net.embed.weight" in text.tensor_proto.string_val[0]
    assert re.fullmatch(r"1 finding from \d+ checks\.", capsys.readouterr().out.splitlines()[-1])


def test_a_finding_after_the_last_logged_step_is_counted_too():
    task = Task(lambda parameters: adamw(list(parameters)[1:]))
    fit = trainer(monitor(), log_every_n_steps=4)
    fit.fit(task, loader())
    assert fit.logger.steps == {2: {"findings/count": 1}}


def test_a_healthy_run_logs_no_count():
    fit = trainer(monitor())
    fit.fit(Task(), loader())
    assert list(fit.logger.steps) == [0, 1, 2]
    assert not any("findings" in key for values in fit.logger.steps.values() for key in values)


def on_ranks(case):
    torch.manual_seed(dist.get_rank() if case == "seeds" else 0)
    net = Net()
    batches = list(loader(4, replicas=2 if case == "same data" else 1)) * 2
    net.layers[0].mlp.down = nn.Sequential(net.layers[0].mlp.down, nn.BatchNorm1d(6))
    wrapped = net
    if case == "experts":
        torch.manual_seed(dist.get_rank())
        net.norm = nn.Sequential(copy.deepcopy(net.norm), nn.Linear(9, 9))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["norm.1.weight", "norm.1.bias"])
    if case == "shards":
        wrapped = fully_shard(net)
    elif case != "seeds":
        wrapped = DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = adamw(net.parameters())
    with watch(wrapped, optimizer, **QUIET) as watcher:
        for number, batch in enumerate(batches):
            healthy_step(number, loss_of(wrapped, batch), optimizer)
            if case == "one rank" and number == 2 and dist.get_rank() == 1:
                net.layers[1].mlp.up.weight.data.mul_(1.01)
            watcher.step()
    return [(finding.name, finding.tensor, finding.rank) for finding in watcher.findings]


def quietly(function, *arguments):
    return with_warnings(lambda: function(*arguments))[0]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("healthy", []),
        ("shards", []),
        ("experts", []),
        ("one rank", [("replicas_diverged", "layers.1.mlp.up.weight", 1)]),
        ("same data", [("same_data_on_ranks", None, None)]),
    ],
)
def test_ranks_that_should_differ_and_ranks_that_should_not(case, expected):
    assert run_on_ranks(quietly, 2, on_ranks, case) == [expected] * 2


@pytest.mark.xdist_group("ranks")
def test_ranks_that_never_had_the_same_weights():
    assert [[name for name, *_ in found] for found in run_on_ranks(quietly, 2, on_ranks, "seeds")] == [
        ["replicas_diverged"]
    ] * 2


def nan_on_one_rank():
    task = Task()
    task.training_step = lambda batch: loss_of(task.net, batch) * (torch.nan if is_spoilt() else 1)

    def is_spoilt():
        return (task.global_step, task.global_rank) == (13, 1)

    trainer(watcher := monitor(), max_steps=20, log_every_n_steps=20, strategy="ddp", devices=2).fit(task, loader(4))
    return [(f.name, f.step, f.epoch, f.batch_idx, f.rank) for f in watcher.findings]


@pytest.mark.xdist_group("ranks")
def test_a_nan_loss_between_samples_has_its_rank():
    assert run_on_ranks(quietly, 2, nan_on_one_rank) == [[("nonfinite", 13, 3, 1, 1)]] * 2
