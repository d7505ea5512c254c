"""The labelled examples of a CSV or TSV file."""

import csv
from collections.abc import Iterator

from lit_layerstats.experiment.data.columns import Example, Wanted, choose
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.data.headers import Row, Table, find_table, rows_of
from lit_layerstats.experiment.errors import ExperimentError


def read_table(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    """Says which columns it takes. A text or label may be empty."""
    table = find_table(path, wanted)
    text, label = choose(path, table.names, wanted, table.sample)
    width, labels = len(table.names), {row[label] for row in table.sample}

    def examples() -> Iterator[Example]:
        for line, row in _rows(path, table, wanted.quoted, doing):
            if len(row) <= min(text, label) or len(row) > width:
                raise ExperimentError(
                    f"{path}, line {line} has {len(row)} fields, and line {table.first_line} has {width}: put quotes "
                    f"around a text that holds {table.separator!r}, or remove the line"
                )
            row += [""] * (width - len(row))
            labels.add(row[label])
            if wanted.quoted is None and _holds_other_rows(row, table.separator, label, labels):
                raise ExperimentError(
                    f"{path}, line {line}: a quote seems to swallow the rows after it. Pass dataset.quoted=false if "
                    "the file's quotes are plain characters, or dataset.quoted=true if this is one text"
                )
            yield Example(row[text], row[label], f"line {line}")

    shown = [repr(table.names[place]) if table.has_header else place + 1 for place in (text, label)]
    return f"texts from column {shown[0]} and labels from column {shown[1]}", examples()


def _rows(path: str, table: Table, quoted: bool | None, doing: str | None) -> Iterator[Row]:
    try:
        for line, row in rows_of(read_lines(path, doing), table.separator, quoted, strict=True):
            if line >= table.first_line and not (table.has_header and row == table.names):
                yield line, row
    except csv.Error as error:
        raise ExperimentError(
            f"{path}, {error}. Double a quote inside a quoted text, or pass dataset.quoted=false if the file's quotes "
            "are plain characters"
        ) from None


def _holds_other_rows(row: list[str], separator: str, label: int, labels: set[str]) -> bool:
    """Whether, taken without its quotes, it is several lines that each have a row's width and a label."""
    if not any("\n" in field for field in row):
        return False
    lines = [line.split(separator) for line in separator.join(row).split("\n") if line]
    whole = [fields for fields in lines if len(fields) == len(row)]
    return sum(separator == "\t" or fields[label].strip() in labels for fields in whole) > max(1, len(lines) / 2)
