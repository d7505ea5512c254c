"""Main against what the release at commit d6235d3 logged and wrote."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lit_layerstats import load_history
from tests.release import runs

STORED = Path(__file__).with_name("d6235d3")


def stored(name):
    return json.loads(gzip.decompress((STORED / f"{name}.json.gz").read_bytes()))


def assert_as_released(found, expected, where=""):
    """Every released key with its value. A finding keeps its name, time and place, and may be worded anew."""
    if isinstance(expected, dict):
        if "advice" in expected:
            # A spike's numbers were not those of the history.
            numbers = () if expected["name"] == "gradient_spike" else ("value", "reference")
            expected = {name: expected[name] for name in ("name", "step", "scope", "source", *numbers)}
        elif "memory" not in where:  # The checks may remember more than they did.
            assert {key for key in found if not key.endswith("findings/count")} == expected.keys(), where
        for key, value in expected.items():
            assert_as_released(found[key], value, f"{where} {key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_as_released(found[index], value, f"{where} {index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-7, abs=1e-13, nan_ok=True), where
    else:
        assert found == expected, where


def assert_same_history():
    found, expected = (
        load_history(path).set_index(["step", "source", "scope"]).sort_index()
        for path in ("history", STORED / "history")
    )
    found = found.drop("units", level="source", errors="ignore")  # The evidence of `dead_units` is kept now.
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-7, atol=1e-13)
    found, expected = (
        [json.loads(line) for line in Path(path, "findings.jsonl").read_text().splitlines()]
        for path in ("history", STORED / "history")
    )
    assert_as_released(found, expected)


@pytest.mark.parametrize("name", [name for name in runs.RUNS if name != "faults"])
def test_a_run_logs_what_the_release_logged(name):
    assert_as_released(runs.RUNS[name](), stored(name))


def test_a_faulty_run_and_its_resume_give_the_releases_findings_checkpoint_and_history():
    assert_as_released(runs.RUNS["faults"](), stored("faults"))
    assert_same_history()
    ours, theirs = (torch.load(f / "twelve.ckpt", weights_only=True)["callbacks"] for f in (Path(), STORED))
    for key, state in theirs.items():
        if "history" in state:
            assert state["memory"]["gradient_spike"]["own"]["peaks"]
            state["history"] |= {"path": str(Path("history").resolve()), "id": ours[key]["history"]["id"]}
        assert_as_released({name: ours[key][name] for name in state}, state)


def test_the_releases_checkpoint_resumes_into_the_releases_history():
    """The spike at step 13 can be told only from the past that the checkpoint's check memory holds."""
    shutil.copy(STORED / "twelve.ckpt", ".")
    shutil.copytree(STORED / "history", "history")
    resumed = runs.from_the_checkpoint()
    assert ("gradient_spike", 13) in [(finding["name"], finding["step"]) for finding in resumed["findings"]]
    assert_as_released(resumed, stored("faults")["resumed"])
    assert_same_history()


def test_the_releases_pickles_load_and_go_on_working():
    objects = pickle.loads(gzip.decompress((STORED / "objects.pickle.gz").read_bytes()))
    monitor, batch_monitor = objects["monitor"], objects["batch_monitor"]
    assert (monitor.latest, batch_monitor.latest) == (objects["latest"], objects["batch"])
    assert [finding.name for finding in monitor.findings] == ["not_in_optimizer", "dead_units"]
    assert "layer_0 to layer_2" in str(monitor.layout)
    again = runs.fit(monitor, batch_monitor, faulty=True, max_steps=4, log_every_n_steps=2)["logged"]["3"]
    assert_as_released({key: again[key] for key in objects["latest"]}, objects["latest"])
    objects["tensors"].update(torch.tensor([12.0]))
    objects["layers"].update(runs.Model())
    assert objects["tensors"].compute()["norm_l2"] == 13
    assert objects["layers"].compute()["model/size"] == 2 * sum(p.numel() for p in runs.Model().parameters())


def test_cells_keep_their_identity_their_shots_and_their_loss(train):
    lines = (f"{n % 450} é {'x' * (n % 450 % 23)}\n" + "\n" * (n % 3 == 0) for n in range(500))
    Path("a.txt").write_text("".join(lines), encoding="utf-8")
    sweep = (
        "-m dataset.path=a.txt dataset.novel_path=a.txt dataset.row_length=16 model.width=8 training.base.max_steps=3 "
        "training.novel.max_steps=2 callbacks=none logger=none init=scratch phase=base,novel"
    )
    train(sweep, "ckpt_dir=new inference.output_dir=new")
    for cell in ("text/base", "text-scratch/novel/run-default/5-shot/shuffle_seed-0"):
        found, expected = (
            json.loads((root / cell / "results.json").read_text()) for root in (Path("new"), STORED / "cells/outputs")
        )
        assert (found["identity"], found["shots"]) == (expected["identity"], expected["shots"])
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    shutil.copytree(STORED / "cells", ".", dirs_exist_ok=True)
    assert "shuffle_seed-0/results.json is finished; skipped" in train(sweep, "dataset.novel_path=./a.txt")
