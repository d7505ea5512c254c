"""The `lit-layerstats` command: the arguments of each subcommand, and how they show what went wrong.

A subcommand imports what it needs when it runs, so that none waits for another's libraries.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from lit_layerstats import __version__


class _Handover(BaseException):
    """Carries work out of click, which would change what Ctrl-C, an EOFError or a broken pipe do to a script."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except _Handover as handover:
            work = handover.work
        return work()


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A wrong option is one line, like a wrong value."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _Refusal(f"{error.format_message()} See `lit-layerstats run --help`.") from None


class _Refusal(click.ClickException):
    exit_code = 2


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Exact statistics of every layer of any model."""


@main.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=1e-3, show_default=True, help="The largest relative gap that agrees.")
@click.option("--overlap", is_flag=True, help="Compare only the steps that both runs have: one may end earlier.")
@click.option("--json", "as_json", is_flag=True, help="Print all of the comparison as JSON.")
def compare(a: str, b: str, rtol: float, overlap: bool, as_json: bool) -> None:
    """Say where two runs first part.

    A and B are each a history's folder or URL, or a folder above one. RUN@N is the run as its attempt N left it.
    The exit status is 0 if they agree, 1 if they differ, and 2 if they can't be compared.
    """
    from lit_layerstats.history.comparison import compare_runs

    with _in_one_line(ValueError, OSError, ImportError, status=2):
        comparison = compare_runs(a, b, rtol=rtol, overlap=overlap)
    click.echo(comparison.to_json() if as_json else comparison)
    raise SystemExit(0 if comparison.first is None else 1)


@main.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="layerstats-demo", show_default=True)
@click.option("--fault", metavar="NAME", help="Plant the fault that the check of this name finds, such as nonfinite.")
def demo(out: Path, fault: str | None) -> None:
    """Train a small language model, and write its report."""
    from lit_layerstats.experiment.faults import FAULTS

    if fault is not None and fault not in FAULTS:
        raise click.ClickException(f"there is no fault {fault!r}; the faults are {', '.join(FAULTS)}")
    from lit_layerstats.experiment.app import run_demo
    from lit_layerstats.report import make_report

    with _in_one_line(OSError):
        out.mkdir(parents=True, exist_ok=True)
        make_report(run_demo(out, fault)).save(out / "report.html")
    click.echo(f"Report: {out / 'report.html'}")


@main.command()
@click.argument("names", metavar="[NAME ...]", nargs=-1)
def explain(names: tuple[str, ...]) -> None:
    """Print what a finding means, and how to fix it.

    NAME stands in brackets in the finding's warning, such as dead_units. Without a NAME, all findings are listed.
    """
    from lit_layerstats.cli.explain import explanation_of

    with _in_one_line(ValueError):
        text = explanation_of(names)
    click.echo(text)


@main.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print every field of the findings, and the notes, as JSON.")
def findings(run: str, as_json: bool) -> None:
    """Print a run's findings and notes.

    RUN is a history's folder or URL, or a folder above one. RUN@N is the run as its attempt N left it.
    The exit status is 0 if it has no finding, 1 if it has any, and 2 if it can't be read.
    """
    from lit_layerstats.cli.findings import RunFindings

    with _in_one_line(Exception, status=2):  # Each file system has errors of its own, and 1 would mean findings.
        found = RunFindings.read(run)
    click.echo(found.to_json() if as_json else found)
    raise SystemExit(1 if found.findings else 0)


@main.command()
@click.argument("checkpoint")
@click.option(
    "--against",
    metavar="CHECKPOINT",
    help="An earlier checkpoint, or an adapter's base; the difference is the `update` source.",
)
@click.option("--detail", type=click.Choice(["global", "layer", "tensor"]), default="layer", show_default=True)
@click.option("--spectrum", is_flag=True, help="Add the spectral norm and the stable rank of the weight matrices.")
@click.option("--json", "as_json", is_flag=True, help="Print every statistic, as one flat JSON object.")
@click.option("--key", metavar="NAME", help="The entry to read from a file that has several, such as `ema`.")
@click.option("--against-key", metavar="NAME", help="The same, for the checkpoint of --against.")
@click.option("--lora-scaling", type=float, help="The factor of B @ A, usually lora_alpha / r, where no file says it.")
@click.option(
    "--lora-config",
    type=click.Path(exists=True, path_type=Path),
    help="The adapter_config.json of a LoRA that has none beside it.",
)
@click.option("--adapter", metavar="NAME", help="The adapter to merge, in a model that has several.")
def inspect(
    checkpoint: str,
    against: str | None,
    detail: Any,
    spectrum: bool,
    as_json: bool,
    key: str | None,
    against_key: str | None,
    lora_scaling: float | None,
    lora_config: Path | None,
    adapter: str | None,
) -> None:
    """Show the layer statistics of a checkpoint.

    CHECKPOINT is a Lightning .ckpt, a state dict, a safetensors or TorchScript file, a Hugging Face name, or the folder
    of a model, of a PEFT adapter or of a distributed checkpoint.
    """
    from lit_layerstats._failures import warn
    from lit_layerstats.cli.inspect import print_inspection, show_progress
    from lit_layerstats.inspect import LoraOptions, inspect_checkpoint
    from lit_layerstats.inspect.opening import open_contents
    from lit_layerstats.inspect.saved import CheckpointError

    with _in_one_line(CheckpointError):
        if not against and (against_key or lora_scaling is not None or lora_config or adapter):
            raise CheckpointError("--against-key, --lora-scaling, --lora-config and --adapter need --against")
        found = inspect_checkpoint(
            open_contents(checkpoint, key),
            open_contents(against, against_key, "--against-key") if against else None,
            LoraOptions(lora_scaling, lora_config, adapter),
            show_progress,
            spectrum=spectrum,
        )
        if not found.layout.has_layers:
            warn("found no hidden layers in this checkpoint, so there are no `layer_*` or `global_*` keys")
    print_inspection(found, detail, as_json=as_json)


@main.command()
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

    ends = re.fullmatch(r"(\d*):(\d*)", steps)
    if ends is None:
        raise click.ClickException(f"--steps takes a first and a last step, such as 1100:1300; got {steps!r}")
    first, last = (int(end) if end else None for end in ends.groups())
    with _in_one_line(ValueError, OSError, ImportError):
        make_report(*runs, steps=(first, last)).save(output)
    click.echo(f"Report: {output}")


@main.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="An option of the monitor, in YAML.")
@click.option("--config", metavar="FILE", help="A YAML file of such options. --set overrides it.")
@click.option("--dirpath", metavar="FOLDER", help="Where the history goes: a folder or an fsspec URL.")
@click.option("--fail-on-findings", is_flag=True, help="Exit with 1 if the script succeeds but there is a finding.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    assignments: tuple[str, ...],
    config: str | None,
    dirpath: str | None,
    fail_on_findings: bool,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a training script as `python` would, and watch it.

    All that follows SCRIPT is the script's own. At its end come the verdict and the path of the report.
    """
    from lit_layerstats.launch.entry_point import config_path
    from lit_layerstats.launch.options import anchored, read_assignments, read_config, validate
    from lit_layerstats.launch.script import Script, run_script

    target = Script(target=script, arguments=arguments, is_module=is_module)
    with _in_one_line(ValueError, OSError, status=2):
        target.prepare()
        config = config_path() if config is None else config
        options = {} if config is None else read_config(config)
        options |= read_assignments(assignments)
        if dirpath is not None:
            options["dirpath"] = dirpath
        is_path = isinstance(options.get("dirpath"), str)
        if is_path:
            options["dirpath"] = anchored(options["dirpath"])
        if not (is_path and len(options) == 1):  # That takes seconds, and a path alone has been checked.
            validate(options)
    raise _Handover(partial(run_script, target, options, fail_on_findings=fail_on_findings))


@main.command()
@click.argument("output_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--csv", "csv_file", type=click.Path(dir_okay=False, path_type=Path), help="Write the tables here too.")
def summarize(output_dir: Path, csv_file: Path | None) -> None:
    """Show a k-shot sweep's scores, gain over the baseline and drift."""
    from lit_layerstats.cli.summarize import as_tables, write_csv
    from lit_layerstats.report.sweep import find_cells, summarize_sweep

    with _in_one_line(ValueError, OSError):
        cells = find_cells(output_dir)
        if not cells:
            raise ValueError(
                f"{output_dir} holds no cell of a novel phase: run `lit-layerstats-train phase=novel` first"
            )
        groups = summarize_sweep(cells)
        click.echo(as_tables(groups, cells))
        if csv_file is not None:
            write_csv(csv_file, groups, cells)


@contextmanager
def _in_one_line(*kinds: type[Exception], status: int = 1) -> Iterator[None]:
    """Errors of these kinds, and all warnings, without a traceback or a source line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: click.echo(f"Warning: {message}", err=True)
        try:
            yield
        except kinds as error:
            click.echo(f"Error: {' '.join(str(error).split())}", err=True)
            raise SystemExit(status) from None
