"""The package as users get it: in a clean venv outside the checkout, with no extras."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.xdist_group("install")]
ROOT = Path(__file__).parents[1]
FIT = """
import importlib.util, lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
from lit_layerstats import LayerStatsMonitor
L.Trainer(max_steps=50, callbacks=[monitor := LayerStatsMonitor()]).fit(BoringModel())
print(monitor.latest["model/size"], importlib.util.find_spec("rich"), importlib.util.find_spec("numba"))
"""


def run(*arguments, fails=False):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    assert bool(done.returncode) == fails, done.stderr
    return done.stderr if fails else done.stdout


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv"))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_runs(commands, source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        requirement = next(tmp_path.glob("dist/*.whl"))
    run(commands / "pip", "uninstall", "--yes", "lit-layerstats")
    run(commands / "pip", "install", "--constraint", ROOT / "constraints.txt", "torch==2.13.0", requirement)
    assert run(commands / "python", "-c", FIT).endswith("66.0 None None\n")
    assert "[nonfinite] layer_2" in run(commands / "lit-layerstats", "demo", "--fault", "nonfinite")
    assert "results.json: loss" in run(commands / "lit-layerstats-train", "training.base.max_steps=3")
    assert "pip install scikit-learn" in run(commands / "lit-layerstats-train", "dataset=digits", fails=True)
