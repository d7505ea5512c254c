"""The history, and readers of checkpoints."""
