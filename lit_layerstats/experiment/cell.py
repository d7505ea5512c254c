"""A cell: one phase of one task with one k and pair of seeds, with the two folders and the checkpoints that it owns.

Its records say what it is. The *identity* has the settings that decide what it computes, so that no other config takes
over its folders. `made_from` has digests of the user's files, so that an edit keeps cells from being pooled.
"""

import ast
import hashlib
import json
import os
import re
import site
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from zipfile import is_zipfile

import torch
from filelock import FileLock, Timeout
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.building import target_of
from lit_layerstats.experiment.data.cache import digest_of
from lit_layerstats.experiment.data.splitting import stable_number
from lit_layerstats.experiment.hiding import Secrets
from lit_layerstats.experiment.messages import ExperimentError
from lit_layerstats.experiment.paths import get_ckpt_path, get_output_path
from lit_layerstats.experiment.settings import flattened, is_built_in
from lit_layerstats.history.folder import without_credentials
from lit_layerstats.history.results import (
    CELL,
    CONTENTS,
    FAILURE,
    RESULTS,
    WHERE_THE_DATA_IS,
    DamagedRecordError,
    differing_files,
    differing_keys,
    files_of,
    is_hidden,
    read_record,
    real_paths,
    write_record,
)
from lit_layerstats.inspect.opening import locate
from lit_layerstats.inspect.saved import CheckpointError
from lit_layerstats.integrations.lightning import trainer_access

CHECKPOINT_FILE = "model.ckpt"


# How a cell is run, as opposed to what it computes.
_HOW_IT_RUNS = (
    "accelerator",
    "devices",
    "num_nodes",
    "strategy",
    "log_every_n_steps",
    "profiler",
    "max_time",
    "detect_anomaly",
)
# These keys of a dataset change none of its examples.
_NO_DATA = ("name", "same_names_differ")


class Cell:
    """`folder` holds its checkpoints, and `output` its results.

    The methods' `job` is what a job would record of itself: its `identity`, `paths` and `made_from`.
    """

    def __init__(self, settings: AttrDict) -> None:
        self.folder = Path(get_ckpt_path(settings, create=False))
        self.output = Path(get_output_path(settings, create=False))
        self._is_novel = settings.phase == "novel"

    @property
    def record(self) -> dict[str, Any]:
        return _read(self.folder / CELL)

    @property
    def results(self) -> dict[str, Any]:
        return _read(self.output / RESULTS)

    @property
    def final_step(self) -> int | None:
        """None until training has ended."""
        return self.record.get("final_step")

    @property
    def is_finished(self) -> bool:
        """With its last checkpoint gone, the base phase has nothing to give the novel one."""
        return bool(self.results) and (self.folder.name != "base" or self.has_last_checkpoint)

    @property
    def has_last_checkpoint(self) -> bool:
        return self.final_step in checkpoints_in(self.folder)

    def check_is(self, job: Mapping[str, Any], unknown: Collection[str] = ()) -> None:
        """Refuses another config's folder, and touches nothing. One that failed with nothing saved is free again.

        The `unknown` keys of the identity aren't compared.
        """
        is_free = (self.output / FAILURE).exists() and not every_checkpoint_in(self.folder)
        record = {} if is_free else self.record
        for folder, stored in ((self.folder, record), (self.output, self.results)):
            keys = _differences(stored, job, unknown) if stored.get("identity") else []
            if keys:
                changes = "; ".join(_change(key, stored["identity"].get(key), job["identity"].get(key)) for key in keys)
                raise ExperimentError(
                    f"{folder} holds a run with another config: {changes}. Pass the earlier values to go on with it, "
                    f"give this run another task_name or ckpt_dir and inference.output_dir, or delete {self.folder} "
                    f"and {self.output}"
                )
        if "identity" not in self.record and every_checkpoint_in(self.folder):
            raise ExperimentError(
                f"{self.folder} holds checkpoints of an unknown run: choose another task_name or ckpt_dir"
            )

    def changed_files(self, job: Mapping[str, Any]) -> list[str]:
        """Those that have changed since this cell, or another of its task's novel phase, was made."""
        records = [self.record] if checkpoints_in(self.folder) else []
        if self._is_novel:
            records += map(_read, self.output.parents[2].glob(f"run-*/*-shot/shuffle_seed-*/{RESULTS}"))
        return sorted({name for record in records for name in differing_files(record, job)})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / ".lock", timeout=0).acquire()
        except Timeout:
            raise ExperimentError(f"another job is running {self.folder}: wait for it to end, or stop it") from None
        except OSError as error:
            raise ExperimentError(
                f"{self.folder} can't be written: {error.strerror}. Choose another ckpt_dir"
            ) from None
        with lock:
            try:
                self.output.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ExperimentError(
                    f"{self.output} can't be made: {error.strerror}. Choose another inference.output_dir"
                ) from None
            yield

    def claim(self, job: Mapping[str, Any], hydra_files: Mapping[str, str]) -> None:
        """Record that the job is about to train here."""
        if not checkpoints_in(self.folder):
            self._set_aside_the_last_try()
        (self.output / FAILURE).unlink(missing_ok=True)
        self.update_record({**job, "made_from": self.made_from(job), "output": str(self.output.resolve())})
        (self.folder / ".hydra").mkdir(exist_ok=True)
        for name, text in hydra_files.items():
            (self.folder / ".hydra" / name).write_text(text, encoding="utf-8")

    def update_record(self, fields: dict[str, Any]) -> None:
        write_record(self.folder / CELL, self.record | fields)

    def made_from(self, job: Mapping[str, Any]) -> dict[str, str]:
        """A cell that goes on after a file has changed is made from both versions, and so like no other cell."""
        before, files = files_of([self.record, job])
        versions = {name: [*before.get(name, now).split("+"), now] for name, now in files.items()}
        return {name: "+".join(dict.fromkeys(digests)) for name, digests in versions.items()}

    def _set_aside_the_last_try(self) -> None:
        """Its logs would pass for a second run."""
        aside = self.folder / f".unfinished-{time.time_ns()}"
        damaged = [path.parent for path in every_checkpoint_in(self.folder).values()]
        for path in (*damaged, *(self.folder / name for name in ("logs", "layerstats", CELL))):
            if path.exists():
                aside.mkdir(exist_ok=True)
                path.rename(aside / path.name)


class Resumable(Callback):
    """Saves whole checkpoints or none, and seeds each batch anew, so that a resumed run draws the same numbers.

    With `ends_light`, the last step's checkpoint, which is never resumed, has no optimizer state.
    """

    def __init__(self, folder: Path, every_n_steps: int, seed: int, secrets: Secrets, *, ends_light: bool) -> None:
        self._folder = folder
        self._interval = every_n_steps
        self._seed = seed
        self._ends_light = ends_light
        self._secrets = secrets
        self._saved_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        torch.manual_seed(stable_number(self._seed, trainer.global_rank, trainer.current_epoch, batch_idx) % 2**32)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_due = trainer.global_step // self._interval > self._saved_step // self._interval
        if is_due and trainer_access.ends_step(trainer):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._saved_step = trainer.global_step
        partial = self._folder / ".checkpoint.partial"
        with self._secrets.out_of_hparams("_hparams", trainer.lightning_module, getattr(trainer, "datamodule", None)):
            trainer.save_checkpoint(partial, weights_only=self._ends_light and self._saved_step >= trainer.max_steps)
        if trainer.is_global_zero:
            folder = self._folder / f"checkpoint-{self._saved_step}"
            folder.mkdir(exist_ok=True)
            os.replace(partial, folder / CHECKPOINT_FILE)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The whole ones by step, ascending. A zip file's index is at its end, so a cut-off file has none."""
    return {step: path for step, path in every_checkpoint_in(folder).items() if path.is_dir() or is_zipfile(path)}


def every_checkpoint_in(folder: Path) -> dict[int, Path]:
    """By step, ascending, with the damaged ones."""
    found = []
    for path in folder.glob(f"checkpoint-*/{CHECKPOINT_FILE}"):
        if match := re.fullmatch(r"checkpoint-(\d+)", path.parent.name):
            found.append((int(match[1]), path))
    return dict(sorted(found))


def identity_of(settings: AttrDict, data_fingerprint: str | None, start_fingerprint: str | None) -> dict[str, Any]:
    """The settings that decide what a cell computes, by dotted key."""
    dataset = {key: value for key, value in settings.dataset.items() if key not in _NO_DATA}
    if settings.phase != "novel":
        dataset = {key: value for key, value in dataset.items() if not key.startswith("novel")}
    trainer = {
        key: value
        for key, value in settings.trainer.items()
        if key not in _HOW_IT_RUNS and not key.startswith("enable_")
    }
    nested = {
        "model": settings.model,
        "dataset": dataset,
        "training": {settings.phase: settings.training[settings.phase]},
        "trainer": trainer,
        "run": settings.run,
        CONTENTS: data_fingerprint,
        "init": start_fingerprint,
    }
    # A monitor changes training only if it drops steps.
    callbacks = flattened(settings.get("callbacks") or {}, "callbacks.")
    nested |= {key: value for key, value in callbacks.items() if key.endswith(".skip_on") and value}
    identity: dict[str, Any] = json.loads(json.dumps(flattened(nested), default=str))
    return identity


def digests_of_code(settings: AttrDict) -> dict[str, str]:
    """By file, for the user's own model and data and what they import from beside them."""
    digests: dict[str, str] = {}
    for key, name in flattened({"model": settings.model, "dataset": settings.dataset}).items():
        if not key.endswith("._target_") or name.startswith("lit_layerstats."):
            continue
        with suppress(ValueError):  # A nested target that its owner resolves in a way of its own.
            target = target_of(key, {"_target_": name})
            module = sys.modules.get(getattr(target, "__module__", ""))
            is_outermost = key.count(".") == 1
            if module is not None and (is_outermost or not _is_installed(module)):
                digests |= _digests_of_module(module)
    return digests


def digests_of_pretrained_weights(settings: AttrDict) -> dict[str, str]:
    """A built-in model's by its name, and those of the user's own that its config has the path of."""
    digests = {}
    names: list[str] = []
    if is_built_in(settings.model):
        names = [settings.model.name] if settings.model.get("name") else []
    elif settings.init == "pretrained":
        names = list(real_paths(flattened(settings.model)).values())
    for name in names:
        with suppress(CheckpointError, ExperimentError):  # It holds no weights, or loading it will say what is wrong.
            path = os.path.realpath(os.path.expanduser(name))
            digests[path if os.path.exists(path) else name] = "".join(digest_of(str(file)) for file in locate(name))
    return digests


def _read(path: Path) -> dict[str, Any]:
    """The record, which is empty if there is none."""
    try:
        return read_record(path) if path.exists() else {}
    except DamagedRecordError as error:
        if path.name != RESULTS:
            raise ExperimentError(f"{error}: move {path.parent} away to run this cell afresh") from None
        return {}  # The checkpoint can be evaluated again.
    except ValueError as error:
        raise ExperimentError(str(error)) from None


def _change(key: str, before: Any, now: Any) -> str:
    if is_hidden(before) or is_hidden(now):
        return f"{key} has another value"
    return f"{key} was {without_credentials(str(before))}, is now {now}"


def _differences(stored: Mapping[str, Any], job: Mapping[str, Any], unknown: Collection[str]) -> list[str]:
    """The built-in data's files may be anywhere and in any dialect, as long as they hold the same examples."""
    keys = [key for key in differing_keys(stored, job) if key not in unknown]
    if CONTENTS not in keys and job["identity"]["dataset._target_"].startswith("lit_layerstats."):
        keys = [key for key in keys if key not in WHERE_THE_DATA_IS]
    return [key for key in keys if key != CONTENTS] or keys


def _is_installed(module: ModuleType) -> bool:
    folders = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
    return (getattr(module, "__file__", None) or folders[0]).startswith(folders)


@cache
def _digests_of_module(module: ModuleType) -> dict[str, str]:
    """Once for each import, since a process goes on running the code that it has loaded. Comments don't count."""
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py"):
        return {}
    first = Path(file).absolute()
    root = first.parents[module.__name__.count(".") + (first.name == "__init__.py")]
    digests = {}
    waiting = [first]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root).as_posix()
        if name not in digests:
            with suppress(OSError, SyntaxError):
                tree = ast.parse(path.read_bytes())
                digests[name] = hashlib.sha256(ast.unparse(tree).encode(errors="replace")).hexdigest()[:16]
                if not _is_installed(module):
                    waiting += _imported(tree, path, root)
    return digests


def _imported(tree: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    """The files below `root` that the code of `path` imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            folder = root
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.relative_to(root).parts):
            folder = path.parents[node.level - 1] if node.level else root
            package = node.module or ""
            names = [package, *(f"{package}.{alias.name}" for alias in node.names)]
        else:
            continue
        for stem in (folder.joinpath(*name.split(".")) for name in names if not name.startswith("lit_layerstats")):
            files = (Path(f"{stem}.py"), stem / "__init__.py")
            yield from (file for file in files if file.is_file() and file.is_relative_to(root))
