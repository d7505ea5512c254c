"""Finds a table's separator and header, and splits its lines into rows."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from lit_layerstats.experiment.data.columns import ROWS_LOOKED_AT, Wanted, candidates
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_SEPARATORS = ",\t;|"
_MOST_TITLE_ROWS = 20
# More rows than this that repeat nothing are examples of rare classes, and not titles.
_MOST_TITLES_OF_FULL_WIDTH = 2

Row = tuple[int, list[str]]
"""The number of its first line, and its fields."""


@dataclass(frozen=True)
class Table:
    separator: str
    first_line: int
    names: list[str]
    """Without a header, the columns' numbers."""
    has_header: bool
    sample: list[list[str]]
    """Some whole rows of examples."""


def rows_of(lines: Iterable[str], separator: str, quoted: bool | None, *, strict: bool) -> Iterator[Row]:
    """Without the empty ones, and without space around a field."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        (f"{line.rstrip()}\n" for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            if fields := _trimmed(row):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: its quotes don't pair up ({error})") from None


def _trimmed(row: list[str]) -> list[str]:
    """A spreadsheet fills a title's row with empty fields."""
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def find_table(path: str, wanted: Wanted) -> Table:
    """The separator is the one that gives a column of labels, then a row that names the columns, then most rows."""
    given = (wanted.separator or "").replace("\\t", "\t")
    if wanted.separator is not None and len(given) != 1:
        raise ExperimentError(f"dataset.separator must be one character, or null; got {wanted.separator!r}")
    if not (lines := list(islice(read_lines(path), 20 * ROWS_LOOKED_AT))):
        raise ExperimentError(f"{path} is empty")
    found = []
    for separator in given or _SEPARATORS:
        rows: list[Row] = []
        with suppress(csv.Error):  # Under a wrong separator anything may happen; the real reading is strict.
            rows += islice(rows_of(lines, separator, wanted.quoted, strict=False), ROWS_LOOKED_AT)
        if widths := Counter(len(row) for _, row in rows if len(row) > 1):
            width, count = widths.most_common(1)[0]
            table = _table(separator, rows, width, wanted)
            columns = zip(*table.sample, strict=True) if 2 * len(table.sample) >= len(rows) else ()
            has_labels = any(2 * len(set(column)) <= len(column) for column in columns)
            found.append(((has_labels, _is_named(table.names, wanted), count, separator == "\t"), table))
    if not found:
        raise ExperimentError(
            f"{path} is no table of two columns or more, and no FASTA or JSON Lines file: give each text a label, or "
            "set dataset.separator"
        )
    return max(found, key=lambda pair: pair[0])[1]


def _table(separator: str, rows: list[Row], width: int, wanted: Wanted) -> Table:
    """Labels come again further down and a column's name doesn't, so the header is above the first row that repeats."""
    start = next(place for place, (_, row) in enumerate(rows) if len(row) >= width)
    top = range(min(len(rows), start + _MOST_TITLE_ROWS))
    first_example = next((place for place in top[start:] if _repeats(rows[place][1], rows[place + 1 :])), top.stop)
    named = [place for place in top if _is_named(rows[place][1], wanted)]
    wide = [place for place in range(start, first_example) if len(rows[place][1]) >= width]
    header = next((place for place in reversed(named) if place < first_example), None)
    if header is None and named and str in (type(wanted.text_column), type(wanted.label_column)):
        header = named[0]
    if header is None and wide:
        header = wide[-1 if len(wide) <= _MOST_TITLES_OF_FULL_WIDTH + 1 else 0]
    if header is None:
        line, names, below = rows[start][0], [str(number + 1) for number in range(width)], rows[start:]
    else:
        (line, names), below = rows[header], rows[header + 1 :]
        line = min(line, next(own for own, row in rows if row == names))  # Files that were joined repeat their header.
    return Table(separator, line, names, header is not None, [row for _, row in below if len(row) == len(names)])


def _repeats(row: list[str], below: list[Row]) -> bool:
    return any(
        field and field == own for _, other in below if other != row for field, own in zip(row, other, strict=False)
    )


def _is_named(row: list[str], wanted: Wanted) -> bool:
    """A sentence may end in the word "text" or "label" too, but it is longer than a column's name."""
    short = [name if len(name.split()) <= 3 else "" for name in row]
    texts, labels = (
        candidates(role, row, given) if isinstance(given, str) else candidates(role, short, None)
        for role, given in (("text", wanted.text_column), ("label", wanted.label_column))
    )
    return bool(texts and labels) and len({*texts, *labels}) > 1
