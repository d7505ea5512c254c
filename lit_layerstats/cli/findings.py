"""`lit-layerstats findings`: what the checks found in a stored run, as text or JSON."""

import json
from dataclasses import dataclass

from lit_layerstats._pages import where_to_read
from lit_layerstats._wording import counted
from lit_layerstats.history.format import About, StoredFinding, encode_findings
from lit_layerstats.history.reader import Reader
from lit_layerstats.history.runs import the_run

_STATES = {
    "running": "The run is still going, or was killed.",
    "failed": "The run ended with an error.",
}


@dataclass(frozen=True)
class RunFindings:
    url: str
    findings: list[StoredFinding]
    about: About

    @classmethod
    def read(cls, path: str) -> "RunFindings":
        run = the_run(path, "`lit-layerstats findings`")
        reader = Reader(run)
        return cls(url=run.url, findings=reader.findings(), about=reader.about())

    def to_json(self) -> str:
        """Each finding is as the history stores it, with "NaN" and "Infinity" as text."""
        contents = {
            "run": self.url,
            "state": self.about.state,
            "findings": [json.loads(line) for line in encode_findings(self.findings).splitlines()],
            "notes": self.about.notes,
            "checks_that_ran": self.about.checks_that_ran,
            "checks_that_failed": self.about.checks_that_failed,
        }
        return json.dumps(contents, indent=1)

    def __str__(self) -> str:
        lines = [f"step {each['step']}: [{each['name']}] {each['message']} {each['advice']}" for each in self.findings]
        lines += [f"Note ({name}): {message}" for name, message in self.about.notes.items()]
        if pages := where_to_read([*(each["name"] for each in self.findings), *self.about.notes]):
            lines.append(pages)
        if self.findings:
            closing = [f"{counted(len(self.findings), 'finding')}."]
        elif self.about.checks is None:  # The history doesn't say which checks ran.
            closing = ["No findings."]
        else:
            closing = [f"No findings from {counted(len(self.about.checks_that_ran), 'check')}."]
        if self.about.checks_that_failed:
            closing.append(f"Turned off after an error: {', '.join(self.about.checks_that_failed)}.")
        if self.about.state in _STATES:
            closing.append(_STATES[self.about.state])
        return "\n".join([*map(str.rstrip, lines), " ".join(closing)])
