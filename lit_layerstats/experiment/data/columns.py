"""Which column of a table holds the texts, and which the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lit_layerstats.experiment.errors import ExperimentError

ROWS_LOOKED_AT = 1000
# A role's own name wins. Without it, one of its other names is evident if it is the only one.
_NAMES = {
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


def candidates(role: str, names: Sequence[str], given: str | None) -> list[int]:
    """The places of the names that may have this role. Case, spaces and a plural's s don't count."""
    plain = [_plain(name) for name in names]
    if given is not None:
        exact = [place for place, name in enumerate(names) if name.strip() == given]
        return exact or [place for place, name in enumerate(plain) if name == _plain(given)]
    others = {_plain(name) for name in _NAMES[role].split()}
    own = [place for place, name in enumerate(plain) if name == role]
    return own or [place for place, name in enumerate(plain) if name in others or name.endswith(f" {role}")]


def choose(path: str, names: Sequence[str], wanted: Wanted, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The places of the text and the label. Of two columns, the labels are the one that repeats itself in `rows`."""
    given = {"text": wanted.text_column, "label": wanted.label_column}
    found = {}
    for role, name in given.items():
        if isinstance(name, int):
            found[role] = [name - 1] if 1 <= name <= len(names) else []
        else:
            found[role] = candidates(role, names, name)
        if not found[role] and name is not None:
            raise ExperimentError(f"{path} has no column {name!r} for dataset.{role}_column; it has {list(names)}")
    if len(used := [place for place in range(len(names)) if names[place].strip()]) == 2:
        if not any(found.values()):
            counts = {place: len({row[place] for row in rows}) for place in used}
            found["label"] = [place for place in used if 2 * counts[place] <= max(counts.values())]
        for role, other in (("text", "label"), ("label", "text")):
            if not found[role] and len(found[other]) == 1:
                found[role] = [place for place in used if place not in found[other]]
        if given["text"] is None and all(row[place].strip().isdigit() for place in found["text"] for row in rows):
            found["text"] = candidates("text", names, None)  # The other column only numbers the rows.
    if unclear := [role for role in given if len(found[role]) != 1 or found["text"] == found["label"]]:
        keys = " and ".join(f"dataset.{role}_column" for role in unclear)
        raise ExperimentError(
            f"it isn't evident which column of {path} has the {' and which the '.join(unclear)}: set {keys} to one "
            f"of {[name[:40] for name in names]}, or to a column's number"
        )
    return found["text"][0], found["label"][0]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip().removesuffix("s")
