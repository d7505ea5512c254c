"""Fits a batch's padding mask to a layer's output."""

from torch import Tensor, nn

from lit_layerstats.batches.containers import Key
from lit_layerstats.batches.padding import find_decoder_mask, find_padding_mask
from lit_layerstats.sources.training import Ranks


class BatchMasks:
    """The masks of one micro-batch."""

    def __init__(self, batch: object, mask_key: Key | None, ranks: Ranks, *, has_encoder: bool) -> None:
        self._ranks = ranks
        self.mask = find_padding_mask(batch, mask_key)
        self._decoder_mask = find_decoder_mask(batch) if has_encoder else None
        self.fits = self.misfits = 0

    def for_output(self, output: Tensor, stack: str, module: nn.Module) -> Tensor | None:
        """A mask that broadcasts to `output`, or None if it has no padding that the batch describes."""
        if output.is_nested:
            return None
        is_decoder = "decoder" in stack and self._decoder_mask is not None
        masks = [mask for mask in (self._decoder_mask if is_decoder else None, self.mask) if mask is not None]
        for mask in masks:
            # A causal model is often fed all tokens but the last.
            for candidate in (mask, mask[:, :-1]):
                for part in (candidate, *self._own_part(candidate)):
                    if (fitted := _fit(part, output, module)) is not None:
                        self.fits += 1
                        return fitted
        self.misfits += bool(masks) and output.dim() > 2
        return None

    def _own_part(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Under sequence parallelism, this rank's stretch of each row."""
        size = self._ranks.tensor_parallel_size
        return mask.chunk(size, dim=1)[self._ranks.rank % size :][:1] if size > 1 else ()


def _fit(mask: Tensor, output: Tensor, module: nn.Module) -> Tensor | None:
    rows, length = mask.shape
    shape, ones = tuple(output.shape), (1,) * (output.dim() - 2)
    if output.dim() == 2:
        return mask.reshape(-1, 1) if shape[0] == rows * length else None
    if shape[:2] == (rows, length) and not (rows == length and _is_sequence_first(module)):
        return mask.reshape(rows, length, *ones)
    if shape[:2] == (length, rows):
        return mask.T.reshape(length, rows, *ones)
    if (shape[0], shape[2]) == (rows, length):  # Channels or heads come second.
        return mask.reshape(rows, 1, length, *ones[1:])
    return None


def _is_sequence_first(module: nn.Module) -> bool:
    return any(vars(inner).get("batch_first") is False for inner in module.modules())
