"""Fits a batch's padding mask to a layer's output."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor, nn

from lit_layerstats._warnings import Notices
from lit_layerstats.batches.containers import Key
from lit_layerstats.batches.padding import find_decoder_mask, find_padding_mask, list_padding_masks
from lit_layerstats.sources.agreement import Ranks
from lit_layerstats.summary.table import move

_ENCODER, _DECODER = (re.compile(rf"(?<![a-z]){short}(?![a-z])|{short}oder", re.IGNORECASE) for short in ("enc", "dec"))
_VISION = re.compile(r"vision|visual|image|img", re.IGNORECASE)


class BatchMasks:
    """Owns the masks of one micro-batch, and the forms in which they have fitted its outputs."""

    def __init__(self, batch: object, mask_key: Key | None, ranks: Ranks, stacks: Collection[str]) -> None:
        self._ranks = ranks
        self.mask = find_padding_mask(batch, mask_key)
        has_encoder = any(_ENCODER.search(s) and not (_DECODER.search(s) or _VISION.search(s)) for s in stacks)
        self._masks: dict[str, Tensor | None] = dict.fromkeys(stacks, self.mask)
        for stack in stacks if len(stacks) > 1 else ():
            if _DECODER.search(stack) and has_encoder:
                self._masks[stack] = find_decoder_mask(batch)
            elif _VISION.search(stack):
                self._masks[stack] = None
        self._fitted: dict[str, bool] = {}
        self._forms: dict[tuple[object, ...], Tensor | None] = {}

    @property
    def misfits(self) -> list[str]:
        """The stacks that have a mask which fitted none of their outputs."""
        return [stack for stack, has_fitted in self._fitted.items() if not has_fitted]

    def for_output(self, output: Tensor, stack: str, module: nn.Module) -> Tensor | None:
        """A mask that broadcasts to `output`, or None if it has no padding that the batch describes."""
        if output.is_nested or (mask := self._masks.get(stack, self.mask)) is None:
            return None
        # Only where the first two dimensions are of one length does the module decide which is the batch.
        shape = output.shape
        key = stack, shape, output.device, shape[0] == shape[1] and is_sequence_first(module)
        if key not in self._forms:
            fitted = self._fit(mask, output, stack, module)
            self._forms[key] = None if fitted is None else move(fitted, output.device)
        return self._forms[key]

    def for_tokens(self, stack: str, rows: int, length: int) -> Tensor | None:
        """The stack's mask as `[rows, length]`, if it is of that shape."""
        mask = self._masks.get(stack, self.mask)
        fits = mask is not None and len(mask) == rows and mask.shape[1] - length in (0, 1)
        return mask[:, :length] if fits and mask is not None else None

    def _fit(self, mask: Tensor, output: Tensor, stack: str, module: nn.Module) -> Tensor | None:
        # A causal model is often fed all tokens but the last.
        parts = [part for whole in (mask, mask[:, :-1]) for part in (whole, *self._own_part(whole))]
        for fit in (_fit_leading, _fit_after_channels):
            for part in parts:
                if (fitted := fit(part, output, module)) is not None:
                    self._fitted[stack] = True
                    return fitted
        if output.dim() > 2 and stack in self._masks:
            self._fitted.setdefault(stack, False)
        return None

    def _own_part(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Under sequence parallelism, this rank's stretch of each row."""
        size = self._ranks.tensor_parallel_size
        return mask.chunk(size, dim=1)[self._ranks.rank % size :][:1] if size > 1 else ()


@dataclass(frozen=True)
class MaskFinder:
    """Finds the masks of each batch, and warns where activations may include padding all the same."""

    key: Key | None
    ranks: Ranks
    stacks: Collection[str]
    notices: Notices

    def __call__(self, batch: object) -> BatchMasks:
        masks = BatchMasks(batch, self.key, self.ranks, self.stacks)
        if self.key is None and len(names := list_padding_masks(batch)) > 1:
            used = "none is used" if masks.mask is None else "the plain attention_mask is used for every pass"
            self.notices.warn(
                "masks",
                f"the batch has several padding masks ({', '.join(names)}) and {used}, so activations may include "
                "padding: name the one that fits with mask_key",
            )
        if self.key is not None and masks.mask is None:
            self.notices.warn(
                "mask_key", f"a batch has no mask under mask_key={self.key!r}, so activations include its padding"
            )
        return masks

    def warn_of_misfits(self, masks: BatchMasks) -> None:
        if masks.misfits:
            self.notices.warn(
                "mask shape",
                f"the batch's padding mask fits no output of the {masks.misfits[0]}_* layers, so they include padding. "
                "Put a mask of the outputs' [batch, length] into the batch, and name it with mask_key",
            )


def _fit_leading(mask: Tensor, output: Tensor, module: nn.Module) -> Tensor | None:
    rows, length = mask.shape
    shape, ones = tuple(output.shape), (1,) * (output.dim() - 2)
    if output.dim() == 2:
        return mask.reshape(-1, 1) if shape[0] == rows * length else None
    if shape[:2] == (rows, length) and not (rows == length and is_sequence_first(module)):
        return mask.reshape(rows, length, *ones)
    return mask.T.reshape(length, rows, *ones) if shape[:2] == (length, rows) else None


def _fit_after_channels(mask: Tensor, output: Tensor, module: nn.Module) -> Tensor | None:
    fits = output.dim() > 2 and (output.shape[0], output.shape[2]) == tuple(mask.shape)
    return mask.reshape(len(mask), 1, -1, *(1,) * (output.dim() - 3)) if fits else None


def is_sequence_first(module: nn.Module) -> bool:
    return any(vars(inner).get("batch_first") is False for inner in module.modules())
