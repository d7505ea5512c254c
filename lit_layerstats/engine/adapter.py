"""What the engine needs to know of the loop that it serves. Each integration answers for its framework."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lit_layerstats.capture.modules import unwrapped
from lit_layerstats.history.incidents import FOLDER as INCIDENTS
from lit_layerstats.stats.base import LoopInfo
from lit_layerstats.tensors.distributed import Ranks
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import is_dtensor
from lit_layerstats.tensors.training import Training

DEEPSPEED_STEPS = "DeepSpeed keeps its passes and steps to itself"


class LoopAdapter:
    """Answers questions about a run. What happens in the run reaches the engine as events, and not through this."""

    name: str
    """What the user calls the integration."""
    first_step = 0
    is_global_zero = True
    """Whether this is the one rank that warns, prints and writes the history."""
    is_in_lockstep = False
    """Whether all ranks are sure to take the same steps. In a loop of the user's own, one may skip a batch."""
    patience_seconds = 600.0
    """How long a rank waits to learn whether the others run an engine too."""
    device_of_loss = torch.device("cpu")
    """Where a loss was last seen. The activations are there, even if no parameter is."""

    @property
    def words(self) -> Mapping[str, str]:
        """How its users write the fixes that findings advise, where that differs from plain PyTorch."""
        return {}

    def model(self) -> nn.Module:
        raise NotImplementedError

    def optimizers(self) -> Sequence[Any]:
        """Empty if they are to be found as they step."""
        raise NotImplementedError

    def scaler(self) -> Any:
        """The GradScaler, if there is one."""
        return None

    def device(self, view: ModelView) -> torch.device:
        raise NotImplementedError

    def ranks(self, view: ModelView) -> Ranks:
        raise NotImplementedError

    def training(self, view: ModelView, ranks: Ranks) -> Training:
        raise NotImplementedError

    def loop_info(self) -> LoopInfo:
        return LoopInfo()

    def is_logged(self, step: int) -> bool:
        """Whether the loop would log this step. It is asked only where the user has given no interval."""
        raise NotImplementedError

    def loggers(self) -> Sequence[Any]:
        raise NotImplementedError

    def logged_step(self, step: int) -> int:
        """The number under which the present step's loss is logged."""
        return step

    def folder(self) -> str | None:
        """Where a history goes unless the user names a place; None for a run that should leave no files."""
        raise NotImplementedError

    def incidents_folder(self, dirpath: str | None) -> Path | None:
        """A local one beside the history, since a batch must not travel to a bucket. Any rank may ask."""
        place = dirpath or self.folder()
        if place is None:
            return None
        if "://" in place or "::" in place:
            return Path.cwd() / INCIDENTS
        path = Path(place).expanduser().absolute()
        folder = path.parent if dirpath else path
        wandb_folder = getattr(getattr(sys.modules.get("wandb"), "run", None), "dir", None)
        if wandb_folder and folder.is_relative_to(Path(wandb_folder).absolute()):  # W&B uploads all that is in there.
            folder = Path(wandb_folder).absolute().parents[1]
        return folder / INCIDENTS

    def why_steps_are_hidden(self) -> str | None:
        """Why a step can be neither replayed nor dropped, if that is so."""
        return DEEPSPEED_STEPS if type(self.model()).__name__ == "DeepSpeedEngine" else None

    def version_depth(self) -> int:
        """Which folder from the end of `folder` is a logger's version, of which each fit gets a new one. 0 for none."""
        folder = self.folder()
        logger = next((each for each in self.loggers() if str(getattr(each, "log_dir", "")) == folder), None)
        version = getattr(logger, "version", None)
        if folder is None or version in (None, ""):
            return 0
        depth = 1 + len(PurePath(getattr(logger, "sub_dir", None) or "").parts)
        names = PurePath(folder).parts
        is_version = len(names) >= depth and names[-depth] in (str(version), f"version_{version}")
        return depth if is_version else 0

    def bare_model(self) -> nn.Module:
        """The user's own, without what DDP, FSDP, Fabric or the compiler have put around it."""
        return unwrapped(self.model())

    def hyperparameters(self) -> Mapping[str, Any]:
        """Those besides the model's `hparams` and the optimizers'. They may be nested, and of any type."""
        config = getattr(self.bare_model(), "config", None)
        return {"config": config.to_dict()} if config is not None and hasattr(config, "to_dict") else {}

    def parallelism(self) -> str:
        """It differs between two runs if their ranks may hold different shards."""
        size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if size == 1:
            return "1 rank"
        is_split = any(map(is_dtensor, self.model().parameters()))
        return f"{size} ranks, {'DTensor' if is_split else type(self.model()).__name__}"
