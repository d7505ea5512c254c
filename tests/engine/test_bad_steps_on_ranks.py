"""A bad step on one of two real ranks: none hangs, all decide alike, and the finding comes once."""

import json
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from lit_layerstats import LayerStatsWarning, watch
from lit_layerstats.engine import replay
from lit_layerstats.integrations.loop import TorchAdapter
from lit_layerstats.sandbox.nonfinite import trace
from lit_layerstats.sandbox.sandbox import Sandbox
from tests.engine.bad_runs import (
    BAD_ROW,
    BAD_STEP,
    QUIET,
    STEPS,
    Block,
    Net,
    batches,
    lightning_fit,
    line_of,
    plain_loop,
    state_of,
)
from tests.models import with_warnings
from tests.ranks import run_on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(r"ignore:lit_layerstats. \[")]
SKIP = {"skip_on": ["nonfinite"]}


def assert_explained(findings, fault, step=BAD_STEP):
    (finding,) = findings
    assert (finding.name, finding.step, finding.repeats) == ("nonfinite", step, True)
    assert finding.line.endswith(line_of(fault))
    assert finding.rows == (BAD_ROW,)
    assert "run again" not in str(finding).lower()
    return finding


def on_two_ranks(sharding, fault, options):
    data = batches(fault if dist.get_rank() else None, seed=dist.get_rank())
    seen = []
    options = options | {"on_finding": seen.append}
    (watcher, states), _ = with_warnings(lambda: plain_loop(data, options, net=sharded(sharding), how="model"))
    return watcher.findings, seen, states, plain_loop(data, None, net=sharded(sharding), how="model")[1]


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_under_ddp_the_rank_with_the_fault_replays_alone_and_the_other_learns_of_it(fault):
    first, second = run_on_ranks(on_two_ranks, 2, "ddp", fault, {})
    assert assert_explained(second[0], fault).rank == 1
    assert first[0] == second[0]
    assert (first[1], second[1]) == ([], second[0])
    assert (first[2], second[2]) == (first[3], second[3])


def test_under_fsdp_one_rank_gives_up_its_replay_and_names_the_setting():
    first, second = run_on_ranks(on_two_ranks, 2, "fsdp2", "forward", {})
    (finding,) = first[0]
    assert (finding.step, finding.rank, finding.line) == (BAD_STEP, 1, None)
    assert "stop_on" in finding.advice
    assert (first[2], second[2]) == (first[3], second[3])


@pytest.mark.parametrize("sharding", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("fault", "option"), [("forward", "stop_on"), ("backward", "skip_on")])
def test_all_ranks_drop_a_step_that_is_bad_on_one(sharding, fault, option):
    ranks = run_on_ranks(on_two_ranks, 2, sharding, fault, {option: ["nonfinite"]})
    assert sum(len(seen) for _, seen, _, _ in ranks) == 1, [str(f) for r in ranks for f in r[1]]
    for findings, _, states, plain in ranks:
        assert assert_explained(findings, fault).rank == 1
        assert len(states) == (BAD_STEP + 1 if option == "stop_on" else len(plain))
        assert states[:BAD_STEP] == plain[:BAD_STEP]
        assert states[BAD_STEP][0] == plain[BAD_STEP - 1][0]
        assert states[BAD_STEP][1:] == plain[BAD_STEP][1:]


def lightning_on_two_ranks():
    data = batches("forward" if dist.get_rank() else None, seed=dist.get_rank())
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    (watcher, ending), _ = with_warnings(lambda: lightning_fit(data, {}, **options))
    return watcher.findings, ending == lightning_fit(data, None, **options)[1]


def test_under_lightnings_ddp_both_ranks_end_as_without_us():
    for findings, is_same in run_on_ranks(lightning_on_two_ranks, 2):
        assert assert_explained(findings, "forward").rank == 1
        assert is_same


def own_check_on_rank_1():
    def only_here(step):
        return "seen here" if dist.get_rank() == 1 else None

    def everywhere(step):
        return "seen by all"

    seen = []
    options = {"extra_checks": [only_here, everywhere], "on_finding": seen.append}
    with_warnings(lambda: plain_loop(batches(None, 2), options, net=DistributedDataParallel(Net()), how="model"))
    return [finding.name for finding in seen]


def test_a_finding_of_one_rank_alone_raises_its_alert_there():
    assert run_on_ranks(own_check_on_rank_1, 2) == [["everywhere"], ["only_here"]]


class Gathering(Net):
    """Each rank's loss depends on the outputs of all, as a contrastive one does."""

    def forward(self, x, weights, radii, offsets, labels):
        outputs = super().forward(x, weights, radii)
        everyones = [torch.empty_like(outputs) for _ in range(2)]
        dist.all_gather(everyones, outputs.detach())
        return {"loss": (outputs - labels + 0.1 * sum(everyones)).square().mean()}


def sharded(how):
    mesh = init_device_mesh("cpu", (2,))
    net = Gathering() if how == "gather" else Net()
    if how == "fsdp1":
        options = {"use_orig_params": True, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(net, auto_wrap_policy=ModuleWrapPolicy([Block]), **options)
    if how == "fsdp2":
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh)
        return net
    options = {"static_graph": True, "gradient_as_bucket_view": True} if how == "static" else {}
    return DistributedDataParallel(net, **options)


def own_batches(fault, bad, count=STEPS):
    """`bad` has the bad steps of each rank."""
    return batches(fault, count, bad[dist.get_rank()], seed=dist.get_rank())


def train(how, fault, bad, options, count=STEPS, net=None):
    """Returns the findings, those that this rank has raised an alert for, the states, and the warnings."""
    alerts = []
    options = None if options is None else options | {"on_finding": alerts.append}
    run = partial(plain_loop, own_batches(fault, bad, count), options, net=net or sharded(how), how="model")
    (watcher, states), warned = with_warnings(run)
    dist.barrier()
    return watcher and watcher.findings, alerts, states, warned


def the_one_finding(ranks):
    (finding,) = ranks[0][0]
    assert ranks[1][0] == [finding]
    assert [*ranks[0][1], *ranks[1][1]] == [finding]
    return finding


@pytest.mark.parametrize("options", [{}, SKIP], ids=["default", "skip"])
@pytest.mark.parametrize("bad", [([0], []), ([], [14]), ([], [15]), ([13], [13]), ([13, 15], [11, 12, 14])], ids=str)
def test_a_fault_is_one_finding_and_one_alert_whichever_ranks_and_steps_have_it(bad, options):
    ranks = run_on_ranks(train, 2, "static", "forward", bad, options)
    step, rank = min((step, rank) for rank in range(2) for step in bad[rank])
    assert assert_explained([the_one_finding(ranks)], "forward", step).rank == rank


def test_a_fault_that_recurs_past_the_last_replay_is_not_reported_again_by_the_other_rank():
    ranks = run_on_ranks(train, 2, "ddp", "backward", ([], [11, 13, 17, 21, 29]), SKIP, 32)
    assert assert_explained([the_one_finding(ranks)], "backward", 11).rank == 1


def slow_replay_in_the_last_step():
    def slowly(*args, **kwargs):
        time.sleep(0.5 * dist.get_rank())
        return trace(*args, **kwargs)

    with mock.patch.object(replay, "trace", slowly):
        return train("ddp", "forward", ([], [15]), {"history": True, "dirpath": "run"})


def test_rank_0s_history_gets_a_finding_that_another_rank_is_slow_to_make_in_the_last_step():
    finding = the_one_finding(run_on_ranks(slow_replay_in_the_last_step, 2))
    stored = json.loads(Path("run/findings.jsonl").read_text())
    assert (stored["line"], stored["rank"]) == (finding.line, 1)


def test_no_rank_is_blamed_for_a_bad_loss_that_a_collective_may_have_handed_it():
    ranks = run_on_ranks(train, 2, "gather", "forward", ([], [13]), {"history": True})
    assert the_one_finding(ranks).rank is None
    assert len(list(Path().rglob("batches.pt"))) == 2
    finding = the_one_finding(run_on_ranks(train, 2, "gather", "forward", ([], [13]), SKIP))
    assert assert_explained([finding], "forward").rank == 1


def failing_replay(how, failing_ranks, where):
    """Returns this rank's run with a replay that runs out of memory, and the states of one with no replay."""

    def fail(*_):
        if Sandbox.is_open() and dist.get_rank() in failing_ranks:
            raise torch.OutOfMemoryError("no room")

    def fail_backward(module, args, output):
        output.register_hook(fail)

    net = sharded(how)
    linear = [module for module in net.modules() if isinstance(module, Block)][1].linear
    linear.register_forward_hook(fail if where == "forward" else fail_backward)
    bad = ([], [11])
    return *train(how, "forward", bad, SKIP, net=net), train(how, "forward", bad, SKIP | {"replay": False})[2]


@pytest.mark.parametrize(
    ("how", "failing_ranks", "where"),
    [
        ("fsdp2", [0], "forward"),
        ("fsdp2", [1], "backward"),
        ("fsdp2", [0, 1], "backward"),
        ("fsdp1", [1], "forward"),
        ("fsdp1", [0], "backward"),
        ("gather", [1], "forward"),
    ],
)
def test_ranks_give_up_together_when_a_replay_fails_and_train_on_as_without_it(how, failing_ranks, where):
    ranks = run_on_ranks(failing_replay, 2, how, failing_ranks, where, timeout=100)
    finding = the_one_finding(ranks)
    assert finding.step == 11
    assert finding.rank != 0
    for _, _, states, _, without_replay in ranks:
        assert states == without_replay
        assert states[11][0] == states[10][0] != states[12][0]


def watched_by_rank_0(fault, bad, options):
    with mock.patch.object(TorchAdapter, "patience_seconds", 0.1):
        return train("ddp", fault, bad, None if dist.get_rank() else options, 28)


def test_a_rank_that_watches_alone_does_not_blame_its_hardware_for_the_nan_of_another():
    (finding,) = run_on_ranks(watched_by_rank_0, 2, "forward", ([], [13]), {})[0][0]
    assert (finding.step, finding.repeats, finding.rank) == (13, None, None)
    assert "another rank" in finding.message


def test_a_rank_that_watches_alone_drops_no_spike_that_the_others_would_take():
    first, _ = run_on_ranks(watched_by_rank_0, 2, "spike", ([25], []), {"skip_on": ["loss_spike"]})
    assert first[2] == run_on_ranks(train, 2, "ddp", "spike", ([25], []), None, 28)[0][2]
    assert sum("no step is dropped" in message for message in first[3]) == 1


@pytest.mark.parametrize("options", [{}, SKIP, {"skip_on": ["loss_spike"]}, {"stop_on": "all"}], ids=str)
def test_a_spike_on_one_rank_is_one_finding_and_all_ranks_decide_alike(options):
    ranks = run_on_ranks(train, 2, "ddp", "spike", ([], [25]), options, 31)
    finding = the_one_finding(ranks)
    assert (finding.name, finding.step) == ("loss_spike", 25)
    is_dropped = options not in ({}, SKIP)
    for _, _, states, _ in ranks:
        assert len(states) == (26 if "stop_on" in options else 31)
        assert (states[25][0] == states[24][0]) == is_dropped


def joined():
    net = sharded("ddp")
    with net.join():
        data = own_batches("forward", ([], [3]), 6 + 4 * dist.get_rank())
        (watcher, states), _ = with_warnings(lambda: plain_loop(data, SKIP, net=net, how="model"))
    return watcher.findings, states


def test_under_join_a_bad_step_is_dropped_and_no_rank_waits_for_one_that_has_run_out_of_data():
    for findings, states in run_on_ranks(joined, 2, timeout=100):
        assert assert_explained(findings, "forward", 3).rank == 1
        assert states[2][0] == states[3][0] != states[4][0]


def resumed_with_other_counts():
    net = sharded("fsdp2")
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with watch(net, optimizer, **QUIET | SKIP) as watcher:
        watcher.load_state_dict(watcher.state_dict() | {"kept": {"bad steps": {"replays": 3 - 3 * dist.get_rank()}}})
        for batch in own_batches("forward", ([], [2]), 4):
            net(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            watcher.step()
    return [(finding.step, finding.rank) for finding in watcher.findings]


def quietly(function):
    return with_warnings(function)[0]


def test_no_rank_waits_for_one_that_has_used_up_its_replays_before_a_resume():
    assert run_on_ranks(quietly, 2, resumed_with_other_counts, timeout=100) == [[(2, 1)]] * 2


def raising_on_rank_1():
    """Rank 1's warnings raise, and its loop passes over them. Returns the steps of the findings, and the states."""
    net = sharded("fsdp2")
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    states = []
    with watch(net, optimizer, **QUIET | SKIP) as watcher:
        for batch in own_batches("forward", ([], [11]), 13):
            net(**batch)["loss"].backward()
            with warnings.catch_warnings(), suppress(LayerStatsWarning):
                warnings.simplefilter("error" if dist.get_rank() else "ignore", LayerStatsWarning)
                optimizer.step()
            optimizer.zero_grad()
            states.append(state_of(net, optimizer)[0])
            watcher.step()
    return [(finding.step, finding.rank) for finding in watcher.findings], states


def test_a_warning_that_raises_on_one_rank_keeps_no_other_waiting():
    for findings, states in run_on_ranks(quietly, 2, raising_on_rank_1, timeout=100):
        assert findings == [(11, 1)]
        assert states[10] == states[11] != states[12]
