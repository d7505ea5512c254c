"""Which rises of the loss are `loss_diverged`, and that its words are true."""

import math

import numpy as np
import pytest
import torch

from lit_layerstats.checks.loss import Graph, LossGraph
from tests.checks.built import findings_of, found, step
from tests.checks.runs import Run, findings, mlp, transformer, with_batches

pytestmark = pytest.mark.slow


def graph(cross_entropy=math.nan, *, is_hidden=False):
    return {Graph: LossGraph(None, None, cross_entropy, 32, False, False, is_hidden, is_hidden, is_hidden)}


def rebound(start=5.0, results=None, **later):
    """The loss falls to a fifth, and is back at its start from step 25, with what is given."""
    losses = [start] * 5 + [start / 5] * 20 + [start] * 50
    return [
        step(number, loss=loss, results=results or graph(loss), **(later if number >= 25 else {}))
        for number, loss in enumerate(losses)
    ]


def noise(size, count, seed=0):
    return size * np.random.default_rng(seed).normal(size=count)


NEAR_0 = {
    "rounding errors, then a KL penalty": [*noise(1e-8, 20), *np.linspace(0, 0.05, 80)],
    "a distance from the first weights": 1e-9 + np.linspace(0, 0.3, 100) ** 2,
    "advantages that shrink as the policy learns": [*noise(0.01, 5), *[-0.2] * 30, *noise(0.01, 65)],
}


@pytest.mark.parametrize("name", NEAR_0)
def test_a_loss_that_starts_near_0_may_rise_under_a_warm_up(name):
    steps = [step(n, loss=loss, lr=1e-5 * 1.06**n, results=graph()) for n, loss in enumerate(NEAR_0[name])]
    assert found(steps) == []


def test_a_loss_that_starts_near_0_can_still_explode():
    steps = [step(n, loss=loss, results=graph()) for n, loss in enumerate([*noise(1e-8, 20), *[1e3] * 60])]
    assert [name for name, *_ in found(steps, checks={"loss_spike": False})] == ["loss_diverged"]


def test_its_numbers_are_those_of_its_step_and_its_chart():
    losses = [5.0] * 5 + [1.0] * 20 + [5.0] * 50
    steps = [step(n, loss=loss, lr=1e-3 * 0.99**n, results=graph(loss)) for n, loss in enumerate(losses)]
    (finding,) = findings_of(steps)
    assert (finding.step, finding.chart.marks) == (25, (("its best", 1.0),))
    assert "was 1 at its best" in finding.message
    assert f"{1e-3 * 0.99**25:.3g} at step 25" in finding.message


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ({"lr": 3e-3}, "lower peak learning rate: it had risen from 0.001 to 0.003"),
        ({"update": 0.25 * 0.06}, "lower peak learning rate: a step changed the weights by 6%"),
        ({"weight": {"layer_2": 1.0}}, "lower peak learning rate: the updates have made layer_2's weights 4 times"),
        ({}, "Ruled out: a jump of the learning rate, and large updates"),
    ],
)
def test_a_lower_learning_rate_is_advised_only_where_the_numbers_point_to_it(later, words):
    (finding,) = findings_of(rebound(**later), checks={"update_too_large": False})
    assert words in finding.advice
    assert ("lower" in finding.advice) == bool(later)


def test_it_names_the_layer_that_moved_most():
    (finding,) = findings_of(rebound(weight={"layer_1": 0.3, "layer_2": 0.4}))
    assert "layer_2 moved most" in finding.message


@pytest.mark.parametrize(("start", "names"), [(3.5, ["loss_diverged"]), (2.0, ["loss_diverged"]), (9.0, [])])
def test_a_hidden_loss_is_a_cross_entropy_if_it_predicts_the_models_tokens_no_worse_than_a_guess(start, names):
    assert [name for name, *_ in found(rebound(start, graph(is_hidden=True)), checks={"loss_spike": False})] == names


@pytest.mark.filterwarnings("ignore:lit_layerstats. `act` and `act_grad` can")
@pytest.mark.parametrize("kind", [mlp, pytest.param(transformer, marks=pytest.mark.exhaustive)])
def test_a_run_that_is_compiled_whole_gets_the_same_finding(kind):
    def diverged(*, is_compiled):
        run = Run(kind, lambda parameters: torch.optim.Adam(parameters, 3e-3))
        with_batches(run, lambda x, y: [x, torch.randint_like(y, run.classes) if run.global_step >= 100 else y])
        run.classes = 10 if kind is mlp else 128
        if is_compiled:
            torch.compiler.reset()
            run.training_step = torch.compile(run.training_step, backend="aot_eager")
        return [(f.step, f.scope) for f in findings(run, 160, 40) if f.name == "loss_diverged"]

    assert diverged(is_compiled=True) == diverged(is_compiled=False) != []
