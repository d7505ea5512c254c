"""The examples of the README, the manual and the notebooks."""

import doctest
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import lit_layerstats
from lit_layerstats import experiment
from lit_layerstats.cli.main import main
from tests.manual import DOCS, PAGES, ROOT, blocks, run_python, run_shell, write_files

PUBLIC = [
    *(f"lit_layerstats.{name}" for name in lit_layerstats.__all__),
    *(f"lit_layerstats.experiment.{name}" for name in experiment.__all__),
    "lit_layerstats.integrations.transformers.LayerStatsCallback",
]
# The languages of blocks that hold no commands.
NO_SHELL = {"python", "yaml", "text", "diff", "{eval-rst}"}
NOTEBOOKS_IN_CI = ("follow_a_nan", "metric_and_batch")


@pytest.fixture
def with_commands(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.filterwarnings(r"ignore:lit_layerstats. \[(hot_layers?|input_jump|mostly_negative)\]")
@pytest.mark.filterwarnings(r"ignore:lit_layerstats. \[nonfinite\] At step 12, .*bad-steps")
@pytest.mark.parametrize("may_download", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_python_examples_run(may_download):
    # That page needs other libraries, so tests/libraries runs it.
    pages = [page for page in PAGES if page.name != "libraries.md"]
    names = run_python(*(page for page in pages if may_download or ".from_pretrained(" not in page.read_text()))
    assert names["monitor"].findings == []


def assert_examples_hold(examples):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in examples:
        runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)


@pytest.mark.parametrize("path", PUBLIC)
def test_a_public_name_has_an_example_that_runs_as_it_stands(path):
    docstring = inspect.getdoc(pkgutil.resolve_name(path))
    assert "\nExample:\n" in docstring
    assert_examples_hold([doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, path, None, 0)])


def test_the_examples_in_other_docstrings_hold():
    public_names = {path.rpartition(".")[2] for path in PUBLIC}
    examples = []
    for path in sorted(ROOT.glob("lit_layerstats/**/*.py")):
        if ">>> " in path.read_text():
            module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
            examples += doctest.DocTestFinder().find(module)
    assert_examples_hold(each for each in examples if each.name.rpartition(".")[2] not in public_names)


def test_the_reference_has_every_public_name_and_no_other():
    listed = re.findall(r"^\.\. auto\w+:: ([\w.]+)", (DOCS / "reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def test_the_table_of_commands_has_every_command_and_no_other():
    listed = re.findall(r"^\| `lit-layerstats (\w+)", (DOCS / "commands.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(main.commands)


def test_every_shell_block_has_a_test():
    """tests/test_install.py runs the README's, and tests/test_tutorial.py the tutorial's."""
    languages = {page: {language for language, _ in blocks(page)} - NO_SHELL for page in PAGES}
    tested = [ROOT / "README.md", DOCS / "tutorial.md", *(DOCS / name for name in PRINTED)]
    assert {page: others for page, others in languages.items() if others} == {page: {"bash"} for page in tested}


def make_two_runs():
    run_python(ROOT / "README.md", DOCS / "comparing.md")


def make_checkpoints():
    import peft
    import torch
    import transformers

    first, last = (torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).state_dict() for _ in range(2))
    for name, content in {"first.ckpt": first, "last.ckpt": last, "both.pt": {"model": first, "ema": last}}.items():
        torch.save(content, name)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained("my-adapter")


def make_the_table():
    subprocess.run([sys.executable, "docstrings.py"], check=True)


# For each page with commands, by its path in docs/: what they need beforehand, and patterns of what they print.
PRINTED = {
    "comparing.md": (make_two_runs, ["layer_1", "exit status 1"]),
    "report.md": (make_two_runs, ["report.html", "both.html"]),
    "run.md": (list, [r"step 30: \[nonfinite\] .*fit_curve.py:8.* row 3", "exit status 1"]),
    "inspect.md": (make_checkpoints, ["layer_5", "update", '"layer_0/rms"']),
    "experiments.md": (
        make_the_table,
        ["lr-2e-05 +accuracy", "Best value: 0", "digits +accuracy +5 +3 ", "points +loss +5 +1 "],
    ),
    # At each k, the interval of the gain over random weights lies above 0.
    "few-shot.md": (list, [rf"labelled +accuracy +{k} +3 .* 3 +\+0\.\d+ +\+0\.\d+ to" for k in (1, 4, 16)]),
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("with_commands")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.exhaustive) if name == "few-shot.md" else name for name in PRINTED]
)
def test_a_pages_commands_run_as_written(name):
    prepare, patterns = PRINTED[name]
    write_files()
    prepare()
    printed = run_shell(DOCS / name)
    assert [pattern for pattern in patterns if not re.search(pattern, printed)] == [], printed
    shutil.rmtree("checkpoints", ignore_errors=True)  # Gigabytes, which pytest would keep.


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("with_commands")
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=() if path.stem in NOTEBOOKS_IN_CI else pytest.mark.exhaustive)
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_a_notebook_runs_and_draws(path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=1200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
