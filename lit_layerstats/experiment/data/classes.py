"""Labelled images, which are held in memory."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.experiment.data.base import StepData, TensorRows
from lit_layerstats.experiment.data.splitting import members_of, screen, split, untested


class ClassData(StepData):
    """Two images are the same if the model is given the same pixels. The novel phase drops repeats before it splits.

    Args:
        images: [count, channels, size, size].
        classes: Each image's class.
        names: Each image's name, for the list of shots. Images past its end were made from the named ones.
        novel: `k_shot` and `shuffle_seed`, or None in the base phase.
    """

    train: TensorRows
    test: TensorRows

    def __init__(
        self,
        images: Tensor,
        classes: Sequence[Hashable],
        names: Sequence[int | str],
        novel: Mapping[str, Any] | None,
        *,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}
        labels = np.array([numbers[name] for name in classes], np.int64)
        digests = b"".join(hashlib.sha256(image.numpy().tobytes()).digest() for image in images[: len(names)])
        screening = screen(digests, labels[: len(names)])
        members = members_of(labels, screening.kept if novel else np.arange(len(labels)), list(numbers))
        self.notes += screening.notes(lambda index: str(names[index]), is_applied=bool(novel)) + untested(members)
        train, test = split(members, novel, self.notes)
        self.shots = [names[index] for index in train] if novel else None
        self.train, self.test = (
            TensorRows(images=images[torch.from_numpy(part)], labels=torch.from_numpy(labels[part]))
            for part in (train, test)
        )
        digest = hashlib.sha256()
        for tensor in (*self.train.values(), *self.test.values()):
            digest.update(tensor.contiguous().numpy().data)
        self.fingerprint = digest.hexdigest()[:16]
        self.model_arguments = {"num_classes": len(numbers), "channels": images.shape[1], "image_size": images.shape[2]}
