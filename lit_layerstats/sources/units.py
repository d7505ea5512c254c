"""Which units of each ReLU module have fired."""

import re
from functools import partial
from itertools import accumulate

from torch import Tensor, nn

from lit_layerstats.sources.base import Plan, Readings, Step
from lit_layerstats.sources.model_view import ModelView
from lit_layerstats.sources.taps import TappingSource, is_recomputing
from lit_layerstats.summary.table import move

FIRED, POSITIONS = "units fired", "unit positions"
_RELUS = (nn.ReLU, nn.ReLU6)
# Enough to tell few positions from many, and small enough to add up over any number of ranks.
_MOST_POSITIONS = 1 << 12


def weight_owner(path: str) -> str:
    """The module whose weight, or normalised weight's direction, this is; any other path is returned as it is."""
    return re.sub(r"\.(weight(_v|_orig)?|parametrizations\.weight\.original1?)$", "", path)


def unit_counts(view: ModelView) -> dict[int, int]:
    """By the row of its weight, the width of each Linear and convolution; nothing for a model with no ReLU module."""
    modules = view.inventory.bare_modules
    if not any(isinstance(module, _RELUS) for module in modules.values()):
        return {}
    counts = {}
    for row, tensor in enumerate(view.layout.tensors):
        attributes = vars(modules[owner]) if (owner := weight_owner(tensor.path)) in modules else {}
        width = attributes.get("out_features") or attributes.get("out_channels") or attributes.get("nf")
        if isinstance(width, int):
            counts[row] = width
    return counts


class Units(TappingSource):
    """A ReLU's units are counted as those of the module that ran before it, since one ReLU often serves many."""

    name = "units"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        counts = self.plan.unit_counts
        self._places = dict(zip(counts, enumerate(accumulate(counts.values(), initial=0)), strict=False))
        self._last: tuple[int, int] | None = None

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        counts = plan.unit_counts
        return Readings(marks={FIRED: plan.no_marks(sum(counts.values())), POSITIONS: plan.no_marks(len(counts))})

    def start_batch(self, batch: object) -> None:
        if not self._places:
            return
        modules = self.training.view.inventory.bare_modules
        for row in self._places:
            module = modules[weight_owner(self.plan.layout.tensors[row].path)]
            dim = -1 - len(vars(module).get("kernel_size", ()))
            self.tap(module, after=partial(self._on_weighted, row, dim))
        for relu in {id(module): module for module in modules.values() if isinstance(module, _RELUS)}.values():
            self.tap(relu, after=self._on_relu)

    def _on_weighted(self, row: int, dim: int, output: object) -> None:
        self._last = row, dim

    def _on_relu(self, output: Tensor) -> None:
        last, self._last = self._last, None
        if last is None or is_recomputing() or type(output) is not Tensor or output.is_nested or not output.numel():
            return
        row, dim = last
        width = self.plan.unit_counts[row]
        if output.dim() < -dim or output.shape[dim] != width:
            return
        others = [other for other in range(output.dim()) if other != dim % output.dim()]
        fired = move((output.amax(others) if others else output) != 0, self.plan.device)
        index, start = self._places[row]
        self.readings.marks[FIRED][start : start + width].bitwise_or_(fired)
        self.readings.marks[POSITIONS][index].add_(min(output.numel() // width, _MOST_POSITIONS))
