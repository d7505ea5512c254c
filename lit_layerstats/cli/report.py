"""The `lit-layerstats report` command."""

from pathlib import Path

import click

from lit_layerstats.cli.errors import in_one_line


@click.command()
@click.argument("runs", metavar="RUN [RUN ...]", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True
)
def report(runs: tuple[str, ...], output: Path) -> None:
    """Write one HTML file of findings and charts.

    A RUN is a history's folder or URL, a folder above one or more, or a sweep's folder.
    """
    from lit_layerstats.report.page import write_report

    with in_one_line(ValueError, OSError, ImportError):
        write_report(runs, output)
    click.echo(f"Report: {output}")
