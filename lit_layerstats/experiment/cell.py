"""A cell: one phase of one task with one k and pair of seeds, and the two folders that it owns."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.checkpoints import checkpoints_in
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.paths import get_ckpt_path, get_output_path
from lit_layerstats.experiment.settings import flattened
from lit_layerstats.storage.results import CELL, FAILURE, RESULTS, DamagedRecordError, read_record, write_record

# How a cell is run, as opposed to what it computes.
_HOW = (
    "accelerator",
    "devices",
    "num_nodes",
    "strategy",
    "log_every_n_steps",
    "profiler",
    "max_time",
    "detect_anomaly",
)


def identity_of(settings: AttrDict, data_fingerprint: str | None, start_fingerprint: str | None) -> dict[str, Any]:
    is_novel = settings.phase == "novel"
    parts = {
        "model": settings.model,
        "dataset": {
            k: v for k, v in settings.dataset.items() if k != "name" and (is_novel or not k.startswith("novel"))
        },
        "training": {settings.phase: settings.training[settings.phase]},
        "trainer": {k: v for k, v in settings.trainer.items() if k not in _HOW and not k.startswith("enable_")},
        "run": settings.run,
        "the data's contents": data_fingerprint,
        "init": start_fingerprint,
    }
    identity: dict[str, Any] = json.loads(json.dumps(flattened(parts), default=str))
    return identity


class Cell:
    def __init__(self, settings: AttrDict) -> None:
        self.folder = Path(get_ckpt_path(settings, create=False))
        self.output = Path(get_output_path(settings, create=False))

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return read_record(path) if path.exists() else {}
        except DamagedRecordError as error:
            if path.name != RESULTS:
                raise ExperimentError(f"{error}: move {path.parent} away to run this cell afresh") from None
            return {}  # The checkpoint can be evaluated again.
        except ValueError as error:
            raise ExperimentError(str(error)) from None

    @property
    def identity(self) -> dict[str, Any] | None:
        return self._read(self.folder / CELL).get("identity")

    @property
    def final_step(self) -> int | None:
        """None until training has ended."""
        return self._read(self.folder / CELL).get("final_step")

    @property
    def is_finished(self) -> bool:
        """With its last checkpoint gone, the base phase has nothing to give the novel one."""
        return bool(self._read(self.output / RESULTS)) and (self.folder.name != "base" or self.has_last_checkpoint)

    @property
    def has_last_checkpoint(self) -> bool:
        return self.final_step in checkpoints_in(self.folder)

    def check_is(self, identity: Mapping[str, Any]) -> None:
        """Refuses another config's folder, and touches nothing. One that failed with nothing saved is free again."""
        is_free = (self.output / FAILURE).exists() and not checkpoints_in(self.folder)
        stored = {self.folder: None if is_free else self.identity}
        stored[self.output] = self._read(self.output / RESULTS).get("identity") or stored.get(self.output)
        for folder, other in stored.items():
            keys = [key for key in {**(other or {}), **identity} if other and other.get(key) != identity.get(key)]
            if other and keys:
                named = [key for key in keys if key != "the data's contents"] or keys
                changes = "; ".join(f"{key} was {other.get(key)}, is now {identity.get(key)}" for key in named)
                raise ExperimentError(
                    f"{folder} holds a run with another config: {changes}. Pass the earlier values to go on with it, "
                    f"give this run another task_name or ckpt_dir and inference.output_dir, or delete {self.folder} "
                    f"and {self.output}"
                )
        if self.identity is None and checkpoints_in(self.folder):
            raise ExperimentError(
                f"{self.folder} holds checkpoints of an unknown run: choose another task_name or ckpt_dir"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock", timeout=0).acquire()
        except Timeout:
            raise ExperimentError(f"another job is running {self.folder}: wait for it to end, or stop it") from None
        with lock:
            yield

    def claim(self, identity: Mapping[str, Any], hydra_files: Mapping[str, str]) -> None:
        if not checkpoints_in(self.folder):
            self._set_aside_the_last_try()
        self.output.mkdir(parents=True, exist_ok=True)
        (self.output / FAILURE).unlink(missing_ok=True)
        self.note(identity=identity, output=str(self.output.resolve()))
        (self.folder / ".hydra").mkdir(exist_ok=True)
        for name, text in hydra_files.items():
            (self.folder / ".hydra" / name).write_text(text, encoding="utf-8")

    def _set_aside_the_last_try(self) -> None:
        """Its logs would pass for a second run."""
        aside = self.folder / f".unfinished-{time.time_ns()}"
        for path in (self.folder / name for name in ("logs", "layerstats", CELL)):
            if path.exists():
                aside.mkdir(exist_ok=True)
                path.rename(aside / path.name)

    def note(self, **fields: Any) -> None:
        write_record(self.folder / CELL, self._read(self.folder / CELL) | fields)
