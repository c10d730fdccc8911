"""A folder of images with one subfolder for each class."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from decentralized.errors import InputError
from decentralized.tasks.data.cache import cached
from decentralized.tasks.data.folders import files_under, split_folders, subfolders
from decentralized.tasks.data.samples import Dataset, Samples, require_room

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]  # none of them calls another program
_WHITES = {"I": (255, 4095, 65535), "F": (1, 255)}
_RESCALE = "Scale floats to between 0 and 1, and integers to 8, 12 or 16 bits."
_DAMAGE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)


def read_images(folder: Path, size: int | None) -> Dataset:
    """`size` scales and crops every image to a square. Without it, all must be of one size."""
    if not folder.is_dir():
        raise InputError(f"data.path: {folder} is no folder of images. Name its format in data.name.")
    train_folder, test_folder = split_folders(folder)
    train, test = _listing(train_folder), _listing(test_folder) if test_folder else {}

    files = [*train, *test]
    x = cached(f"images, version 2, {size}", files, lambda: _decode(files, size))
    return Dataset(
        Samples.of(x[: len(train)], np.array(list(train.values())), train_folder),
        Samples.of(x[len(train) :], np.array(list(test.values())), test_folder) if test else None,
    )


def _listing(folder: Path) -> dict[Path, str]:
    """Every image, with the name of its class."""
    labels = {
        file: group.name.casefold() for group in subfolders(folder) for file in files_under(group, _SUFFIXES)
    }
    if not labels:
        raise InputError(
            f"{folder}: has no subfolders with images, one for each class. "
            'If it holds another format, name that in data.name, such as "leaf" or "cifar10".'
        )
    return labels


def _decode(files: list[Path], size: int | None) -> np.ndarray:
    mode = "L" if all(map(_is_grey, files)) else "RGB"
    whites = _whites(files)
    first = _pixels(files[0], mode, size, whites)
    require_room(len(files) * first.nbytes, f"{files[0].parents[1]} (data.image_size shrinks it)")
    x = np.empty((len(files), *first.shape), np.uint8)
    for index, file in enumerate(files):
        pixels = _pixels(file, mode, size, whites)
        if pixels.shape != first.shape:
            raise InputError(
                f"{file}: is {pixels.shape[2]} × {pixels.shape[1]} pixels, and {files[0]} is "
                f"{first.shape[2]} × {first.shape[1]}. Set data.image_size to bring all to one size."
            )
        x[index] = pixels
    return x


def _is_grey(file: Path) -> bool:
    with _opened(file) as image:
        return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _whites(files: list[Path]) -> dict[str, int]:
    """The value of white in images of integers (I) and floats (F). One for all, so that they compare."""
    peaks: dict[str, tuple[float, Path]] = {}
    for file in files:
        with _opened(file) as image:
            if (kind := image.mode[0]) not in _WHITES:
                continue
            values = np.asarray(image)
        low, high = float(values.min()), float(values.max())
        if not 0 <= low <= high <= _WHITES[kind][-1]:
            raise InputError(f"{file}: has values from {low:g} to {high:g}. {_RESCALE}")
        peaks[kind] = max(peaks.get(kind, (high, file)), (high, file))
    if "F" in peaks and 1 < peaks["F"][0] < 16:  # too bright for 0 to 1, and all but black in 0 to 255
        raise InputError(f"{peaks['F'][1]}: has values up to {peaks['F'][0]:g}. {_RESCALE}")
    return {kind: min(white for white in _WHITES[kind] if white >= peak) for kind, (peak, _) in peaks.items()}


def _flattened(image: Image.Image) -> Image.Image:
    """On white, or on black if nothing would show on white."""
    image = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(flat).min() == 255 and image.getchannel("A").getbbox():
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return flat


def _pixels(file: Path, mode: str, size: int | None, whites: dict[str, int]) -> np.ndarray:
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if white := whites.get(image.mode[0]):  # `convert` would clip
            factor = 255 if white == 1 else 256 / (white + 1)
            image = Image.fromarray((np.asarray(image) * factor).astype(np.uint8))
        elif "A" in image.getbands() or "transparency" in image.info:
            image = _flattened(image)
        image = image.convert(mode)
        image = ImageOps.fit(image, (size, size)) if size else image
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(file, formats=_FORMATS) as image,
        ):
            yield image
    except _DAMAGE as error:
        raise InputError(f"{file}: cannot be read as an image ({error})") from None
