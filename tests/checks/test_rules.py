"""Each built-in check's rule and threshold, on built steps. All checks run in each test, so each finding is alone."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lit_layerstats.checks.base import Check, Detection
from lit_layerstats.checks.collapse import Site, Spread
from lit_layerstats.checks.gradient_flow import Modes, ModuleModes
from lit_layerstats.checks.gradients import Uncleared
from lit_layerstats.checks.loss import Graph, LossGraph
from lit_layerstats.checks.nonfinite import BadLoss, BadRow, BadRows, LossFlags
from lit_layerstats.checks.parameters import ForeignLeaves, Unregistered
from lit_layerstats.checks.recomputation import Recomputations, Recomputed
from lit_layerstats.checks.replicas import Fingerprints, Replicas
from lit_layerstats.checks.table import CHECKS
from lit_layerstats.layout import Scope
from lit_layerstats.report.chart_migration import migrate_chart
from lit_layerstats.stats.activation_functions import FlatOutputs, UnitCounts, Units
from lit_layerstats.stats.routing import Load, Routing
from lit_layerstats.stats.snapshot import SourceStats
from tests.checks.built import PARTS, each, findings_of, found, runner, step

NAN_LOSS = {BadLoss: LossFlags(is_nonfinite=True)}
NO = each(False)


def steady(count, **given):
    return [step(number, **given) for number in range(count)]


def then(count, more, **given):
    """`count` healthy steps, and `more` with what is given."""
    return steady(count) + [step(number, **given) for number in range(count, count + more)]


def graph(cross_entropy=1.0, squashed_twice=None, classes=100):
    return {Graph: LossGraph(squashed_twice, 5, cross_entropy, classes, False, True, False)}


def replicas(gap=0.0, batch=math.nan):
    return {Fingerprints: Replicas(each(0.0, {"layer_2": gap}), np.array([each(0), each(3)]), NO, True, batch)}


def attention(logit, entropy):
    values = {"size": np.ones(1), "logit_max": np.array([logit]), "entropy": np.array([entropy])}
    return {"attn": SourceStats((Scope("layer_2", "layer", ()),), values)}


def sharpening(logit, entropy=0.1):
    return [step(0, unlogged=attention(20, 2)), *(step(n, unlogged=attention(logit, entropy)) for n in (1, 2))]


def routed(fraction, experts=(0, 0, 0)):
    loads = (np.roll([fraction, *[(1 - fraction) / 7] * 7], expert) for expert in experts)
    results = ({Routing: [Load("moe", "layer_2/router", load, 100, 100)]} for load in loads)
    return [step(number, results=own) for number, own in zip((0, 60, 125), results, strict=True)]


def aligning(cosine, first=0.1):
    def site(value):
        return {Spread: [Site("layers.3", "layer_3", False, 16, math.sqrt(1 - value), 1, value)]}

    return [step(0, results=site(first)), *(step(number, results=site(cosine)) for number in (1, 25, 51))]


def relus(dead, positions=64):
    return {Units: UnitCounts(each(100.0), each(0.0, {"layer_2": dead}), each(float(positions)))}


def rebounding(loss, results=None):
    losses = [5.0] * 5 + [1.0] * 20 + [loss] * 50
    return [step(number, loss=own, results=results or graph(own)) for number, own in enumerate(losses)]


def modes(in_eval, has_noise=True):
    return {ModuleModes: Modes(has_noise, in_eval, NO, NO, NO, NO, NO)}


def cut_before_layer_2(count):
    return steady(count, has_gradient={"embedding": False, "layer_0": False, "layer_1": False})


def stray(count):
    return {ForeignLeaves: Unregistered("extras[0].weight", count)}


# For each check: a run as a function of one number, that number just past and just short of the documented threshold,
# and the step and scope of the finding.
RULES = {
    "bad_initialization": (lambda x: steady(1, results=graph(x * math.log(100))), 4.1, 3.9, 0, "model"),
    "nonfinite": (lambda x: then(2, 1, nan_act={"layer_2": x, "layer_3": x}), 1e-6, 0, 2, "layer_2"),
    "replicas_diverged": (lambda x: steady(2, results=replicas(gap=x)), 1.1e-5, 0.9e-5, 1, "layer_2"),
    "same_data_on_ranks": (lambda x: [step(n, results=replicas(batch=n % x)) for n in range(5)], 3, 2, 2, "model"),
    "not_in_optimizer": (lambda x: steady(1, unowned={"head": x}, stepped={"head": not x}), True, False, 0, "head"),
    "unregistered_parameters": (lambda x: steady(3, results=stray(x)), 1, 0, 2, "model"),
    "stale_gradients": (lambda x: steady(x, results={Uncleared: each(True)}), 3, 2, 2, "model"),
    "eval_mode": (lambda x: steady(x, results=modes("layers")), 2, 1, 1, "model"),
    "double_softmax": (lambda x: steady(1, results=graph(squashed_twice=x)), ("softmax", "a loss"), None, 0, "head"),
    "not_training": (lambda x: steady(26, update=0.25 * x), 0.9e-6, 1.1e-6, 25, "model"),
    "weights_shrinking": (lambda x: then(15, 1, weight=0.25 * x), 0.29, 0.31, 15, "embedding"),
    "saturation": (lambda x: steady(3, results={FlatOutputs: each(0.0, {"layer_2": x})}), 0.81, 0.79, 2, "layer_2"),
    "loss_diverged": (lambda x: rebounding(1 + 4 * x), 0.61, 0.59, 25, "embedding"),
    "attention_collapse": (lambda x: sharpening(20 * x), 10.1, 9.9, 2, "layer_2"),
    "activation_growth": (lambda x: then(5, 1, act={"layer_2": x, "layer_3": x}), 10.1, 9.9, 5, "layer_2"),
    "loss_spike": (lambda x: then(20, 1, loss=1 + 0.5 * x), 10.1, 9.9, 20, "model"),
    "gradient_spike": (lambda x: then(5, 1, grad={"layer_2": 0.01 * x}), 10.1, 9.9, 5, "layer_2"),
    "update_too_large": (lambda x: steady(28, update={"layer_2": 0.25 * x}), 0.051, 0.049, 27, "layer_2"),
    "router_collapse": (routed, 0.96, 0.94, 125, "layer_2"),
    "dead_units": (lambda x: steady(3, results=relus(x)), 95, 94, 2, "layer_2"),
    "vanishing_gradient": (lambda x: steady(5, grad={"layer_0": 0.01 * x}), 0.9e-4, 1.1e-4, 4, "layer_0"),
    "no_gradient": (cut_before_layer_2, 3, 2, 2, "layer_1"),
    "updates_lost": (lambda x: steady(3, is_coarse=True, unchanged={"layer_2": x}), 0.91, 0.89, 2, "layer_2"),
    "representation_collapse": (aligning, 0.991, 0.989, 51, "layer_3"),
}


# These read the loss's arguments, the batches or a checkpoint, and have files of tests of their own.
TESTED_APART = {
    "accumulation_mismatch",
    "bad_inputs",
    "bad_targets",
    "loss_mismatch",
    "not_learning",
    "recomputation_mismatch",
    "repeated_data",
    "resume_mismatch",
    "unshuffled_data",
    "untied_weights",
    "validation_mismatch",
}


def test_every_check_has_its_rule_tested():
    assert list(RULES) == [name for name in CHECKS if name not in TESTED_APART]


@pytest.mark.parametrize("name", RULES)
def test_a_check_speaks_just_past_its_threshold_and_not_short_of_it(name):
    run, past, short, number, scope = RULES[name]
    assert found(run(past)) == [(name, number, scope)]
    assert found(run(short)) == []


@pytest.mark.parametrize("name", [name for name in RULES if name not in ("bad_initialization", "loss_spike")])
def test_a_finding_that_was_stored_without_a_chart_gets_the_one_that_its_check_gives(name):
    run, past, *_ = RULES[name]
    (finding,) = findings_of(run(past))
    migrated = migrate_chart(replace(finding, chart=None).to_fields(), CHECKS[name].threshold)
    for field in ("source", "statistic", "scalars", "bad", "shows", "absent", "otherwise"):
        assert getattr(migrated, field) == getattr(finding.chart, field)
    assert migrated.limit in (None, finding.chart.limit)


def charted(snapshot, chart, scope):
    stats = snapshot.sources[chart.source]
    return stats.values[chart.statistic][[each.name for each in stats.scopes].index(chart.scope or scope)]


@pytest.mark.parametrize("grown", [{"layer_2": 1, "layer_3": 1}, {"layer_1": 0.8, "layer_2": 0.8, "layer_3": 1}])
def test_outputs_that_grow_slowly_cross_the_drawn_limit_at_the_findings_step(grown):
    steps = [step(n, act={name: 0.1 * 1.2 ** (pace * n) for name, pace in grown.items()}) for n in range(40)]
    (finding,) = findings_of(steps)
    is_over = [charted(each, finding.chart, finding.scope) > finding.chart.limit for each in steps]
    assert (finding.name, finding.step) == ("activation_growth", is_over.index(True))
    assert charted(steps[finding.step], finding.chart, finding.scope) == finding.value


def test_a_spike_that_starts_under_the_limit_draws_the_rises_that_are_over_it():
    (finding,) = findings_of(then(5, 1, grad={"layer_0": 0.3, "layer_1": 0.15, "layer_2": 0.08}))
    assert (finding.name, finding.scope, finding.chart.limit) == ("gradient_spike", "layer_2", None)
    evidence = finding.chart.evidence
    ((_, rises),) = evidence.rows
    assert evidence.columns == ("embedding", "layer_0", "layer_1", "layer_2", "layer_3", "head")
    assert (rises, evidence.levels) == (pytest.approx((1, 30, 15, 8, 1, 1)), (("limit", 10),))


def test_a_double_sigmoid_draws_the_probabilities_that_are_left():
    (finding,) = findings_of(steady(1, results=graph(squashed_twice=("sigmoid", "binary_cross_entropy_with_logits"))))
    assert dict(finding.chart.evidence.rows)["the model can give"] == pytest.approx((0.5, 0.7311), abs=1e-4)


def test_a_second_run_that_only_draws_anew_is_drawn_by_what_differs():
    no = np.zeros(2, bool)
    recomputed = Recomputed(["layers.1", "layers.0"], np.zeros(2), np.array([True, False]), no, no, np.array([2, 1]))
    (finding,) = findings_of(steady(2, results={Recomputations: recomputed}))
    assert finding.chart.evidence.columns == ("values", "random numbers", "precision")
    assert finding.chart.evidence.rows == (("layers.0", (0, 0, 0)), ("layers.1", (0, 1, 0)))


def test_a_finding_that_waited_for_three_samples_says_when_its_first_sign_came():
    (finding,) = findings_of([step(number, results=relus(0 if number < 4 else 99)) for number in range(8)])
    assert (finding.chart.since, finding.step) == (4, 6)


@pytest.mark.parametrize(
    ("name", "threshold"),
    [("gradient_spike", 9), ("dead_units", 0.9), ("no_gradient", 2), ("router_collapse", 0.9), ("saturation", 0.5)],
)
def test_a_threshold_of_the_users_replaces_the_checks_own(name, threshold):
    run, _, short, *_ = RULES[name]
    assert [finding[0] for finding in found(run(short), checks={name: threshold})] == [name]


BAD_ROW = {BadRows: [BadRow("batch['x']", slot=1, row=4, rank=0)]}


@pytest.mark.parametrize(
    ("given", "scope", "source", "words"),
    [
        ({"nan_before": {"layer_1": 0.5}}, "layer_1", "weight", "were non-finite before step 2"),
        ({"results": NAN_LOSS | BAD_ROW}, "batch", "act", "Row 4 of batch['x']"),
        ({"results": NAN_LOSS}, "head", "act", "after the last hidden layer"),
        ({"nan_grad": {"layer_0": 1.0, "layer_1": 1.0}}, "layer_1", "grad", "in the backward pass"),
        ({"nan_weight": {"layer_3": 1.0}}, "layer_3", "update", "in the optimizer's step"),
    ],
)
def test_a_nan_is_named_where_it_was_born(given, scope, source, words):
    (finding,) = findings_of(then(2, 1, **given))
    assert (finding.name, finding.scope, finding.source) == ("nonfinite", scope, source)
    assert words in finding.message


def test_a_scalers_overflows_count_once_its_scale_has_sunk_and_from_the_step_at_which_that_began():
    steps = [step(0, scale=4.0), step(1, scale=4.0, nan_grad=1.0), step(2, scale=2.0, nan_grad=1.0)]
    assert found(steps) == []
    last = step(3, scale=1.0, nan_grad=1.0, results={BadLoss: LossFlags(has_scale_collapsed=True)})
    assert found([*steps, last]) == [("nonfinite", 1, "head")]


@pytest.mark.parametrize(
    ("steps", "name", "words"),
    [
        (steady(1, weight={"head": 3e4}), "bad_initialization", "never filled"),
        (steady(1, std=0.0, grad={"layer_0": 0.0}), "bad_initialization", "one constant"),
        (steady(1, act={"layer_3": 301.0}), "bad_initialization", "grow from layer to layer"),
        (steady(50, act={"layer_3": 9e-4}), "bad_initialization", "fades from layer to layer"),
        (steady(26, lr=0.0, update=0.0), "not_training", "has been 0 from step 0"),
        (steady(26, grad=0.0), "not_training", "every gradient has been 0"),
        (steady(41, stepped=False, idle=True), "not_training", "no optimizer has taken a step"),
        (steady(1, update=0.25 * 0.7, is_orthogonalised=True), "update_too_large", "by 70%"),
        (steady(1, update={"layer_2": 0.25 * 0.23}), "update_too_large", "by 23%"),
        (steady(9, grad={"embedding": 0.0, "layer_0": 0.0}), "no_gradient", "exactly zero"),
        (steady(26, grad={"head": 1e-9}), "no_gradient", "rounding noise"),
        (then(3, 25, update=0.0), "not_training", "though the optimizer steps"),
        (then(3, 25, update=0.0, grad=0.0), "not_training", "every gradient is 0 or None"),
        (then(3, 128, stepped=False, idle=True), "not_training", "no optimizer steps any more"),
        (steady(1, weight={"head": 1.0}, results=graph(5.6, classes=32)), "bad_initialization", "an rms of 1,"),
        (steady(7, is_coarse=True, unchanged={"embedding": 0.91}), "updates_lost", "of the embeddings"),
        (then(5, 1, grad=0.2), "gradient_spike", "all the way from the loss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checks_other_rules_speak(steps, name, words):
    (finding,) = findings_of(steps)
    assert finding.name == name
    assert words in finding.message


EXEMPT = {
    "a healthy run": lambda: steady(60),
    "a router that changes its favourite": lambda: routed(0.99, experts=(0, 1, 2)),
    "large logits with a high entropy": lambda: sharpening(1000, entropy=1),
    "outputs that were always alike": lambda: aligning(0.999, first=0.9),
    "few positions for a sparse layer": lambda: steady(3, results=relus(99, positions=8)),
    "a rise of a loss that is no cross-entropy": lambda: rebounding(5.0, results=graph(math.nan)),
    "eval mode without dropout": lambda: steady(3, results=modes("layers", has_noise=False)),
    "a line search's long steps": lambda: steady(3, update=0.25, is_searched=True),
    "lost updates at the end of a schedule": lambda: steady(9, is_coarse=True, unchanged=1.0, full_lr=1.0),
    "a converged layer in float32": lambda: then(1, 9, unchanged=1.0),
    "a gradient too small to move the weights": lambda: then(3, 60, update=0.0, grad=1e-6),
    "a hinge that is satisfied": lambda: then(3, 60, update=0.0, grad=0.0, loss=0.0),
    "a pause between two phases": lambda: then(3, 100, stepped=False, idle=True),
    "a head of variance 1 whose logits are scaled down": lambda: steady(
        1, weight={"head": 1.0}, results=graph(4, None, 32)
    ),
    "a pretrained head on a new task": lambda: steady(1, results=graph(8.0, classes=32)),
    "Muon's steps on small matrices": lambda: steady(40, weight=0.02, update=0.02, is_orthogonalised=True),
    "a NaN in the batch that does no harm": lambda: steady(3, results=BAD_ROW),
    "a tensor that is updated by hand": lambda: steady(3, unowned={"head": True}),
}


@pytest.mark.parametrize("name", EXEMPT)
def test_what_only_looks_like_a_fault_is_silent(name):
    assert found(EXEMPT[name]()) == []


@pytest.mark.parametrize(
    ("losses", "gradients", "scopes"),
    [
        pytest.param([2, 2, 2, 2, 2, 200], 9.9, [], id="under ten times the loss's rise"),
        pytest.param([2, 2, 2, 2, 2, 200], 10.1, ["model"], id="over it"),
        pytest.param([2, 2, 2, 2, 2, 200], {"layer_2": 0.11}, ["layer_2"], id="the layers after it are calm"),
        pytest.param([2, 2, 2, 2, 200, 200], 0.11, ["model"], id="a sample has had such a loss"),
        pytest.param([2, 2, 2, 2, 2, 0.02], 0.11, ["model"], id="a smaller loss"),
        pytest.param([-0.02, -0.0201, -0.02, -0.02, -0.02, 0.2], 5.0, [], id="a first reward"),
        pytest.param([-0.02, -0.0201, -0.02, -0.02, -0.02, -0.2], 5.0, [], id="a first penalty"),
        pytest.param([-2, -3, -2, -3, -3, -2.5], 0.11, ["model"], id="a usual negative loss"),
        pytest.param([0, 0, 0, 0, 0, 0], 0.11, ["model"], id="a loss that is always 0"),
    ],
)
def test_a_gradient_may_rise_as_much_as_its_loss(losses, gradients, scopes):
    steps = [step(number, loss=loss) for number, loss in enumerate(losses[:-1])]  # Their gradient is 0.01.
    steps.append(step(5, loss=losses[-1], grad=gradients))
    assert found(steps) == [("gradient_spike", 5, scope) for scope in scopes]


def test_a_loss_that_is_a_spike_excuses_no_gradient():
    steps = then(30, 1, loss=100.0, grad=1.0)
    assert [name for name, *_ in found(steps, stop_on=["gradient_spike"])] == ["loss_spike", "gradient_spike"]
    assert found(steps, checks={"loss_spike": False}) == [("gradient_spike", 30, "model")]


def test_a_cause_silences_its_symptom_unless_stop_on_names_that():
    steps = steady(5, results={Uncleared: each(True)}) + then(5, 1, grad={"layer_2": 1.0})[5:]
    assert found(steps) == found(steps, stop_on="all") == [("stale_gradients", 2, "model")]
    assert [name for name, *_ in found(steps, stop_on=["gradient_spike"])] == ["stale_gradients", "gradient_spike"]


@pytest.mark.parametrize(("verdict", "names"), [("It is so.", ["cause"]), (None, ["symptom"])])
def test_a_symptom_waits_while_its_cause_is_only_suspected(verdict, names):
    class Cause(Check):
        def examine(self, step):
            return Detection("It may be.", is_suspicion=True) if step.step < 3 else verdict

    class Symptom(Check):
        causes = ("cause",)

        def examine(self, step):
            return "It shows."

    assert found(steady(5), extra_checks=[Cause, Symptom]) == [(name, 3, "model") for name in names]


def test_a_cause_doesnt_silence_what_begins_long_after_it():
    steps = steady(3, results={Uncleared: each(True)}) + steady(33, results={Uncleared: NO})[3:]
    spike = step(33, grad={"layer_2": 1.0}, results={Uncleared: NO})
    assert [name for name, *_ in found([*steps, spike])] == ["stale_gradients", "gradient_spike"]
    assert [name for name, *_ in found([*steps[:-1], replace(spike, step=32)])] == ["stale_gradients"]


def test_dead_units_explain_a_fading_gradient_only_before_them():
    def names(dead_layer, last_faded):
        dead = {Units: UnitCounts(each(100.0), each(0.0, {dead_layer: 100.0}), each(64.0))}
        faded = dict.fromkeys(PARTS[1 : PARTS.index(last_faded) + 1], 1e-7)
        return [name for name, *_ in found(steady(5, grad=faded, results=dead))]

    assert names("layer_2", "layer_1") == ["dead_units"]
    assert names("layer_0", "layer_2") == ["dead_units", "vanishing_gradient"]


def test_a_fault_in_another_layer_is_a_new_finding_only_after_the_cooldown():
    def spikes(number):
        steps = then(5, 1, grad={"layer_2": 1.0}) + steady(number)[6:]
        return [scope for *_, scope in found([*steps, step(number, grad={"layer_1": 100.0})])]

    assert spikes(15) == ["layer_2"]
    assert spikes(16) == ["layer_2", "layer_1"]


@pytest.mark.parametrize(
    "given",
    [
        {"results": {FlatOutputs: each(0.0, {"head": 1.0})}},
        {"results": graph(100.0), "act": {"layer_3": 1e-4}},
        {"unchanged": 1.0, "update": 0.0, "grad": 1e-6},
        {"grad": {"head": 1e-9}},
        {"has_gradient": {"head": False}},
    ],
    ids=["sure of itself", "no start", "converged", "a converged layer", "a head whose turn is over"],
)
def test_a_state_that_doesnt_fit_starts_afresh_without_taking_the_resume_for_the_start(given):
    checks = runner({name: {"own": {"of another release": 1}, "unknown": 2} for name in CHECKS})
    findings = [finding for number in range(500, 560) for finding in checks.examine(step(number, **given))]
    assert findings + checks.conclude(None, is_complete=True) == []
    assert {"not_training", "no_gradient", "updates_lost"} <= set(checks.checks_that_ran())


def test_the_first_steps_after_a_resume_are_no_start_for_a_check_that_remembers_the_run():
    checks = runner()
    for snapshot in (*steady(10, results={FlatOutputs: each(0.0)}), step(499)):
        checks.examine(snapshot)
    resumed = runner(checks.memory())
    sure = {"results": graph(100.0) | {FlatOutputs: each(0.0, {"head": 1.0})}, "act": {"layer_3": 1e-4}}
    assert [finding for number in range(500, 510) for finding in resumed.examine(step(number, **sure))] == []


# For each check that needs a past, the fewest steps in which its rule can speak.
SHORTEST_RUNS = {
    "replicas_diverged": 2,
    "same_data_on_ranks": 3,
    "unregistered_parameters": 3,
    "not_training": 26,
    "weights_shrinking": 2,
    "loss_diverged": 56,
    "activation_growth": 2,
    "loss_spike": 21,
    "gradient_spike": 6,
    "router_collapse": 126,
    "dead_units": 3,
    "vanishing_gradient": 5,
    "no_gradient": 3,
}


def test_a_check_counts_as_run_only_once_it_could_have_fired():
    results = replicas() | stray(0) | relus(0) | routed(0.2)[0].results
    checks = runner()
    lengths = {}
    for snapshot in steady(126, results=results):
        checks.examine(snapshot)
        lengths = dict.fromkeys(checks.checks_that_ran(), snapshot.step + 1) | lengths
    assert {name: lengths[name] for name in SHORTEST_RUNS} == SHORTEST_RUNS
    assert {name for name in RULES if lengths.get(name) == 1} == {"bad_initialization", "nonfinite", "not_in_optimizer"}


def test_a_finding_from_before_a_resume_isnt_repeated_even_if_all_state_is_lost():
    steps = cut_before_layer_2(12)
    checks = runner(findings=findings_of(steps[:3]))
    assert [finding for snapshot in steps[3:] for finding in checks.examine(snapshot)] == []
