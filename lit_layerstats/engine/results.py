"""What outlives a run, and its two stored forms."""

import base64
import json
import zlib
from dataclasses import astuple, dataclass, field
from typing import Any

from lit_layerstats._failures import warn
from lit_layerstats.checks import Finding
from lit_layerstats.history.folder import without_credentials
from lit_layerstats.layout import Layout, OutputInfo, TensorInfo
from lit_layerstats.layout.components import output_scopes, parameter_scopes

# Format 2 gave findings their charts. The checks' memory is no part of the format: what doesn't fit starts afresh.
STATE_FORMAT = 2
_BAD_STEPS = "bad steps"


@dataclass
class Results:
    """Owned by an integration, and filled in by each engine that it starts."""

    latest: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    layout: Layout | None = None
    memory: dict[str, Any] = field(default_factory=dict)
    """What the checks remember of the run."""
    history: dict[str, Any] | None = None
    """Where the history is, and which attempt in it this run is."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What sources need after a resume, under their names."""
    last_step: int = -1
    checks_that_ran: list[str] = field(default_factory=list)
    """Those that have had a sample to judge. It follows from `memory`, which is brought up to date less often."""
    checks_that_failed: list[str] = field(default_factory=list)

    @property
    def bad_steps(self) -> dict[str, int]:
        """The counts of the run's replays, incidents and skipped steps, over its resumes."""
        counts: dict[str, int] = self.kept.get(_BAD_STEPS, {})
        return counts

    def set_note(self, name: str, message: str | None) -> None:
        """None takes it back. The history's thread may be reading the notes, so they are replaced and not changed."""
        others = {other: text for other, text in self.notes.items() if other != name}
        self.notes = others if message is None else others | {name: message}

    def count_bad_step(self, name: str, more: int = 1) -> None:
        self.kept[_BAD_STEPS] = self.bad_steps | {name: self.bad_steps.get(name, 0) + more}

    def to_state(self) -> dict[str, Any]:
        """What a checkpoint needs to resume from."""
        findings = [finding.to_fields() for finding in self.findings]
        state = {"format": STATE_FORMAT, "findings": findings, "memory": self.memory, "history": self.history}
        if self.kept:
            state["kept"] = dict(self.kept)
        if self.notes:
            state["notes"] = self.notes
        return state

    def load(self, state: dict[str, Any]) -> None:
        if not is_readable(state):
            return
        self.findings = [Finding.from_fields(fields) for fields in state["findings"]]
        self.memory = state["memory"]
        self.history = state["history"]
        if self.history is not None:  # An earlier release kept the password of a URL.
            self.history = self.history | {"path": without_credentials(self.history["path"])}
        self.kept = dict(state.get("kept", {}))
        self.notes = dict(state.get("notes", {}))

    def to_text(self) -> str:
        """All of it in one short line, for pickles and JSON files."""
        layout = self.layout and [list(map(astuple, self.layout.tensors)), list(map(astuple, self.layout.outputs))]
        state = self.to_state() | {"latest": self.latest, "layout": layout, "last_step": self.last_step}
        return base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()

    @classmethod
    def from_text(cls, text: str) -> "Results":
        state = json.loads(zlib.decompress(base64.b64decode(text)))
        results = cls(state["latest"], last_step=state["last_step"])
        results.load(state)
        if state["layout"] is not None:
            tensor_rows, output_rows = state["layout"]
            tensors = tuple(TensorInfo(*_with_tuples(row)) for row in tensor_rows)
            outputs = tuple(OutputInfo(*_with_tuples(row)) for row in output_rows)
            results.layout = Layout(tensors, parameter_scopes(tensors, outputs), outputs, output_scopes(outputs))
        return results


def _with_tuples(row: list[Any]) -> list[Any]:
    return [tuple(value) if isinstance(value, list) else value for value in row]


def is_readable(state: dict[str, Any], newest_format: int = STATE_FORMAT) -> bool:
    """Whether this release can take up a callback's state from a checkpoint."""
    if state.get("format", newest_format) > newest_format:
        warn(
            f"the checkpoint's callback state has format {state['format']}, and this release reads formats up to "
            f"{newest_format}, so the callback starts afresh: upgrade lit-layerstats to continue it"
        )
        return False
    return "format" in state


class HasResults:
    """The attributes through which users read an integration's results."""

    def _read_results(self) -> Results:
        raise NotImplementedError

    @property
    def latest(self) -> dict[str, float]:
        """The keys and values of the last logged step."""
        return self._read_results().latest

    @property
    def findings(self) -> list[Finding]:
        """What the checks have found in this run."""
        return self._read_results().findings

    @property
    def notes(self) -> dict[str, str]:
        """Each check's note, under the check's name. A note is about something that is true but often meant."""
        return self._read_results().notes

    @property
    def layout(self) -> Layout | None:
        """Which parameter belongs to which layer. It prints as a table, and is None before training starts."""
        return self._read_results().layout
