"""Two runs of one plain loop, of which the second gets a change at a known place."""

import json
import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from lit_layerstats import compare_runs, make_report, watch
from lit_layerstats.cli.main import main
from tests.history.samples import write
from tests.models import Net, adamw, loader, loss_of

CHANGED = 5


def run(folder, change=None, steps=12, depth=3, **options):
    torch.manual_seed(0)
    optimizer = adamw((net := Net(depth=depth)).parameters())
    options = {"every_n_train_steps": 1, "checks": False, "verbose": False} | options
    with watch(net, optimizer, dirpath=folder, **options) as watcher:
        for step, batch in enumerate(loader(count=8 * steps)):
            if change and step == CHANGED:
                change(net, optimizer)
            (loss := loss_of(net, batch)).backward()
            optimizer.step(), optimizer.zero_grad(), watcher.step(loss)
    return folder


def scale_an_output(net, _):
    net.layers[1].mlp.down.register_forward_hook(lambda module, args, output: output * 1.1)


def spoil_an_output(net, _):
    net.layers[1].mlp.down.register_forward_hook(lambda module, args, output: output * torch.nan)


def scale_a_gradient(net, _):
    net.layers[1].mlp.up.weight.register_hook(lambda gradient: gradient * 1.1)


def reset_a_moment(net, optimizer):
    optimizer.state[net.layers[2].mlp.down.weight]["exp_avg"].zero_()


@pytest.mark.parametrize(
    ("change", "source", "scope"),
    [
        (scale_an_output, "act", "layer_1/mlp"),
        (spoil_an_output, "act", "layer_1/mlp"),
        (scale_a_gradient, "grad", "layer_1/mlp/mlp.up"),
        (reset_a_moment, "update", "layer_2/mlp/mlp.down"),
    ],
)
def test_the_first_difference_is_where_the_change_was_made(change, source, scope):
    comparison = compare_runs(run("a"), run("b", change))
    assert (comparison.first.step, comparison.first.source, comparison.first.scope) == (CHANGED, source, scope)
    assert str(comparison).startswith(f"The runs part at step {CHANGED}, in `{source}` of {scope}")
    assert comparison.table.gap.is_monotonic_decreasing
    assert comparison.table.scope.is_unique


def test_the_tolerance_decides():
    a, b = run("a", steps=CHANGED + 1), run("b", scale_a_gradient, steps=CHANGED + 1)
    assert compare_runs(a, b).first.gap == pytest.approx(0.1 / 1.1, rel=1e-4)
    assert compare_runs(a, b, rtol=0.2).first is None
    assert compare_runs(a, run("c", steps=CHANGED + 1), rtol=0).first is None
    with pytest.raises(ValueError, match="rtol must be"):
        compare_runs(a, b, rtol=-1)


def test_with_overlap_runs_are_compared_at_the_steps_that_both_have_and_the_rest_is_named():
    comparison = compare_runs(
        run("a", steps=20, every_n_train_steps=4), run("b", sources=["weight", "grad"]), overlap=True
    )
    assert (comparison.first, comparison.samples, comparison.losses) == (None, 3, 12)
    assert "2 steps from 15 to 19, which only A sampled" in str(comparison)
    assert "sources that only A has (update, act)" in str(comparison)


def scale_a_weight(net, _):
    net.layers[2].mlp.down.weight.data *= 1.5


def raise_the_learning_rate(_, optimizer):
    optimizer.param_groups[0]["lr"] *= 10


def test_a_change_between_two_samples_is_dated_by_the_loss_and_blamed_on_no_layer():
    run("a", every_n_train_steps=4), run("b", scale_a_weight, every_n_train_steps=4)
    comparison = compare_runs("a", "b")
    assert [(each.step, each.source) for each in comparison.firsts] == [(CHANGED, "loss")]
    assert comparison.unsampled == (4, CHANGED)
    printed = CliRunner().invoke(main, ["compare", "a", "b"]).stdout
    assert not re.search(r"layer_\d|embedding|head", printed)
    assert f"repeat both runs through step {CHANGED} with `every_n_train_steps=1`" in printed

    advised = compare_runs(run("c", steps=CHANGED + 1), run("d", scale_a_weight, steps=CHANGED + 1))
    assert (advised.first.step, advised.first.scope, advised.unsampled) == (CHANGED, "layer_2/mlp", None)


def test_a_layer_that_differs_after_unsampled_steps_is_named_with_that_doubt():
    a = run("a", steps=8, every_n_train_steps=4)
    comparison = compare_runs(a, run("b", scale_a_gradient, steps=8, every_n_train_steps=4))
    assert (comparison.first.step, comparison.unsampled) == (7, (4, 6))
    assert "Steps 4 to 6 have no sample to compare, so they may have parted there" in str(comparison)

    comparison = compare_runs(a, run("c", raise_the_learning_rate, steps=8, every_n_train_steps=4))
    assert (comparison.first.step, comparison.first.source, comparison.unsampled) == (CHANGED, "lr", None)
    assert {each.scope for each in comparison.firsts} == {"model"}


def test_the_releases_history_is_compared():
    released = Path(__file__).parents[1] / "release/d6235d3/history"
    comparison = compare_runs(released, released, rtol=0)
    assert (comparison.first, comparison.losses, comparison.samples > 20) == (None, 0, True)


def test_the_commands_status_tells_agreement_from_a_difference_and_from_an_error():
    def command(*arguments):
        return CliRunner().invoke(main, ["compare", *arguments], catch_exceptions=False)

    run("a"), run("same"), run("b", spoil_an_output), write("late", [500])
    assert (command("a", "same").exit_code, command("a", "b").exit_code) == (0, 1)
    assert json.loads(command("a", "b", "--json").stdout, parse_constant=pytest.fail)["first"]["step"] == CHANGED
    for other, words in [("late", "no number in common"), ("nowhere", "does not exist"), (".", "holds 4 runs")]:
        result = command("a", other)
        assert (result.exit_code, words in result.stderr, len(result.stderr.splitlines())) == (2, True, 1)


@pytest.mark.parametrize(("interval", "samples"), [(1, CHANGED), (2, 2), (CHANGED, 1)])
@pytest.mark.parametrize("after_backward", [False, True])
def test_a_run_that_crashed_differs_and_the_step_that_was_cut_short_is_left_out(interval, samples, after_backward):
    def fail(net, optimizer):
        if after_backward:
            optimizer.step = lambda: 1 / 0
        else:
            net.head.register_forward_hook(lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        run("b", fail, every_n_train_steps=interval)
    comparison = compare_runs(run("a", steps=7), "b")
    assert (comparison.first.step, comparison.first.source) == (CHANGED, "length")
    assert "B ended in an exception" in str(comparison)
    comparison = compare_runs("a", "b", overlap=True)
    assert (comparison.first, comparison.samples) == (None, samples)
    assert f"the steps from {CHANGED} on, where an exception ended a run" in comparison.left_out


def test_a_run_that_crashed_in_its_first_step_differs():
    with pytest.raises(ZeroDivisionError), watch(Net(), dirpath="b", verbose=False):
        raise ZeroDivisionError
    first = compare_runs(run("a", steps=2), "b").first
    assert (first.step, first.source) == (0, "length")


@pytest.mark.parametrize(("steps", "interval"), [(1, 1), (9, 4)])
def test_a_run_that_ends_earlier_differs_unless_only_the_overlap_is_asked_for(steps, interval):
    run("long", steps=10, every_n_train_steps=interval)
    run("short", steps=steps, every_n_train_steps=interval)
    first = compare_runs("long", "short").first
    assert (first.step, first.source, first.a, first.b) == (steps, "length", 9, steps - 1)
    result = CliRunner().invoke(main, ["compare", "short", "long"])
    assert result.exit_code == 1
    assert result.stdout.startswith(f"The runs part at step {steps}: A ends before it, and B goes on to step 9.")
    assert CliRunner().invoke(main, ["compare", "short", "long", "--overlap"]).exit_code == 0


def test_a_change_comes_before_an_earlier_end():
    comparison = compare_runs(run("a"), run("b", scale_a_gradient, steps=8))
    assert (comparison.first.step, comparison.firsts[-1].step) == (CHANGED, 8)


def test_a_history_of_samples_alone_ends_earlier_only_if_it_lacks_a_sample_that_was_due():
    write("tens", [9, 19, 29])
    write("fives", range(4, 35, 5))
    write("longer", range(4, 40, 5))
    assert compare_runs("tens", "fives").first is None
    assert compare_runs("tens", "longer").first.step == 39


def test_a_report_of_later_steps_names_the_true_first_difference():
    page = make_report(run("a"), run("b", scale_a_gradient), steps=(8, 11)).html
    assert f"The runs part at step {CHANGED}, in `grad` of layer_1/mlp/mlp.up (layers.1.mlp.up.weight)" in page
