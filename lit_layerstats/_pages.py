"""The manual's page on each finding, as it is installed with the package. This module imports no torch."""

from collections.abc import Iterable
from functools import cache
from importlib.resources import files

_PACKAGE = "lit_layerstats.explanations"
_SUFFIX = ".md"

WIRING_NAMES = ("batch_mixing", "future_leak", "padding_leak", "precision_loss", "random_in_eval", "train_eval_gap")
"""The findings of `check_wiring`. In a run, only a check of the user's own can have such a name."""


@cache
def page_names() -> tuple[str, ...]:
    """The findings and notes that have a page, in alphabetical order.

    There are none in a clone that isn't installed. A finding must be told there all the same.
    """
    try:
        names = [file.name for file in files(_PACKAGE).iterdir()]
    except (ImportError, OSError):
        return ()
    return tuple(sorted(name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)))


def read_page(name: str) -> str | None:
    """The page's Markdown. It is None for a name that has no page, as that of a user's own check."""
    if name not in page_names():
        return None
    return files(_PACKAGE).joinpath(name + _SUFFIX).read_text(encoding="utf-8")


def is_built_in(name: str) -> bool:
    """Whether a run's finding or note of this name is one that a page explains."""
    return name in page_names() and name not in WIRING_NAMES


def where_to_read(names: Iterable[str]) -> str:
    """The sentence that leads from a run's findings and notes to their pages. It is empty if none has a page."""
    built_in = list(filter(is_built_in, dict.fromkeys(names)))
    return f"See `lit-layerstats explain {' '.join(built_in)}`." if built_in else ""


def with_pointer(warning: str, name: str) -> str:
    """The warning of a finding of this name, followed by the sentence that leads to its page."""
    return f"{warning} {where_to_read([name])}".rstrip()
