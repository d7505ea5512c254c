"""A history of 60 steps that is written by hand, with one of each thing that a chart must be careful with."""

import math

import numpy as np

from lit_layerstats.history.format import SKIPPED, About
from lit_layerstats.history.parts import ScalarRows
from lit_layerstats.history.writer import HistoryWriter
from lit_layerstats.layout.types import Scope
from lit_layerstats.stats.snapshot import Snapshot, SourceStats

LAST = 59
TINY = 5.393912345678901e-9
# From this step on, layer_0 has no gradient. The embedding never has one.
CUT = 30
# The gradient of layer_2 is 64% NaN at the one step, and its update is all NaN at the other.
PARTLY_NAN = 20
ALL_NAN = 50
NAN_LOSS = 40
INFINITE_LOSS = 41
SKIPPED_STEP = 12
RESUMED = 25
LAST_ABANDONED = 26

LAYERS = [Scope(f"layer_{i}", "layer", (), "layer", i) for i in range(3)]
TENSORS = [
    Scope(f"layer_1/attention/self_attn.{name}.lora_{side}.default", "tensor", (), "layer", 1, "attention")
    for name in ("q_proj", "k_proj")
    for side in "AB"
]
SCOPES = [Scope("model", "global", ()), Scope("embedding", "layer", ()), *LAYERS, *TENSORS]


def write_eventful(path, findings=(), rate=lambda step: 1e-3):
    first = HistoryWriter(str(path))
    _write(first, range(LAST_ABANDONED + 1), rate)
    second = HistoryWriter(str(path), resume_step=RESUMED, resume_attempt=0)
    second.add_findings(findings)
    _write(second, range(RESUMED, LAST + 1), rate)
    return path


def _write(writer, steps, rate):
    writer.describe(About(state="finished"))
    for step in steps:
        writer.append(
            Snapshot(step, {source: _sample(source, step) for source in ("weight", "grad", "update", "attn")})
        )
        scalars = _scalars(step, rate(step))
        codes = np.arange(len(scalars))
        values = np.array(list(scalars.values()))
        writer.add_scalars([ScalarRows(list(scalars), codes, np.full_like(codes, step), values)])
    writer.flush()


def _scalars(step, rate):
    loss = {NAN_LOSS: math.nan, INFINITE_LOSS: math.inf}.get(step, 3 - step / 100)
    scalars = {"loss": loss, "lr": rate, "logged_loss": loss, "learning_rate": rate, "logged_epoch": 0.0}
    if step % 10 == 9:
        scalars |= {f"eval_{name}": 1.0 for name in ("runtime", "samples_per_second", "steps_per_second")}
        scalars |= {"eval_loss": 3.5 - step / 100, "eval_accuracy": step / 100}
    if step == SKIPPED_STEP:
        scalars[SKIPPED] = 1.0
    return scalars


def _sample(source, step):
    scopes = LAYERS if source == "attn" else SCOPES
    if source in ("grad", "update"):
        lacking = ["embedding", "layer_0"] if step >= CUT else ["embedding"]
        scopes = [scope for scope in scopes if scope.name not in lacking]
    rows = [_row(source, scope.name, step) for scope in scopes]
    return SourceStats(tuple(scopes), {name: np.array([row[name] for row in rows], float) for name in rows[0]})


def _row(source, scope, step):
    if source == "attn":
        return {"size": 100, "entropy": 2 - step / 100}
    if (source, scope, step) == ("update", "layer_2", ALL_NAN):
        return {"size": 100, "rms": math.nan, "mean": math.nan, "nonfinite_frac": 1}
    return {
        "size": 100,
        "rms": TINY * (1 + step),
        "mean": {"layer_1": -0.25, "layer_2": 0}.get(scope, 0.5),
        "nonfinite_frac": 0.64 * ((source, scope, step) == ("grad", "layer_2", PARTLY_NAN)),
    }
