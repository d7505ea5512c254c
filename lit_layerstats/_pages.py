"""The manual's page on each finding, as it is installed with the package. This module imports no torch."""

from functools import cache
from importlib.resources import files

_PACKAGE = "lit_layerstats.explanations"
_SUFFIX = ".md"


@cache
def page_names() -> tuple[str, ...]:
    """The findings and notes that have a page, in alphabetical order."""
    names = (file.name for file in files(_PACKAGE).iterdir())
    return tuple(sorted(name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)))


def read_page(name: str) -> str | None:
    """The page's Markdown. It is None for a name that has no page, as that of a user's own check."""
    if name not in page_names():
        return None
    return files(_PACKAGE).joinpath(name + _SUFFIX).read_text(encoding="utf-8")
