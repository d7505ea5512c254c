"""The app's time and memory on large files, and over a long sweep: python benchmarks/data_size.py [files] [sweep]

It needs Linux, and 10 GB of room in the temporary folder.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from tabulate import tabulate

COMMAND = str(Path(sys.executable).with_name("lit-layerstats-train"))
GIB = 1 << 30


def write_text(path: Path, megabytes: int, line_length: int) -> None:
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(megabytes):
            letters = generator.choice(np.frombuffer(b"abcdefghijklmnopqrstuvwxyz    ", np.uint8), 10**6)
            letters[generator.random(10**6) < 1 / line_length] = ord("\n")
            file.write(letters.data)


def write_fasta(path: Path, count: int) -> None:
    generator, residues = np.random.default_rng(0), np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)
    with path.open("wb") as file:
        for number in range(count):
            file.write(b">p%d\n%s\n" % (number, residues[generator.integers(20, size=350)].tobytes()))


def measure(folder: str, *overrides: str) -> tuple[float, float]:
    """The seconds and the peak resident memory of the whole command."""
    start = time.perf_counter()
    process = subprocess.Popen([COMMAND, *overrides], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the command failed with {overrides}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / GIB


def files() -> None:
    cases = {
        "1 MB of text, lines of 60 bytes": lambda path: write_text(path, 1, 60),
        "250 MB": lambda path: write_text(path, 250, 60),
        "1 GB": lambda path: write_text(path, 1000, 60),
        "1 GB, lines of 12 bytes": lambda path: write_text(path, 1000, 12),
        "500,000 FASTA records of 350 residues": lambda path: write_fasta(path, 500_000),
    }
    rows = []
    for name, write in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "data"))
            first, second = (measure(folder, "dataset.path=data", f"task_name={task}") for task in "ab")
        rows.append([name, f"{first[0]:.0f} s", f"{first[1]:.2f} GiB", f"{second[0]:.0f} s", f"{second[1]:.2f} GiB"])
    print(tabulate(rows, ["file", "first cell", "its peak", "a later cell", "its peak"], "github"))


def sweep() -> None:
    model = "model.width=384 model.depth=6 model.heads=6 training.novel.max_steps=2 training.novel.batch_size=2"
    cells = "-m phase=novel init=scratch dataset.novel_path=data k_shot=1,2,4 shuffle_seed=range(20)"
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "data"), 1, 20)
        process = psutil.Popen(
            [COMMAND, *cells.split(), *model.split()],
            cwd=folder,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
        )
        sizes = [process.memory_info().rss / GIB for line in process.stdout if b"results.json" in line]
        if process.wait():
            raise RuntimeError("the sweep failed")
    rows = [[f"{start + 1} to {start + 10}", f"{max(sizes[start : start + 10]):.2f} GiB"] for start in range(0, 60, 10)]
    print(tabulate(rows, ["cells of a model of 10.9M parameters", "most memory at a cell's end"], "github"))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["files", "sweep"]:
        {"files": files, "sweep": sweep}[part]()
