"""What a report is given to mark on the step axis."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lit_layerstats import load_scalars, make_report, watch
from lit_layerstats.history.parts import ScalarRows
from tests.history.samples import Training, write
from tests.report.reading import contents_of

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats")


def events(path):
    run = contents_of(make_report(path).html)["runs"][0]
    return [(event["kind"], event["first"], event["last"], event["label"]) for event in run["events"]]


def test_steps_that_skip_on_drops_are_in_the_history_and_marked_and_are_no_scalar_to_draw():
    losses = [math.nan if step in (3, 12, 13) else 1.0 for step in range(16)]
    Training(dirpath="run", checks=True, skip_on=["nonfinite"]).steps(losses).end()
    assert list(load_scalars("run").query("step_skipped == 1").step) == [3, 12, 13]
    assert events("run") == [
        ("skipped", 3, 3, "step 3 was skipped, as skip_on asks"),
        ("skipped", 12, 13, "steps 12 to 13 were skipped, as skip_on asks"),
    ]
    assert "step_skipped" not in [each["name"] for each in contents_of(make_report("run").html)["runs"][0]["scalars"]]


def test_the_step_that_a_loss_scaler_skips_is_marked():
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu")
    unchanged = []
    with watch(net, optimizer, scaler=scaler, dirpath="run", checks=False, verbose=False) as watcher:
        for step in range(6):
            before = net[0].weight.clone()
            optimizer.zero_grad()
            loss = net(torch.ones(2, 4)).square().mean()
            scaler.scale(loss * (1e38 if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            watcher.step(loss)
            unchanged += [step] * net[0].weight.equal(before)
    assert unchanged == [2]
    assert events("run") == [("skipped", 2, 2, "step 2 was skipped by the loss scaler")]


def test_a_resume_and_the_steps_that_it_abandons_are_marked_but_not_in_the_attempt_before_it():
    write("run", range(8))
    write("run", range(5, 12), resume_step=5, resume_attempt=0)
    assert events("run") == [
        ("resumed", 5, 5, "resumed at step 5"),
        ("abandoned", 5, 7, "steps 5 to 7 were abandoned in attempt 0"),
    ]
    assert events("run@0") == []


def test_a_resume_into_another_folder_is_marked():
    state = Training(dirpath="first").steps([1.0] * 4).end()
    Training(state, dirpath="second").steps([1.0] * 2).end()
    assert events("second") == [("resumed", 4, 4, "resumed at step 4")]


def test_thousands_of_skipped_steps_share_a_few_marks_that_cover_and_count_them_all():
    steps = np.arange(0, 9000, 3)
    writer = write("run", [0, 9000])
    writer.add_scalars([ScalarRows(["step_skipped"], np.zeros_like(steps), steps, np.ones(len(steps)))])
    writer.flush()
    marks = events("run")
    assert len(marks) == 200
    assert sum(1 if first == last else int(label.split()[0]) for _, first, last, label in marks) == 3000
