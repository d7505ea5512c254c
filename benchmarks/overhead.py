"""Whole training steps under each monitor, logger included: python benchmarks/overhead.py [--device cuda]

The monitors take turns on the steps of one fit. Each turn is a sampled step, so its cost over the plain step of the
same round, divided by the interval, is what the monitor adds to a run.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from peers import GradNorm, PerTensorLoop, installed_peers
from tabulate import tabulate
from timing import machine

from lit_layerstats import LayerStatsMonitor

INTERVAL = 50
EVERY_STEP = ("ours, a step that isn't sampled", "ours, record_every_step")
HOOKS = (
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Task(L.LightningModule):
    def __init__(self, device: str) -> None:
        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
        if device == "cuda":
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch, labels=batch["input_ids"], use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


class Recording(LayerStatsMonitor):
    """Does at once the host's work that it would do at the next logged step."""

    def on_train_batch_end(self, *args) -> None:
        super().on_train_batch_end(*args)
        self.state_dict()


class Turns(L.Callback):
    def __init__(self, cases: dict[str, L.Callback], device: str) -> None:
        self.cases, self.device, self.seconds, self.in_hooks = cases, device, {}, {}
        for hook in ("setup", "on_fit_start", "on_train_start"):
            setattr(self, hook, lambda *args, hook=hook, **kw: [getattr(c, hook)(*args, **kw) for c in cases.values()])
        for hook in HOOKS:
            setattr(self, hook, lambda *args, hook=hook: self.forward(hook, *args))

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def forward(self, hook: str, trainer: L.Trainer, task: Task, *args) -> None:
        if hook == HOOKS[0]:
            self.name = list(self.cases)[trainer.global_step % len(self.cases)]
            getattr(self.cases[self.name], "attach", lambda task: None)(task)
            self.start, self.spent = self.now(), 0.0
        start = time.perf_counter()
        getattr(self.cases[self.name], hook)(trainer, task, *args)
        self.spent += time.perf_counter() - start
        if hook == HOOKS[-1]:
            self.seconds.setdefault(self.name, []).append(self.now() - self.start)
            self.in_hooks.setdefault(self.name, []).append(self.spent)
            getattr(self.cases[self.name], "detach", lambda task: None)(task)


def monitors() -> dict[str, L.Callback]:
    def ours(kind=LayerStatsMonitor, **options) -> L.Callback:
        return kind(**{"every_n_train_steps": 1, "verbose": False} | options)

    return {
        "no monitor": L.Callback(),
        EVERY_STEP[0]: ours(every_n_train_steps=0),
        "ours, default": ours(),
        "ours, weight and grad": ours(sources=["weight", "grad"]),
        "ours, every source": ours(sources=["weight", "grad", "update", "act", "act_grad", "optim"]),
        "ours, histograms": ours(histograms=True),
        EVERY_STEP[1]: ours(Recording, every_n_train_steps=0, record_every_step=True, history=False),
        "Lightning's grad_norm": GradNorm(),
        "a loop of eight statistics": PerTensorLoop(),
        **installed_peers(),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device, shape = arguments.device, (4, 2048) if arguments.device == "cuda" else (4, 128)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(WANDB_DIR=folder, WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
        turns = Turns(monitors(), device)
        steps = len(turns.cases) * (arguments.rounds + 1)
        rows = [
            {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(30_000, (steps, *shape))
        ]
        options = {"precision": "bf16-mixed" if device == "cuda" else "32-true", "logger": TensorBoardLogger(folder)}
        quiet = dict.fromkeys(["enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
        trainer = L.Trainer(accelerator=device, devices=1, max_steps=steps, callbacks=[turns], **options, **quiet)
        trainer.fit(Task(device), torch.utils.data.DataLoader(rows, batch_size=None))
        for case in turns.cases.values():
            case.teardown(trainer, trainer.lightning_module, "fit")
    plain, table = turns.seconds.pop("no monitor")[1:], []
    for name, seconds in turns.seconds.items():
        shares = [ours / base - 1 for ours, base in zip(seconds[1:], plain, strict=True)]
        low, middle, high = statistics.quantiles(shares, n=4)
        in_hooks, added = statistics.median(turns.in_hooks[name][1:]), middle / (1 if name in EVERY_STEP else INTERVAL)
        table.append([name, f"{middle:+.1%} ({low:+.1%} to {high:+.1%})", f"{in_hooks * 1e3:.1f} ms", f"{added:+.2%}"])
    print(f"{machine(device)}; a plain step takes {statistics.median(plain) * 1e3:.0f} ms; {arguments.rounds} rounds")
    print(
        tabulate(
            table, ["monitor", "one step (quartiles)", "in callback hooks", "the run"], "github", disable_numparse=True
        )
    )


if __name__ == "__main__":
    main()
