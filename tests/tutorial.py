"""Follows the tutorial as its reader does. Its test and the script that makes its pictures share this."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.manual import DOCS, blocks

TUTORIAL = DOCS / "tutorial.md"


@dataclass(frozen=True)
class Command:
    line: str
    printed: str
    quoted: list[str] = field(default_factory=list)
    """The lines of its output that the page shows."""


def follow_tutorial(folder):
    """Saves the scripts in `folder`, makes the edits, and runs each command but the install."""
    scripts = []
    commands = []
    for language, code in blocks(TUTORIAL):
        if language == "python":
            scripts.append(folder / re.match(r"# file: (.*)", code)[1])
            scripts[-1].write_text(code)
        elif language == "diff":
            _edit(scripts, code)
        elif language == "text":
            commands[-1].quoted.extend(line for line in code.splitlines() if line != "...")
        elif not code.startswith("pip install"):
            commands.append(Command(line=code.strip(), printed=run_in(folder, code)))
    return commands


def run_in(folder, command):
    """What a shell command prints, on stdout and stderr together."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def _edit(scripts, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line.startswith(sign)) for sign in "-+")
    (script,) = (script for script in scripts if script.read_text().count(f"\n{old}") == 1)
    script.write_text(script.read_text().replace(old, new))
