"""Findings that one rank makes between two samples, and how they meet those that the checks make at the next one.

The checks never hear of them, so that they go on deciding alike on every rank. What they then repeat is left out.
"""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lit_layerstats.checks.finding import Finding
from lit_layerstats.tensors.distributed import Ranks, Turns, add_line, claim, read_lines, wait_for_turns

_MOST_COVERED = 256


@dataclass(frozen=True)
class Held:
    """What one rank knows of a step, while it waits for what the checks will say of that."""

    finding: Finding
    note: str = ""
    """What it adds to the checks' message, unless it takes that message's place."""
    replaces: bool = False
    stands_alone: bool = True
    """Whether it is a finding even if the checks make none."""


class EarlyFindings:
    """Owns the findings that are held, and the steps that announced ones account for."""

    def __init__(self, name: str, ranks: Ranks) -> None:
        """`name` is the same on all ranks, which all make this before their run's first step."""
        self._topic = f"findings/{name}"
        self._ranks = ranks
        self._is_shared = ranks.world_size > 1
        self._held: dict[str, Held] = {}
        self._covered: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_COVERED))
        self._lines_read = len(read_lines(self._topic)) if self._is_shared else 0  # Those are an earlier run's.
        self._last_sample = -1

    @property
    def is_waiting(self) -> bool:
        return any(held.stands_alone or held.finding.step > self._last_sample for held in self._held.values())

    def hold(self, held: Held) -> None:
        earlier = self._held.get(held.finding.name)
        if earlier is None or earlier.finding.step <= self._last_sample:
            self._held[held.finding.name] = held

    def cover(self, name: str, step: int) -> None:
        """A finding of this name has been made that accounts for `step`."""
        self._covered[name].append(step)

    def restart(self) -> None:
        """The run has gone back to a checkpoint."""
        self._held.clear()
        self._covered.clear()
        self._last_sample = -1

    def turns(self, step: int, *, is_suspect: bool) -> Turns:
        """For a rank that has just noticed that `step` is bad."""
        return Turns(self._topic, step, self._ranks, is_suspect=is_suspect)

    def wait_for_other_ranks(self) -> None:
        """Those that are still replaying a step."""
        if self._is_shared:
            wait_for_turns(self._topic)

    def post(self, finding: Finding, known: Sequence[Finding]) -> tuple[list[Finding], bool]:
        """Leave it for the other ranks. Returns the others' news, and whether this rank is the first to tell of it."""
        if not self._is_shared:
            return [], True
        add_line(self._topic, json.dumps([self._ranks.rank, finding.to_fields()]))
        news = self._read(known)
        others = [each for rank, each in news if rank != self._ranks.rank]
        return others, len(others) < len(news) or not is_repeated(finding, others)

    def claims(self, finding: Finding) -> bool:
        """True on just one of the ranks that have made this finding: on rank 0, if that is among them."""
        if not self._is_shared:
            return True
        return claim(f"{self._topic}/{finding.name}/{finding.step}/{finding.scope}", self._ranks)

    def from_other_ranks(self, known: Sequence[Finding]) -> list[Finding]:
        """Those that have been posted since the last call. Many ranks may have seen one fault."""
        return [finding for _, finding in self._read(known)] if self._is_shared else []

    def _read(self, known: Sequence[Finding]) -> list[tuple[int, Finding]]:
        """With their ranks. All ranks read the same lines in the same order, and so keep the same ones."""
        lines = read_lines(self._topic)[self._lines_read :]
        self._lines_read += len(lines)
        seen = list(known)
        news = []
        for rank, fields in map(json.loads, lines):
            finding = Finding.from_fields(fields)
            for name in {finding.name, fault_of(finding)}:
                self.cover(name, finding.step)
                self._held.pop(name, None)
            if not is_repeated(finding, seen):
                seen.append(finding)
                news.append((rank, finding))
        return news

    def reconciled(self, found: Sequence[Finding], step: float) -> list[Finding]:
        """What to report in place of the checks' findings of the sample at `step`."""
        findings = []
        for finding in found:
            held = self._held.pop(finding.name, None)
            if not any(self._last_sample <= each <= step + 1 for each in self._covered.get(finding.name, ())):
                findings.append(finding if held is None else _joined(finding, held))
        for name, held in list(self._held.items()):
            if held.stands_alone and held.finding.step <= step:
                findings.append(self._held.pop(name).finding)
        self._last_sample = int(min(step, 1 << 62))
        return _with_nans_blamed(findings)


def fault_of(finding: Finding) -> str:
    """Its name, but "nonfinite" for a NaN that is put down to the targets. `stop_on` and `skip_on` go by this too."""
    return "nonfinite" if (finding.name, finding.source) == ("bad_targets", "act") else finding.name


def is_repeated(finding: Finding, earlier: Sequence[Finding]) -> bool:
    """Whether it tells of the same fault as an earlier one, such as the same line on another batch."""
    same_name = [each for each in earlier if fault_of(each) == fault_of(finding)]
    if finding.op is None:
        return any(each.step == finding.step or each.scope == finding.scope for each in same_name)
    return any((each.op, each.line, each.scope) == (finding.op, finding.line, finding.scope) for each in same_name)


def _with_nans_blamed(findings: list[Finding]) -> list[Finding]:
    """Where a check has put a step's NaN down to the targets, its finding takes over what the replay has found."""
    nans = {each.step: each for each in findings if each.name == "nonfinite"}
    blamed = {each.step for each in findings if each.name != fault_of(each)}
    kept = []
    for each in findings:
        if each.name != fault_of(each) and (nan := nans.get(each.step)):
            traced = {name: getattr(nan, name) for name in ("op", "line", "code", "path", "repeats", "incident")}
            kept.append(replace(each, **traced))
        elif not (each.name == "nonfinite" and each.step in blamed):
            kept.append(each)
    return kept


def _joined(found: Finding, held: Held) -> Finding:
    own = held.finding
    if found.step != own.step:
        return own if held.stands_alone and own.step < found.step else found
    if held.replaces:
        scope = found.scope if own.scope == "model" else own.scope
        return replace(own, scope=scope, source=found.source, value=found.value, chart=found.chart)
    knows_more = found.scope != "model"
    return replace(
        found,
        scope=found.scope if knows_more else own.scope,
        message=f"{found.message} {held.note}".strip(),
        advice=found.advice if knows_more and own.repeats is None and own.source != "update" else own.advice,
        rows=own.rows,
        repeats=own.repeats,
        incident=own.incident,
    )
