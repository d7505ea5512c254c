"""The HTML report: `make_report`, and the one file that holds its contents, styles and scripts and needs no network."""

import base64
import json
import os
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from lit_layerstats.history.folder import Folder

__all__ = ["Report", "make_report"]


class Report:
    """A report that you can save as one HTML file, or show in a notebook. `make_report` returns it.

    Attributes:
        html: The whole page.

    Example:
        >>> import torch
        >>> from lit_layerstats import make_report, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer, dirpath="my-run", verbose=False) as watcher:
        ...     loss = model(torch.ones(2, 4)).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     watcher.step(loss)
        >>> report = make_report("my-run")
        >>> report  # As the last value of a notebook's cell, it shows the page.
        <Report of my-run: save(path) writes it>
    """

    def __init__(self, contents: Mapping[str, Any]) -> None:
        self._title = str(contents["title"])
        # The browser finds each module by its name in an import map, so there is nothing to bundle.
        modules = {
            f"report/{module.name}": f"data:text/javascript;base64,{base64.b64encode(module.read_bytes()).decode()}"
            for module in sorted((files(__package__) / "assets" / "modules").iterdir(), key=str)
        }
        self.html = _asset("report.html").format(
            title=escape(self._title),
            style="".join(map(_asset, ["uplot/uPlot.min.css", "report.css", "evidence.css"])),
            contents=json.dumps(contents, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
            uplot=f"/*\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}",
            modules=json.dumps({"imports": modules}),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page. A browser that reloads it meanwhile gets the old one or the new one, whole."""
        target = Path(path).resolve()
        Folder.at(target.parent).write(target.name, self.html.encode(errors="replace"))

    def __repr__(self) -> str:
        return f"<Report of {self._title}: save(path) writes it>"

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="{escape(self._title)}" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: 900px; border: 0" srcdoc="{escape(self.html)}"></iframe>'
        )


def make_report(*runs: str | os.PathLike[str], steps: tuple[int | None, int | None] | None = None) -> Report:
    """Make one HTML page of the findings and charts of one or more runs. The page needs no network.

    Args:
        runs: Histories' folders or URLs, folders above them, or a sweep's folders. The first run is the baseline with
            which the others are compared. A run may still be going. `RUN@N` is the run as attempt N left it.
        steps: `(first, last)`, inclusive, to chart only those. None leaves an end open.

    Raises:
        FileNotFoundError: There is no history in or below one of the paths.
        ValueError: No run has anything in `steps`.

    Example:
        >>> import torch
        >>> from lit_layerstats import make_report, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer, dirpath="short-run", verbose=False) as watcher:
        ...     loss = model(torch.ones(2, 4)).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     watcher.step(loss)
        >>> make_report("short-run").save("report.html")
    """
    from lit_layerstats.history.loading import check_steps
    from lit_layerstats.report.contents import contents_of

    if not runs:
        raise ValueError("give make_report at least one run: a history's folder, or a folder above it")
    return Report(contents_of([os.fspath(run) for run in runs], check_steps(steps)))


def _asset(name: str) -> str:
    return files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")
