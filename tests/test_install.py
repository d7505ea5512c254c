"""The package as users get it: in a clean venv outside the checkout."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.commands import BAD_LINE, NANOGPT, report_of
from tests.manual import ROOT, blocks, shell_of, write_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.xdist_group("install")]
FIT = """
import importlib.util, lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
from lit_layerstats import LayerStatsMonitor
L.Trainer(max_steps=50, callbacks=[monitor := LayerStatsMonitor()]).fit(BoringModel())
print(monitor.latest["model/size"], importlib.util.find_spec("rich"), importlib.util.find_spec("numba"))
"""
WITH_THE_VARIABLE = """
import os, lightning, pytorch_lightning
os.environ["LIT_LAYERSTATS"] = "1"
print([type(each).__name__ for package in (lightning, pytorch_lightning) for each in package.Trainer().callbacks])
"""
WATCH = """
import torch
from lit_layerstats import watch
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with watch(model, optimizer, dirpath="watched") as watcher:
    for _ in range(50):
        optimizer.zero_grad()
        (loss := model(torch.randn(8, 4)).square().mean()).backward()
        optimizer.step()
        watcher.step(loss)
assert watcher.latest["model/grad/size"] == 60
"""


def run(*arguments, fails=False, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv"))
    # Compiling all that pip installs would take minutes, so the commands compile and keep what they import.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield folder / "bin"


def install(commands, *requirements):
    run(commands / "pip", "uninstall", "--yes", "lit-layerstats")
    options = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    run(commands / "pip", "install", *options, "torch==2.13.0", *requirements)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}", "clone": folder / "clone"}


def assert_that_run_names_the_bad_example(commands):
    """The script runs in a child, which shows that what attaches to children is installed too."""
    Path("train.py").write_text(NANOGPT)
    Path("start.py").write_text("import subprocess, sys\nsubprocess.check_call([sys.executable, *sys.argv[1:]])")
    printed = run(commands / "lit-layerstats", "run", "--fail-on-findings", "start.py", "train.py", "eager", fails=True)
    assert (f"train.py:{BAD_LINE}" in printed, "row 5" in printed, "Traceback" in printed) == (True, True, False), (
        printed
    )
    assert "divided 0 by 0" in (report_of(printed) / "report.html").read_text()


# The tests below share the venv, and each adds to it.
def test_the_base_install_runs_without_any_extra(commands, sources):
    install(commands, sources["wheel"])
    assert run(commands / "python", "-c", FIT).endswith("66.0 None None\n")
    assert run(commands / "python", "-c", WITH_THE_VARIABLE).count("LayerStatsMonitor") == 2
    assert "results.json: loss" in run(commands / "lit-layerstats-train", "training.base.max_steps=3")
    assert "pip install scikit-learn" in run(commands / "lit-layerstats-train", "dataset=digits", fails=True)
    assert "divided 0 by 0, for row 5" in run(commands / "lit-layerstats", "demo", "--fault", "nonfinite")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_runs_the_demo_a_script_watch_the_report_and_a_cell_of_the_manuals_sweep(commands, sources, source):
    install(commands, sources[source], "transformers")
    assert "divided 0 by 0, for row 5" in run(commands / "lit-layerstats", "demo", "--fault", "nonfinite")
    assert_that_run_names_the_bad_example(commands)
    run(commands / "python", "-c", WATCH)
    run(commands / "lit-layerstats", "report", "watched", "-o", "watched.html")
    assert "No findings from" in Path("watched.html").read_text()
    write_files()
    for line in shell_of(ROOT / "docs/few-shot.md").splitlines()[:2]:
        name, *arguments = shlex.split(line)
        run(commands / name, *(argument.partition(",")[0] for argument in arguments))
    results = json.loads(Path("outputs/labelled/novel/run-default/1-shot/shuffle_seed-0/results.json").read_text())
    assert (results["accuracy"] > 0.3, results["drift"]["layer_5"] > 0) == (True, True)  # Guessing gives 0.2.


def test_the_readmes_commands_run_as_written(commands, sources):
    """`make` is given the venv of these tests as up to date, and `make test` only a few of them."""
    for name in ("pyproject.toml", "constraints.txt"):
        os.utime(sources["clone"] / name, (0, 0))
    install(commands)
    (venv := Path("venv").absolute()).mkdir()
    (venv / "bin").symlink_to(Path(sys.executable).parent)
    for stamp in (".base", ".dev"):
        (venv / stamp).touch()
    environment = {
        "PATH": f"{commands}{os.pathsep}{os.environ['PATH']}",
        "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
    }
    environment |= {"VENV": str(venv), "PYTEST_ADDOPTS": "tests/cli/test_summarize.py", "MAKEFLAGS": ""}
    # tests/test_tutorial.py runs the sweep.
    shell = [code for language, code in blocks(ROOT / "README.md") if language == "bash" and "-train" not in code]
    printed = run("bash", "-ec", "".join(shell), cwd=sources["clone"], env=os.environ | environment)
    expected = ["divided 0 by 0, for row 5", "No findings", " passed"]
    assert [text for text in expected if text not in printed] == []
