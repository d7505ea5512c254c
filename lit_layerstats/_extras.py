"""Imports of optional packages."""

import importlib
from types import ModuleType

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow"}


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError with the command that installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        name = _DISTRIBUTIONS.get(package, package)
        raise ImportError(
            f"{purpose} needs {name}, which is not installed: run `pip install {name}`, "
            f"or `pip install 'lit-layerstats[{extra}]'` for the whole extra"
        ) from None
