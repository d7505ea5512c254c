"""The group of commands."""

import subprocess
import sys

HELP = """
import sys
from lit_layerstats.cli.main import main

main(["--help"], standalone_mode=False)
print("imported:", *sorted({"fsspec", "numpy", "pandas", "torch"} & set(sys.modules)))
"""


def test_help_lists_every_command_and_waits_for_no_heavy_library():
    printed = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, check=True).stdout
    *commands, imported = printed.partition("Commands:\n")[2].splitlines()
    assert {"compare", "demo", "explain", "inspect", "report", "summarize"} <= {line.split()[0] for line in commands}
    assert imported == "imported:"
