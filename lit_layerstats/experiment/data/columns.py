"""Which column of a table holds the texts, and which the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lit_layerstats.experiment.errors import ExperimentError

ROWS_LOOKED_AT = 1000
_USUAL_NAMES = {
    "text": "sentence sequence seq utterance review content body tweet message comment question query document "
    "abstract title headline description input protein smiles",
    "label": "class category family target intent sentiment topic tag type genre emotion y",
}


@dataclass(frozen=True)
class Example:
    text: str
    label: str
    place: str
    """Such as "line 7", for messages."""


@dataclass(frozen=True)
class Wanted:
    """What the user says of a file. None is to be found."""

    text_column: str | int | None
    label_column: str | int | None
    separator: str | None
    quoted: bool | None

    @property
    def columns(self) -> dict[str, str | int | None]:
        return {"text": self.text_column, "label": self.label_column}


def fit(name: str, role: str, given: str | int | None) -> int:
    """How well a name suits a role: 3 is the given name or the role's own, 2 a usual one, 1 as in `review_text`."""
    if _plain(name) == _plain(given if isinstance(given, str) else role):
        return 3
    if isinstance(given, str):
        return 0
    if _plain(name) in map(_plain, _USUAL_NAMES[role].split()):
        return 2
    return int(_plain(name).endswith(f" {role}") and len(name.split()) <= 3)


def choose(path: str, names: Sequence[str], wanted: Wanted, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The places of the text and the label. Of just two columns, one gives the other, and the labels repeat."""
    found = {role: _candidates(names, role, given) for role, given in wanted.columns.items()}
    for role, given in wanted.columns.items():
        if given is not None and not found[role]:
            raise ExperimentError(f"{path} has no column {given!r} for dataset.{role}_column; it has {list(names)}")
    texts, labels = found.values()
    columns = {place: {row[place] for row in rows} for place, name in enumerate(names) if name.strip()}
    if len(columns) == 2:
        if not texts and not labels:
            labels = [place for place, own in columns.items() if 2 * len(own) <= max(map(len, columns.values()))]
        labels = labels or [place for place in columns if place not in texts]
        # A column of whole numbers only numbers the rows.
        texts = texts or [place for place in columns if place not in labels and not "".join(columns[place]).isdigit()]
    if unclear := [role for role, own in (("text", texts), ("label", labels)) if len(own) != 1 or texts == labels]:
        keys = " and ".join(f"dataset.{role}_column" for role in unclear)
        raise ExperimentError(
            f"it isn't evident which column of {path} has the {' and which the '.join(unclear)}: set {keys} to one "
            f"of {[name[:40] for name in names]}, or to a column's name or number"
        )
    return texts[0], labels[0]


def _candidates(names: Sequence[str], role: str, given: str | int | None) -> list[int]:
    if isinstance(given, int):
        return [given - 1] if 1 <= given <= len(names) else []
    if given in names:
        return [place for place, name in enumerate(names) if name == given]
    fits = [fit(name, role, given) for name in names]
    return [place for place, own in enumerate(fits) if own >= (3 if 3 in fits else 1)]


def _plain(name: str) -> str:
    """Case, spaces and a plural's s don't count."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip().removesuffix("s")
