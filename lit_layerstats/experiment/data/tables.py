"""The labelled examples of a CSV, TSV or JSON Lines file."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from lit_layerstats.experiment.data.columns import Example, Wanted, candidates, choose
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_SEPARATORS = ",\t;|"
_ROWS_LOOKED_AT = 1000

Row = tuple[int, list[str]]
"""The number of its first line, and its fields."""


def read_table(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    """Says which columns it takes. A text or label may be empty."""
    csv.field_size_limit(2**31 - 1)
    first = next(filter(None, map(str.strip, read_lines(path))), None)
    if first is None:
        raise ExperimentError(f"{path} is empty")
    if re.match(r'\[?\s*(\{\s*("|$)|$)', first) or path.lower().removesuffix(".gz").endswith(
        (".json", ".jsonl", ".ndjson")
    ):
        return _read_json_lines(path, wanted, doing)
    return _read_delimited(path, wanted, doing)


def _read_delimited(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    separator, (header_line, names), below = _find_header(path, wanted)
    names = [name.strip() for name in names]
    text, label = choose(path, names, wanted, below)
    # A first row whose label comes again below it is an example.
    has_header = _is_named(names, wanted) or all(row[label].strip() != names[label] for row in below)

    def examples() -> Iterator[Example]:
        for line, row in _rows(path, read_lines(path, doing), separator, wanted.quoted):
            if line < header_line or (has_header and _stripped(row) == _stripped(names)):
                continue
            if len(row) <= min(text, label) or any(field.strip() for field in row[len(names) :]):
                raise ExperimentError(
                    f"{path}, line {line} has {len(row)} fields, and line {header_line} has {len(names)}: put quotes "
                    f"around a text that holds {separator!r}, or remove the line"
                )
            row += [""] * (len(names) - len(row))
            yield Example(row[text], row[label], f"line {line}")

    shown = [repr(names[place]) if has_header else place + 1 for place in (text, label)]
    return f"texts from column {shown[0]} and labels from column {shown[1]}", examples()


def _find_header(path: str, wanted: Wanted) -> tuple[str, Row, list[list[str]]]:
    """The separator, the table's first row, and some whole rows below it.

    A row that names the columns is the header. Otherwise the table starts with the first row of the commonest width,
    under the separator that gives most rows one width.
    """
    separator = (wanted.separator or "").replace("\\t", "\t")
    if wanted.separator is not None and len(separator) != 1:
        raise ExperimentError(f"dataset.separator must be one character, or null; got {wanted.separator!r}")
    tables = []
    for own in separator or _SEPARATORS:
        rows: list[Row] = []
        with suppress(csv.Error):  # Under a wrong separator anything may happen; the real reading is strict.
            reader = _reader(islice(read_lines(path), 20 * _ROWS_LOOKED_AT), own, wanted.quoted, strict=False)
            rows += islice(_numbered(reader), _ROWS_LOOKED_AT)
        widths = Counter(_width(row) for _, row in rows if _width(row) > 1)
        if widths:
            width, count = widths.most_common(1)[0]
            start = next(place for place, (_, row) in enumerate(rows) if _width(row) >= width)
            named = [place for place, (_, row) in enumerate(rows[: start + 20]) if _is_named(row, wanted)]
            tables.append(((bool(named), count, own == "\t"), own, rows[named[0] if named else start :]))
    if not tables:
        raise ExperimentError(
            f"{path} is no table of two columns or more, and no FASTA or JSON Lines file: give each text a label, or "
            "set dataset.separator"
        )
    _, separator, (header, *below) = max(tables, key=lambda table: table[0])
    return separator, header, [row for _, row in below if len(row) >= len(header[1])]


def _is_named(row: list[str], wanted: Wanted) -> bool:
    """A sentence may hold the word "text" or "label" too, but it is longer than a column's name."""
    short = [name if len(name.split()) <= 3 else "" for name in row]
    texts = candidates("text", short if wanted.text_column is None else row, wanted.text_column)
    labels = candidates("label", short if wanted.label_column is None else row, wanted.label_column)
    return bool(texts and labels) and len({*texts, *labels}) > 1


def _stripped(row: list[str]) -> list[str]:
    return [field.strip() for field in row[: _width(row)]]


def _width(row: list[str]) -> int:
    """A spreadsheet fills a title's row with empty fields."""
    return max(place for place, field in enumerate(row, start=1) if field.strip())


def _reader(lines: Iterable[str], separator: str, quoted: bool, *, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


def _numbered(reader: Any) -> Iterator[Row]:
    """Without the empty rows."""
    line = 1
    try:
        for row in reader:
            if any(field.strip() for field in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: its quotes don't pair up ({error})") from None


def _rows(path: str, lines: Iterable[str], separator: str, quoted: bool) -> Iterator[Row]:
    try:
        yield from _numbered(_reader((f"{line.rstrip()}\n" for line in lines), separator, quoted, strict=True))
    except csv.Error as error:
        raise ExperimentError(
            f"{path}, {error}. Double a quote inside a quoted text, or pass dataset.quoted=false if the file's quotes "
            "are plain characters"
        ) from None


def _read_json_lines(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    some = [record for _, record in islice(_objects(path, None), _ROWS_LOOKED_AT)]
    names = list(dict.fromkeys(chain.from_iterable(some)))
    keys = [names[place] for place in choose(path, names, wanted, [[str(r.get(n)) for n in names] for r in some])]

    def examples() -> Iterator[Example]:
        for line, record in _objects(path, doing):
            text, label = (_as_text(record.get(key), f"{path}, line {line}: {key!r}") for key in keys)
            yield Example(text, label, f"line {line}")

    return f"texts from {keys[0]!r} and labels from {keys[1]!r}", examples()


def _objects(path: str, doing: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, doing), start=1):
        if line.strip():
            try:
                record = json.loads(line, parse_constant=lambda _: None)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise ExperimentError(
                    f"{path}, line {number}: JSON Lines needs one whole object on each line; found {line[:40]!r}"
                )
            yield number, record


def _as_text(value: object, where: str) -> str:
    if isinstance(value, list | dict):
        raise ExperimentError(f"{where} holds a {type(value).__name__}: each example needs one text and one label")
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
