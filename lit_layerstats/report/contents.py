"""Everything that a report's page shows, as plain values: which runs it draws, its notes, and its glossary."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from lit_layerstats._failures import warn
from lit_layerstats.history.format import StoredFinding
from lit_layerstats.history.reader import ALL_STEPS, Reader, Steps
from lit_layerstats.report.charts import Budget, ChartedRun, findings_in_words
from lit_layerstats.report.explanations import explanations_of
from lit_layerstats.report.runs import (
    Attempt,
    NamedRun,
    abandoned_attempts,
    descriptions,
    gather,
    has_failed,
    settings_table,
    to_compare,
)
from lit_layerstats.report.sweep import CellResult, summarize_sweep

# In base64 and with the names, this many bytes of numbers keep a page under 15 MB. With `--steps` it may be larger.
_ROOM = 10_000_000
_ROOM_WITH_STEPS = 50_000_000
_MOST_RUNS = 40
_MOST_COMPARED = 8
_MOST_ATTEMPTS = 8

# The glossary: what the page says of each source and statistic, where the reader chooses it.

_SOURCES = {
    "weight": "The parameters, after the step.",
    "effective": "The weights that modules compute with under weight norm, spectral norm and the like.",
    "grad": "The gradients: accumulated, reduced over ranks and unscaled, before any clipping.",
    "update": "The weights after the step minus the weights before it.",
    "act": "Each layer's output, without padding, over all micro-batches and ranks.",
    "act_grad": "The gradient of the loss with respect to each layer's output.",
    "attn": "The logits and the entropy of attention, by layer and by head.",
    "logits": "The model's logits, without padding.",
    "routing": "The experts that an MoE layer chose for real tokens.",
    "spectrum": "The singular values of the weight matrices.",
    "drift": "The weights against their values when the run began.",
    "recorded": "The tensors that were passed to record().",
    "saturation": "The outputs of tanh and sigmoid. Kept only where a finding cites it.",
    "spread": "How far apart different examples' outputs are. Kept only where a finding cites it.",
    "units": "The ReLU units that follow each tensor. Kept only where a finding cites it.",
    "replicas": "The copies of each tensor on different ranks. Kept only where a finding cites it.",
}
_OPTIMIZER_STATE = "A tensor that the optimizer keeps for each parameter, under the optimizer's own name for it."

_MAGNITUDES = {
    "rms": "The root mean square: the usual size of an element, whatever their number.",
    "ratio": "The L2 norm over that of the weights. For an update, about 1e-3 is usual.",
    "norm_l2": "The square root of the sum of squares. It grows with the number of elements.",
    "norm_l1": "The sum of the magnitudes.",
    "std": "The standard deviation.",
    "absmax": "The largest magnitude. float16 overflows at 65,504.",
    "abs_p50": "The median magnitude.",
    "abs_p99": "The magnitude that 1 element in 100 exceeds.",
    "abs_p999": "The magnitude that 1 element in 1,000 exceeds.",
    "spectral_norm": "The largest singular value. It usually grows slowly, and levels off under weight decay.",
    "stable_rank": "About how many directions a matrix uses. It usually falls, and stays well over 1.",
    "gap": "How far two ranks' copies are apart, as a fraction of the tensor's rms. It should be 0.",
}
"""These are drawn on a log scale."""
_OTHER_STATISTICS = {
    "mean": "The mean of the finite elements.",
    "min": "The least finite element.",
    "max": "The greatest finite element.",
    "kurtosis": "How heavy the tails are: 0 for a normal distribution, and large with outliers.",
    "zero_frac": "The fraction of elements with a magnitude under 1e-10.",
    "nonfinite_frac": "The fraction of elements that are NaN or infinite. It should be 0.",
    "underflow_fp16": "The fraction of non-zero elements that a cast to float16 would turn to zero.",
    "underflow_fp8": "The fraction of non-zero elements that a scaled cast to float8 (e4m3) would turn to zero.",
    "logit_max": "The largest logit that softmax saw. It usually levels off in the tens.",
    "entropy": "In nats, of the attention weights or of the experts' fractions. Near 0, all goes to one key or expert.",
    "entropy_min": "The entropy of the lowest head. A few heads near 0 are usual.",
    "log_z": "The mean logsumexp of the logits. It should not run away in either direction.",
    "load_max": "The busiest expert's fraction of the choices. Within a few times 1 / experts is usual.",
    "load": "One expert's fraction of the choices.",
    "unused_frac": "The fraction of experts that got no token.",
    "similarity": "The mean cosine between different examples' outputs. It should not close in on 1.",
    "dead_frac": "The fraction of ReLU units that never fired in the step. Under half is usual.",
    "saturated_frac": "The fraction of tanh's and sigmoid's outputs that lie where the function is flat.",
}


@dataclass(frozen=True, eq=False)
class _Entry:
    """A run that the page draws, or an abandoned attempt of one."""

    name: str
    reader: Reader
    findings: list[StoredFinding]
    has_failed: bool
    is_abandoned: bool = False


def contents_of(paths: Sequence[str], span: Steps) -> dict[str, Any]:
    named, cells = gather(paths)
    notes = [_trouble_of(cell) for cell in cells if cell.trouble]

    def notify(run: NamedRun, message: str) -> None:
        warn(message)
        note = message.replace(run.stored.folder.url, run.name)
        if note not in notes:
            notes.append(note)

    readers = {run: Reader(run.stored, partial(notify, run)) for run in named}
    entries = {}
    for run, reader in readers.items():
        findings = reader.findings()
        entries[run] = _Entry(run.name, reader, findings, has_failed=has_failed(reader, findings))
    attempts = {run: list(abandoned_attempts(reader, partial(notify, run))) for run, reader in readers.items()}

    def concern(run: NamedRun) -> tuple[bool, bool]:
        return entries[run].has_failed, any(attempt.went_wrong for attempt in attempts[run])

    # The baseline comes first, and then the runs in which something is or was wrong.
    ranked = named[:1] + sorted(named[1:], key=concern, reverse=True)
    if len(ranked) > _MOST_RUNS:
        notes.append(
            f"{_MOST_RUNS} of {len(ranked)} runs are in the report, those that failed first: name runs to see others"
        )
        warn(notes[-1])
    shown = {run: attempts[run] for run in ranked[:_MOST_RUNS]}
    drawn = [entries[run] for run in shown] + _attempts_to_draw(shown)
    compared = [entries[run] for run in to_compare(list(shown), is_sweep=bool(cells))[:_MOST_COMPARED]]
    encoded = _encode_runs(drawn, compared, span)

    if span != ALL_STEPS:
        notes.insert(0, f"The charts have only steps {_in_words(span)}.")
    if cuts := {run["note"] for run in encoded} - {""}:
        notes.append(f"To keep the page small, {min(cuts)}. A report of fewer runs, or with --steps, has more room.")
    return {
        "title": _title(named, cells),
        "notes": notes,
        "runs": encoded,
        "abandoned": [_described(run, attempt) for run in shown for attempt in shown[run]],
        "differing": settings_table([entry.reader.about() for entry in drawn]),
        "explanations": explanations_of(finding["name"] for entry in drawn for finding in entry.findings),
        "sweep": [asdict(group) for group in summarize_sweep(cells)],
        "glossary": {
            "sources": _SOURCES,
            "optimizerState": _OPTIMIZER_STATE,
            "statistics": _MAGNITUDES | _OTHER_STATISTICS,
            "magnitudes": list(_MAGNITUDES),
        },
    }


def _title(named: list[NamedRun], cells: list[CellResult]) -> str:
    if len(named) == 1:
        return named[0].name
    is_sweep = cells and not (named and all(run.is_singled_out for run in named))
    return "k-shot sweep" if is_sweep else f"{len(named)} runs"


def _encode_runs(entries: list[_Entry], compared: list[_Entry], span: Steps) -> list[dict[str, Any]]:
    """The first entry is the baseline."""
    if not entries:
        return []
    room = _ROOM if span == ALL_STEPS else _ROOM_WITH_STEPS
    budget = Budget(span, room // (len(entries) + len(compared)))
    baseline = ChartedRun(entries[0].name, entries[0].reader, entries[0].findings, budget)
    is_empty = baseline.is_empty
    others = []
    for entry in entries[1:]:
        run = ChartedRun(entry.name, entry.reader, entry.findings, budget)
        is_empty = is_empty and run.is_empty
        comparison = run.compare_with(baseline) if entry in compared else None
        others.append({**run.encode(), "comparison": comparison})
    if is_empty and span != ALL_STEPS:
        raise ValueError(f"nothing was stored for steps {_in_words(span)}: give steps that the run has taken")

    # The baseline is encoded last, when it knows each step at which another run parts from it.
    encoded = [{**baseline.encode(), "comparison": None}, *others]
    abouts = [entry.reader.about() for entry in entries]
    return [
        {
            "name": entry.name,
            "description": description,
            "settings": [(name, str(value)) for name, value in about.settings.items()],
            "hasFailed": entry.has_failed,
            "isAbandoned": entry.is_abandoned,
            **numbers,
        }
        for entry, about, description, numbers in zip(entries, abouts, descriptions(abouts), encoded, strict=True)
    ]


def _attempts_to_draw(attempts: dict[NamedRun, list[Attempt]]) -> list[_Entry]:
    """Those that went wrong come first, and of each run the latest. One that is in the report already is left out."""
    taken = {run.stored.identity for run in attempts}
    wrong: list[_Entry] = []
    others: list[_Entry] = []
    for run in attempts:
        for attempt in reversed(attempts[run]):
            reader = attempt.reader
            if attempt.is_worth_drawing and reader.run.identity not in taken:
                taken.add(reader.run.identity)
                name = run.name_of(attempt.steps.attempt)
                entry = _Entry(name, reader, attempt.findings, has_failed=attempt.went_wrong, is_abandoned=True)
                group = wrong if attempt.went_wrong else others
                group.append(entry)
    return (wrong + others)[:_MOST_ATTEMPTS]


def _described(run: NamedRun, attempt: Attempt) -> dict[str, Any]:
    steps = attempt.steps
    trouble = None if attempt.nonfinite is None else f"the loss is NaN or infinite at step {attempt.nonfinite}"
    argument = shlex.quote(f"{run.relative_path or 'RUN'}@{steps.attempt}")
    return {
        "name": run.name_of(steps.attempt),
        "steps": (steps.first_step, steps.last_step),
        "trouble": findings_in_words(attempt.findings) if attempt.findings else trouble,
        "command": f"lit-layerstats report {argument}",
        "hasPath": run.relative_path is not None,
    }


def _trouble_of(cell: CellResult) -> str:
    """Of an error only its class, as in "failed: OSError". Its message may quote any path or setting."""
    return ": ".join([cell.name, *str(cell.trouble).split(": ")[:2]])


def _in_words(span: Steps) -> str:
    first, last = (None if end in ALL_STEPS else int(end) for end in span)
    if first is None:
        return f"up to {last}"
    return f"from {first}" if last is None else f"{first} to {last}"
