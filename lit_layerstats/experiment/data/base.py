"""Data that is held in memory, and whose batches depend on the step alone."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.shots import stable_number

Columns = dict[str, Tensor]


class InMemoryData(LightningDataModule):
    def __init__(self, train: Columns, test: Columns, *, batch_size: int, seed: int) -> None:
        super().__init__()
        self.train, self.test, self.batch_size, self.seed = train, test, batch_size, seed

    @property
    def fingerprint(self) -> str:
        """Changes with the contents of the files."""
        digest = hashlib.sha256()
        for tensor in (*self.train.values(), *self.test.values()):
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def train_dataloader(self) -> "_Steps":
        assert self.trainer is not None
        return _Steps(self, self.trainer)

    def test_dataloader(self) -> DataLoader[Columns]:
        places = torch.arange(_length(self.test)).split(self.batch_size)
        batches: Any = [{key: column[chosen] for key, column in self.test.items()} for chosen in places]
        return DataLoader(batches, batch_size=None)


class _Steps:
    """The whole run as one epoch, so that a resume, on any number of ranks, sees the batches that were to come."""

    def __init__(self, data: InMemoryData, trainer: Trainer) -> None:
        self._data, self._trainer = data, trainer
        if data.batch_size % trainer.world_size:
            raise ExperimentError(f"batch_size={data.batch_size} can't be split evenly over {trainer.world_size} ranks")

    def __len__(self) -> int:
        return self._trainer.max_steps * self._trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Columns]:
        data, trainer, count = self._data, self._trainer, _length(self._data.train)
        epoch, order = -1, torch.empty(0)
        for index in range(trainer.global_step * trainer.accumulate_grad_batches, len(self)):
            chosen = []
            for place in range(index * data.batch_size, (index + 1) * data.batch_size):
                if place // count != epoch:
                    epoch = place // count
                    generator = torch.Generator().manual_seed(stable_number(data.seed, epoch) % 2**32)
                    order = torch.randperm(count, generator=generator)
                chosen.append(int(order[place % count]))
            yield {key: column[chosen[trainer.global_rank :: trainer.world_size]] for key, column in data.train.items()}

    # Lightning warns of resuming a loader that lacks these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The step says where to go on."""


def _length(columns: Columns) -> int:
    return len(next(iter(columns.values())))
