"""The `lit-layerstats report` command."""

import re
from pathlib import Path

import click

from lit_layerstats.cli.errors import in_one_line


@click.command()
@click.argument("runs", metavar="RUN [RUN ...]", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True
)
@click.option("--steps", metavar="A:B", default=":", help="Chart every sample of steps A to B. Either may be left out.")
def report(runs: tuple[str, ...], output: Path, steps: str) -> None:
    """Write one HTML file of findings and charts.

    A RUN is a history's folder or URL, a folder above one or more, or a sweep's folder. It may still be going. The
    first run is the baseline with which the others are compared. RUN@N is the run as its attempt N left it.
    """
    from lit_layerstats.report import make_report

    if not (ends := re.fullmatch(r"(\d*):(\d*)", steps)):
        raise click.ClickException(f"--steps takes a first and a last step, such as 1100:1300; got {steps!r}")
    first, last = (int(end) if end else None for end in ends.groups())
    with in_one_line(ValueError, OSError, ImportError):
        make_report(*runs, steps=(first, last)).save(output)
    click.echo(f"Report: {output}")
