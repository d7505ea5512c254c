"""The checks: their API in `base` and `step`, the runner, and a file for each family of built-in checks."""

from lit_layerstats.checks.evidence import Evidence
from lit_layerstats.checks.finding import Chart, Finding

__all__ = ["Chart", "Evidence", "Finding"]
