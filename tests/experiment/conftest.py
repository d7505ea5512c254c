import os
import shlex
import sys
from unittest import mock

import pytest

from lit_layerstats.cli.train import main


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs `lit-layerstats-train` in this process, and gives what it printed, or its one-line error."""

    def run(*overrides, fails=False):
        monkeypatch.setattr(sys, "argv", ["lit-layerstats-train", *shlex.split(" ".join(overrides))])
        with mock.patch.dict(os.environ):
            if not fails:
                main()
                return capsys.readouterr().out
            with pytest.raises(SystemExit) as stop:
                main()
        assert "\n" not in stop.value.code
        return stop.value.code

    return run
