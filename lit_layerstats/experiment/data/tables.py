"""The labelled examples of a CSV or TSV file. docs/data.md has the rules."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import mode
from typing import Any

from lit_layerstats.experiment.data.columns import ROWS_LOOKED_AT, Example, Wanted, choose, fit
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 20
_PLAIN_QUOTES = "dataset.quoted=false if the file's quotes are plain characters"

Rows = dict[int, list[str]]
"""By the number of their first line."""


def read_table(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    """Says which columns it takes. A text or label may be empty."""
    separators = _SEPARATORS if wanted.separator is None else wanted.separator.replace("\\t", "\t")
    if wanted.separator is not None and len(separators) != 1:
        raise ExperimentError(f"dataset.separator must be one character, or null; got {wanted.separator!r}")
    samples = {separator: _sample(path, separator, wanted) for separator in separators}
    separator = max(samples, key=lambda own: _likeness_to_a_table(samples[own], wanted))
    if not (rows := _split(samples[separator])):
        raise ExperimentError(
            f"{path} is empty, or no table of two columns or more: give each text a label, or set dataset.separator"
        )
    header_line = _header_line(rows, wanted)
    below = [row for line, row in rows.items() if line > header_line]
    header = rows[header_line] if header_line else _column_numbers(_of_the_usual_width(rows))
    names = _trimmed(header)
    # Empty fields after the last column are a row's own only if the header, or every row, has them too.
    most_fields = max(len(header), min(map(len, below), default=0))
    whole = [row for row in below if len(row) >= len(names)]
    text, label = choose(path, names, wanted, whole)

    labels = {row[label] for row in whole}
    for line, row in rows.items():
        if line < header_line and len(_trimmed(row)) == len(names) and row[label] and row[label] in labels:
            raise ExperimentError(
                f"{path}, line {line} looks like an example, but line {header_line} below it looks like the header: "
                "begin the file with a header that names the columns text and label, or remove the lines above it"
            )

    def examples() -> Iterator[Example]:
        for line, row in _rows(path, read_lines(path, doing), separator, wanted, strict=True):
            if header_line and (line <= header_line or _is_header(row, names)):
                continue
            if len(row) > most_fields or any(row[len(names) :]):
                raise ExperimentError(
                    f"{path}, line {line} has {len(row)} fields, and the table has {len(names)} columns: put quotes "
                    f"around a text that holds {separator!r}, or remove the line"
                )
            row += [""] * (len(names) - len(row))
            labels.add(row[label])
            if wanted.quoted is None and _holds_other_rows(row, separator, label, labels):
                raise ExperimentError(
                    f"{path}, line {line}: a quote seems to swallow the rows after it. Pass {_PLAIN_QUOTES}, or "
                    "dataset.quoted=true if this is one text"
                )
            yield Example(row[text], row[label], f"line {line}")

    if header_line:
        how = f"texts from column {names[text]!r} and labels from column {names[label]!r}, below line {header_line}"
    else:
        how = (
            f"texts from column {text + 1} and labels from column {label + 1} of every row. If the first is a header, "
            "set dataset.label_column to its name for the labels"
        )
    return how, examples()


def _rows(
    path: str, lines: Iterable[str], separator: str, wanted: Wanted, *, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    """Without the empty ones, and without space around a field."""
    csv.field_size_limit(2**31 - 1)
    quoting: Any = csv.QUOTE_NONE if wanted.quoted is False else csv.QUOTE_MINIMAL
    lines = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(fields := [field.strip() for field in row]):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error:
        raise ExperimentError(
            f"{path}, line {line}: its quotes don't pair up. Double a quote inside a text, or pass {_PLAIN_QUOTES}"
        ) from None


def _sample(path: str, separator: str, wanted: Wanted) -> Rows:
    """The first rows. Under a wrong separator, quotes may never close."""
    lines = islice(read_lines(path), 20 * ROWS_LOOKED_AT)
    return dict(islice(_rows(path, lines, separator, wanted, strict=False), ROWS_LOOKED_AT))


def _likeness_to_a_table(sample: Rows, wanted: Wanted) -> tuple[bool, bool, int]:
    """Whether most rows have a field that repeats as labels do, then whether there is a header, then how many rows."""
    alike = _of_the_usual_width(_split(sample))
    has_labels = any(2 * len({*column}) <= len(column) and any(column) for column in zip(*alike, strict=True))
    return has_labels and 3 * len(alike) > 2 * len(sample), bool(_header_line(_split(sample), wanted)), len(alike)


def _header_line(rows: Rows, wanted: Wanted) -> int:
    """That of the row that names the columns best. 0 if there is no header."""
    given_names = {name for name in wanted.columns.values() if isinstance(name, str) and not name.isdigit()}
    naming = {}
    for place, (line, row) in enumerate(islice(rows.items(), _MOST_TITLE_ROWS)):
        fits = [max(fit(name, role, given) for name in row) for role, given in wanted.columns.items()]
        is_named = all(fits) or (place == 0 and _names_a_column(row, wanted))
        is_evident = (all(fits) and 3 in fits) or not given_names.isdisjoint(row)
        if is_evident or (is_named and not _comes_again(row, rows)):
            naming[line] = (all(fits), sum(fits))
    return max(naming, key=naming.__getitem__, default=0)


def _names_a_column(row: list[str], wanted: Wanted) -> bool:
    """As `review_text` does. An example may end in the word "text" too, or have a sentence beside a usual name."""
    fits = [(fit(name, role, given), name) for name in row for role, given in wanted.columns.items()]
    are_short = all(len(name.split()) <= 3 for name in row)
    return are_short and any(own >= 2 or (own and " " not in name) for own, name in fits)


def _comes_again(row: list[str], rows: Rows) -> bool:
    """A label may be a word such as "question", but another row has it too, and none has a column's name."""
    others = (other for other in rows.values() if not _is_header(other, _trimmed(row)))
    return any(name and name == field for other in others for name, field in zip(row, other, strict=False))


def _is_header(row: list[str], names: list[str]) -> bool:
    """Joined files repeat their header."""
    return [field.casefold() for field in _trimmed(row)] == [name.casefold() for name in names]


def _split(rows: Rows) -> Rows:
    return {line: row for line, row in rows.items() if len(_trimmed(row)) > 1}


def _of_the_usual_width(rows: Rows) -> list[list[str]]:
    width = mode(map(len, rows.values())) if rows else 0
    return [row for row in rows.values() if len(row) == width]


def _column_numbers(rows: list[list[str]]) -> list[str]:
    return [str(number) if any(column) else "" for number, column in enumerate(zip(*rows, strict=True), start=1)]


def _trimmed(row: list[str]) -> list[str]:
    """A spreadsheet fills short rows with empty fields."""
    return row[: max(place for place, field in enumerate(row) if field) + 1]


def _holds_other_rows(row: list[str], separator: str, label: int, labels: set[str]) -> bool:
    """Whether, taken without its quotes, it is several lines that each have a row's width and a label."""
    lines = [line.split(separator) for line in separator.join(row).split("\n") if line]
    whole = [fields for fields in lines if len(fields) == len(row)]
    return sum(separator == "\t" or fields[label].strip() in labels for fields in whole) > max(1, len(lines) / 2)
