import pytest
from click.testing import CliRunner

from lit_layerstats.cli.main import main


@pytest.fixture
def command():
    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        assert not fails or len(result.stderr.splitlines()) == 1
        return result

    return run
