"""Each process that a test spawns imports this package, and so gets the filters that pyproject.toml gives pytest."""

import warnings


def fail_on_our_deprecations():
    for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="lit_layerstats")


fail_on_our_deprecations()
