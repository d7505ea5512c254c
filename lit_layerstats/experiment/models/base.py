"""What the built-in models share: the optimizer and its schedule."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor


class Learner(LightningModule):
    """AdamW, with a linear warm-up and then a cosine to a tenth. `forward` takes a batch's entries."""

    scores: tuple[str, ...] = ("loss",)

    def __init__(self, training: Mapping[str, Any]) -> None:
        super().__init__()
        self._settings = training

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = self(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        settings = self._settings
        optimizer = torch.optim.AdamW(self.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"])
        warmup, steps = settings["warmup_steps"], settings["max_steps"]

        def share(step: int) -> float:
            if step < warmup:
                return float((step + 1) / warmup)
            return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(1, steps - warmup))

        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, share), "interval": "step"}]
