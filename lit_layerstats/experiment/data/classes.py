"""Labelled images, split into what a phase trains on and what it is tested on."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.experiment.data.base import Columns, InMemoryData
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.shots import sample_k_shot


class ClassData(InMemoryData):
    """Of each class, every fifth image of the base phase is for testing, and every second one of the novel phase.

    So a class's test images are the same for every k and seed, and are never shots.

    Args:
        images: [count, channels, size, size].
        classes: Each image's class.
        names: Each image's name, for the list of shots.
        novel: `k_shot` and `shuffle_seed`, or None in the base phase.
    """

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
        seen: Counter[Hashable] = Counter()
        train: list[int] = []
        test: list[int] = []
        for index, name in enumerate(classes):
            (test if seen[name] % (2 if novel else 5) == 1 else train).append(index)
            seen[name] += 1
        if len(seen) < 2 or not test:
            raise ExperimentError(
                f"this phase has {len(seen)} classes and {len(classes)} images; it needs two classes or more, and two "
                "images or more of one. Check dataset.held_out"
            )
        self.shots: list[int | str] | None = None
        if novel:
            try:
                chosen = sample_k_shot([classes[index] for index in train], novel["k_shot"], novel["shuffle_seed"])
            except ValueError as error:
                raise ExperimentError(f"{error}, since half of its images are kept for testing: lower k_shot") from None
            train = [train[place] for place in chosen]
            self.shots = [names[index] for index in train]
        numbers = {name: number for number, name in enumerate(seen)}
        labels = torch.tensor([numbers[name] for name in classes])

        def columns(indices: list[int]) -> Columns:
            return {"images": images[indices], "labels": labels[indices]}

        super().__init__(columns(train), columns(test), batch_size=batch_size, seed=seed)
        self.model_arguments = {"num_classes": len(seen), "channels": images.shape[1], "image_size": images.shape[2]}
