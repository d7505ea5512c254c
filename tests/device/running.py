"""A small mixture of experts, and a plain loop that trains it on any device."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from lit_layerstats import watch
from tests.device.standin import counting
from tests.release import runs
from tests.release.runs_975d772 import LanguageModel

QUIET = {"history": False, "verbose": False}
STATISTICS = ["rms", "mean", "absmax", "size", "similarity", "dead_frac", "saturated_frac"]
OF_THE_SOURCES = ["ratio", "entropy", "logit_max", "log_z", "load", "spectral_norm"]
EVERYTHING = QUIET | {
    "sources": "all",
    "stats": STATISTICS + OF_THE_SOURCES,
    "detail": "tensor",
    "histograms": True,
    "every_n_train_steps": 2,
}


def language_model(device, dropout=0.0):
    model = LanguageModel().float().to(device)
    for layer in model.layers:
        layer.dropout.p = dropout
    return model


@dataclass
class Run:
    bits: list = field(default_factory=list)  # The losses, then the weights and the next random numbers.
    steps: dict = field(default_factory=dict)  # What was logged.
    counts: list = field(default_factory=list)  # Of each step.
    findings: list = field(default_factory=list)


def train(model, device, options, *, steps=4, autocast=None, fused=None, first_scale=1024.0):
    """The batch is on `device`. With `options=None`, nothing watches."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, foreach=None if fused else False, fused=fused)
    kind = torch.device(device).type
    scaler = torch.amp.GradScaler(kind, first_scale, enabled=autocast == torch.float16)
    batch = next(iter(runs.batches()))
    ids, mask = batch["input_ids"].to(device), batch["attention_mask"].to(device)
    run, losses = Run(), []

    def log(values, step):
        run.steps[step] = dict(values)

    watching = watch(model, optimizer, scaler=scaler, log=log, **options) if options else contextlib.nullcontext()
    with watching as watcher:
        for _ in range(steps):
            with counting() as counts:
                with torch.autocast(kind, autocast, enabled=autocast is not None):
                    logits = model(ids, mask)
                    loss = F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten().to(logits.device))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if watcher:
                    watcher.record("first_logit", logits[..., 0], mask)
                    watcher.step(loss)
            losses.append(loss.detach())
            run.counts.append(counts)
    draws = [torch.rand(2), torch.rand(2, device=device)]
    run.bits = [tensor.tolist() for tensor in (*losses, *model.parameters(), *draws)]
    run.findings = watcher.findings if watcher else []
    return run
