"""Reads saved weights one tensor at a time, with no model code."""

from lit_layerstats.storage.checkpoints.locating import open_checkpoint
from lit_layerstats.storage.checkpoints.types import Checkpoint, CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "open_checkpoint"]
