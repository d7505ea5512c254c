"""The base class of this package's callbacks."""

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Lightning ships as two packages with distinct classes, and each Trainer accepts only its own callbacks."""
