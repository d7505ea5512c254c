"""The package declares what it imports, and its tests fail at something deprecated or at a download."""

import ast
import contextlib
import re
import socket
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from tests.manual import ROOT
from tests.offline import offline
from tests.ranks import run_on_ranks

# The package's own ways to import by name.
IMPORTERS = {"import_module", "require", "library"}
# The packages whose distribution has another name.
DISTRIBUTIONS = {
    "PIL": "pillow",
    "hydra": "hydra-core",
    "markdown_it": "markdown-it-py",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}


def imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [] if node.level else [node.module]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) in IMPORTERS:
        return [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return []


def normalized(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_package_that_is_imported_is_declared():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = set(map(normalized, [project["name"], *project["dependencies"], *extras]))
    trees = (ast.parse(path.read_text()) for path in (ROOT / "lit_layerstats").rglob("*.py"))
    packages = {name.partition(".")[0] for tree in trees for node in ast.walk(tree) for name in imported_by(node)}
    needed = {normalized(DISTRIBUTIONS.get(package, package)) for package in packages - sys.stdlib_module_names}
    assert {"torch", "pyyaml", "transformers"} <= needed
    assert needed - declared == set()


def modules_whose_deprecations_raise():
    raising = []
    for module in ("lit_layerstats.engine.engine", "lightning.pytorch.trainer"):
        for category in (DeprecationWarning, FutureWarning):
            try:
                warnings.warn_explicit("this will go", category, "file.py", 1, module=module)
            except category:
                raising.append(module)
    return raising


def test_a_deprecation_fails_a_test_only_if_our_code_causes_it():
    assert modules_whose_deprecations_raise() == ["lit_layerstats.engine.engine"] * 2


@pytest.mark.xdist_group("ranks")
def test_a_deprecation_that_our_code_causes_fails_on_every_rank():
    assert run_on_ranks(modules_whose_deprecations_raise, 2) == [["lit_layerstats.engine.engine"] * 2] * 2


@pytest.mark.parametrize("how", ["by name", "by address"])
def test_a_download_fails_a_test_even_if_its_refusal_is_caught(how):
    def download():
        with offline(), socket.socket() as connection, contextlib.suppress(OSError):
            if how == "by name":
                socket.getaddrinfo("hub.invalid", 443)
            else:
                connection.connect(("192.0.2.1", 443))

    with (
        mock.patch.object(socket, "getaddrinfo") as look_up,
        mock.patch.object(socket.socket, "connect") as connect,
        pytest.raises(AssertionError, match="needs no network"),
    ):
        download()
    assert (look_up.called, connect.called) == (False, False)


def test_the_makefile_names_only_tests_that_exist():
    """CI doesn't run every target."""
    command = ["make", "--dry-run", "test-oldest", "test-newest", "test-deepspeed", "test-old-triton", "test-device"]
    paths = set(re.findall(r"(?<= )tests/\S+", subprocess.check_output(command, cwd=ROOT, text=True)))
    assert "tests/integrations/test_deepspeed.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
