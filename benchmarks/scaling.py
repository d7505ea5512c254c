"""Start-up and sampling against the number of tensors, and the cost of the import: python benchmarks/scaling.py"""

import logging
import statistics
import subprocess
import sys
import time
import warnings

import lightning as L
import torch
from tabulate import tabulate
from timing import machine
from torch import nn

from lit_layerstats import LayerStatsMonitor

IMPORT = """
import time, lightning
start = time.perf_counter()
from lit_layerstats import LayerStatsMonitor
print(time.perf_counter() - start)
"""


class Many(L.LightningModule):
    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))) for _ in range(tensors // 20))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return sum(layer(x).sum() for layer in self.layers)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4)


class Timed(LayerStatsMonitor):
    """Adds up the time in the hooks of each step."""

    def __init__(self) -> None:
        super().__init__(every_n_train_steps=1, history=False, verbose=False, checks={"vanishing_gradient": False})
        self.seconds = {}
        for name in ("on_fit_start", "on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
            setattr(self, name, self.timed(name, getattr(self, name)))

    def timed(self, name, hook):
        def run(*args):
            start = time.perf_counter()
            hook(*args)
            self.seconds.setdefault(name, []).append(time.perf_counter() - start)

        return run


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(machine())
    rows = []
    for tensors in (200, 2000, 20_000):  # The first is a warm-up.
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
        trainer = L.Trainer(accelerator="cpu", max_steps=7, callbacks=[monitor := Timed()], **quiet)
        trainer.fit(Many(tensors), torch.utils.data.DataLoader(torch.randn(7, 8)))
        start = monitor.seconds.pop("on_fit_start")[0]
        sample = statistics.median(map(sum, zip(*monitor.seconds.values(), strict=True)))
        rows.append([f"{tensors:,}", f"{start:.2f} s", f"{sample * 1e3:.0f} ms"])
    print(tabulate(rows[1:], ["tensors", "start-up", "one sample"], "github", disable_numparse=True))
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"Importing LayerStatsMonitor after Lightning: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
