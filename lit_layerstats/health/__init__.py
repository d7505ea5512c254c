"""Checks and findings: pure functions of snapshots."""

from lit_layerstats.health.finding import Finding

__all__ = ["Finding"]
