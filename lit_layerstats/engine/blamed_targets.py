"""Tells when a bad step is the targets' fault, and turns its finding into `bad_targets`."""

import re
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.capture.autograd import SAVED_VALUES, is_plain, operation, saved_integer, saved_tensor
from lit_layerstats.capture.operations import Line
from lit_layerstats.checks.evidence import PROBABILITY_RANGE, Evidence, bars
from lit_layerstats.checks.finding import Chart, Finding
from lit_layerstats.checks.loss_sum import RESHAPES, SELECTIONS
from lit_layerstats.sandbox.explanations import NO_TARGETS_ADVICE, OF_NEGATIVE_TARGET, OF_NO_TARGETS
from lit_layerstats.sandbox.origin import describe_call

# A cross-entropy is looked for behind this many of these operations. That is done on every step.
_MOST_NODES = 12
_AVERAGING = RESHAPES | SELECTIONS | {"Add", "Div", "Mean", "Mul", "Sum"}
_WITH_REAL_TARGETS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropyWithLogits")
_OF_NOTHING = ("divided 0 by 0", "took the mean of no values")
_NEGATIVE = re.compile(rf"{OF_NEGATIVE_TARGET}, (\S+),")
_REFUSED = re.compile(r"Target -?\d+ is out of bounds|all elements of target should be between 0 and 1")
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


@dataclass(frozen=True)
class LossTargets:
    """What a loss of torch's compares with. Backward frees them before anything shows that the loss is a NaN."""

    values: Tensor
    ignore_index: int | None
    """None unless they are the classes of a cross-entropy."""

    def are_all_ignored(self) -> bool:
        """It waits for the device."""
        return self.ignore_index is not None and bool((self.values == self.ignore_index).all())

    def first_bad_row(self) -> int | None:
        """Of those that hold a NaN or an infinity. It waits for the device."""
        places = self.values.detach().isfinite().logical_not().nonzero()
        return int(places[0, 0]) if places.numel() else None


def targets_of(loss: Tensor) -> LossTargets | None:
    """None unless the loss is an average of one cross-entropy, or else of one loss with real targets, beside others."""
    nodes: list[Any] = [loss.grad_fn]
    of_classes = []
    of_reals = []
    for node in nodes:
        name = operation(node)
        if name in ("NllLoss", "NllLoss2D"):
            of_classes.append(node)
        elif name in _WITH_REAL_TARGETS:
            of_reals.append(node)
        elif name in _AVERAGING and len(nodes) < _MOST_NODES:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    found = of_classes or of_reals
    if len(set(found)) != 1 or not SAVED_VALUES.works():
        return None
    with suppress(RuntimeError):  # The graph may have been freed, or its targets changed.
        values = saved_tensor(found[0], "target")
        if values is not None and is_plain(values):
            return LossTargets(values, saved_integer(found[0], "ignore_index") if of_classes else None)
    return None


def blaming_targets(finding: Finding, targets: LossTargets | None) -> Finding:
    """The finding of a NaN as `bad_targets`, if no target counted or one was out of range; else unchanged."""
    if finding.source == "act" and OF_NO_TARGETS in finding.message:
        return replace(finding, name="bad_targets", chart=_chart_of_ignored(targets))
    if finding.source == "act" and (negative := _NEGATIVE.search(finding.message)):
        target = {"the target whose log was taken": float(negative[1])}
        evidence = bars("the soft labels", target, levels=PROBABILITY_RANGE)
        return replace(finding, name="bad_targets", chart=Chart(evidence=evidence))
    is_unexplained = finding.op is None and finding.tensor is None
    may_be_average = is_unexplained or any(words in finding.message for words in _OF_NOTHING)
    if finding.source != "act" or not may_be_average or targets is None or not targets.are_all_ignored():
        return finding
    opening = f"The loss went non-finite at step {finding.step}." if is_unexplained else finding.message
    message = f"{opening} No target of that batch counts: all of them are the ignore_index {targets.ignore_index}."
    return replace(
        finding, name="bad_targets", message=message, advice=NO_TARGETS_ADVICE, chart=_chart_of_ignored(targets)
    )


def _chart_of_ignored(targets: LossTargets | None) -> Chart:
    """For targets that are known to be ignored, all of them. So their shape is enough, and the device isn't asked."""
    if targets is None or targets.ignore_index is None:
        return Chart()
    counts = {"that count": 0, f"that are the ignore_index {targets.ignore_index}": targets.values.numel()}
    return Chart(evidence=bars("the batch's targets", counts))


def refused_targets(error: BaseException | None, step: int) -> Finding | None:
    """For the error with which a loss on the CPU refuses a target that is out of range."""
    refusal = _REFUSED.search(str(error)) if isinstance(error, IndexError | RuntimeError) else None
    if error is None or refusal is None:
        return None
    line = _innermost_line(error)
    subject = "the loss" if line is None else describe_call("the loss", str(line), line.text(), None)
    advice = "A binary loss needs targets from 0 to 1: divide a mask by 255, and map other labels to 0 and 1."
    if isinstance(error, IndexError):
        advice = "Number the classes from 0, give the head an output for each, and mark the rest with ignore_index."
    return Finding(
        name="bad_targets",
        step=step,
        scope="batch",
        source="batch",
        value=1.0,
        reference=0.0,
        message=f"At step {step}, {subject} was given a target that is out of range: {refusal.group()}.",
        advice=advice,
        line=None if line is None else str(line),
        code=None if line is None else line.text(),
        chart=Chart(evidence=_refused_counts(error)),
    )


def _refused_counts(error: BaseException) -> Evidence | None:
    """From the arguments of the function of torch.nn.functional that has raised, if that is the innermost frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_globals.get("__name__") != "torch.nn.functional":
        return None
    arguments = frames[-1].f_locals
    scores = arguments.get("input")
    targets = arguments.get("target")
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor) and is_plain(targets) and targets.is_cpu):
        return None
    greatest = 1
    if "ignore_index" in arguments:
        greatest = scores.shape[min(1, scores.dim() - 1)] - 1
        targets = targets[targets != arguments["ignore_index"]]
    counts = {
        "under 0": targets < 0,
        f"from 0 to {greatest}, as the loss needs": (targets >= 0) & (targets <= greatest),
        f"over {greatest}": targets > greatest,
    }
    if targets.is_floating_point():
        counts["NaN"] = targets.isnan()
    return bars("the batch's targets", {name: int(flags.sum()) for name, flags in counts.items()})


def _innermost_line(error: BaseException) -> Line | None:
    """Outside torch and this package."""
    line = None
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if not any(map(Path(code.co_filename).is_relative_to, _LIBRARIES)):
            line = Line(code, entry.tb_lasti, entry.tb_lineno)
        entry = entry.tb_next
    return line
