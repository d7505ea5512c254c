"""Finds and reads the images of a tree with a folder for each class."""

import io
import os
import unicodedata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_layerstats._extras import require
from lit_layerstats.experiment.errors import ExperimentError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}


def find_classes(path: str) -> dict[str, list[Path]]:
    """Each folder below `path` that holds images, by its path inside it. Hidden and other files are passed over."""
    root, classes, visited = Path(path).expanduser(), {}, set()
    if not root.is_dir():
        raise ExperimentError(f"{path} is no folder: give a tree with a folder of images for each class, unzipped")
    for folder, children, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        children[:] = sorted(c for c in children if _is_shown(c) and os.path.realpath(Path(folder, c)) not in visited)
        files = [Path(folder, name) for name in names if _is_shown(name) and Path(name).suffix.lower() in _SUFFIXES]
        if files and Path(folder) != root:
            name = unicodedata.normalize("NFC", Path(folder).relative_to(root).as_posix())
            classes[name] = sorted(files, key=lambda file: (file.name.casefold(), file.name))
    # A picture beside the classes' folders, such as a cover, makes no class.
    parents = {str(parent) for name in classes for parent in Path(name).parents}
    classes = {name: classes[name] for name in sorted(classes) if name not in parents or len(classes[name]) > 1}
    if not classes:
        raise ExperimentError(f"{path} has no folder with images in it; images end in {' '.join(sorted(_SUFFIXES))}")
    return classes


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ExperimentError(f"{path} can't be read ({error.strerror}): replace or remove it") from None


def read_image(path: Path, data: bytes, size: int, *, colour: bool, crop: bool) -> Tensor:
    """[channels, size, size], from 0 to 1."""
    pil, ops = (
        require(f"PIL.{name}", extra="examples", purpose="dataset=image_folder") for name in ("Image", "ImageOps")
    )
    try:
        with pil.open(io.BytesIO(data)) as file:
            image = ops.exif_transpose(file)
            if image.mode.startswith("I"):  # Converting 16 bits to 8 would clip them.
                image = pil.fromarray((np.asarray(image) / 257).astype(np.uint8))
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError) as error:
        reason = "its format is unknown" if isinstance(error, pil.UnidentifiedImageError) else error
        raise ExperimentError(f"{path} can't be read as an image ({reason}): replace or remove it") from None
    pixels = np.atleast_3d(np.asarray(image.convert("RGB" if colour else "L")))
    if crop:
        pixels = _cropped(pixels)
    scaled = torch.tensor(pixels).permute(2, 0, 1).float() / 255
    return torch.nn.functional.adaptive_avg_pool2d(scaled, size)


def _cropped(pixels: np.ndarray) -> np.ndarray:
    """The least square around what differs from the corner's colour."""
    rows, columns = np.nonzero((np.abs(pixels.astype(int) - pixels[0, 0]) > 16).any(2))
    if not len(rows):
        return pixels
    inner = pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    side = max(inner.shape[:2])
    square, top, left = (
        np.tile(pixels[0, 0], (side, side, 1)),
        (side - inner.shape[0]) // 2,
        (side - inner.shape[1]) // 2,
    )
    square[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
    return square
