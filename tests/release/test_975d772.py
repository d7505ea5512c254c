"""Main against what the release at commit 975d772 logged and wrote."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from lit_layerstats import compare_runs, load_scalars, make_report
from tests.release import runs_975d772 as runs
from tests.release.comparing import assert_as_released, assert_pickles_work

STORED = Path(__file__).with_name("975d772")


def stored(name):
    return json.loads(gzip.decompress((STORED / f"{name}.json.gz").read_bytes()))


@pytest.mark.parametrize("name", ["every_source", "inside_the_layers"])
def test_a_run_logs_what_the_release_logged(name):
    assert_as_released(runs.RUNS[name](), stored(name))


@pytest.mark.parametrize("fault", runs.FAULTS)
def test_a_fault_has_the_releases_finding(fault):
    expected = stored("findings")[fault]
    assert [finding["name"] for finding in expected] == [fault]
    assert_as_released(runs.findings_of(fault), expected)


@pytest.mark.parametrize("name", ["history", "watched"])
def test_the_releases_history_opens_whole(name):
    assert_as_released(runs.contents_of(STORED / name), stored("contents")[name])
    attrs = load_scalars(STORED / name).attrs
    assert (attrs["hyperparameters"]["optim.eps"], attrs["versions"]["lit_layerstats"]) == (1e-3, "0.1.0")


def test_the_releases_history_is_reported_with_its_findings_and_histograms():
    page = make_report(STORED / "history").html
    assert "gradient_spike" in page
    assert '"histograms"' in page


def test_a_run_and_its_resume_write_the_releases_history():
    found = {"first": runs.until_the_checkpoint(), "resumed": runs.from_the_checkpoint()}
    assert_as_released(found, stored("resume"))
    assert_as_released(runs.contents_of("history")["scalars"], stored("contents")["history"]["scalars"])
    assert compare_runs(STORED / "history", "history").first is None


def test_the_releases_checkpoint_resumes_into_the_releases_history():
    shutil.copy(STORED / "twelve.ckpt", ".")
    shutil.copytree(STORED / "history", "history")
    assert_as_released(runs.from_the_checkpoint(), stored("resume")["resumed"])
    assert Path("history/attempt-0002.json").exists()
    assert compare_runs(STORED / "history", "history").first is None


def test_the_releases_watcher_state_goes_on_with_its_step_finding_and_history():
    shutil.copytree(STORED / "watched", "watched")
    state = torch.load(STORED / "watcher.pt", weights_only=True)
    assert_as_released(runs.from_the_watchers_state(state), stored("watcher")["resumed"])
    assert Path("watched/attempt-0002.json").exists()
    assert compare_runs(STORED / "watched", "watched").first is None


def test_the_releases_pickles_load_and_go_on_working():
    objects = pickle.loads(gzip.decompress((STORED / "objects.pickle.gz").read_bytes()))
    assert_pickles_work(objects)


def test_the_releases_token_cache_gives_the_releases_examples():
    assert runs.cached_data() == stored("cached")
    entries = runs.cache_entries()
    assert entries.keys() == {entry.name for entry in (STORED / "cache").iterdir()}
    for name, entry in entries.items():
        shutil.rmtree(entry)
        shutil.copytree(STORED / "cache" / name, entry)
        (entry / "untouched").touch()
    assert runs.cached_data() == stored("cached")
    assert all((entry / "untouched").exists() for entry in entries.values())
