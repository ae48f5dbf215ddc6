"""Read PNG, JPEG, PGM, PPM and BMP, applying rotation, palette and transparency."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ...core.errors import InputError
from ...core.grid import Grid
from ...core.volume import Volume, split_colors
from ..decompression import MAX_DEFLATE_RATIO, HeaderFile, make_truncation_error

_DECODERS = ("PNG", "JPEG", "PPM", "BMP")
_MAX_PIXELS_PER_BYTE = {"JPEG": 512, "MPO": 512, "PPM": 8}
"""Maximum compression by format. JPEG uses at least one bit per 8 x 8 pixels."""
_HIGH_BIT_DEPTH_MODES = ("I", "F")


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read one slice, as a grey channel or as red, green and blue."""
    return [read_picture(path, name, _DECODERS)]


def read_picture(path: Path, name: str, decoders: tuple[str, ...]) -> Volume:
    """Read with one of Pillow's `decoders`, whatever the file's suffix."""
    with HeaderFile(path) as file, _open_image(path, file, decoders) as image:
        file.end_header()
        pixels = image.width * image.height
        compression = _MAX_PIXELS_PER_BYTE.get(
            image.format or "", 8 * MAX_DEFLATE_RATIO
        )
        if pixels > compression * path.stat().st_size:
            raise make_truncation_error(path, pixels)
        ImageOps.exif_transpose(image, in_place=True)
        values, has_transparency = _composite_on_black(image)
    color = values.ndim == 3
    planes = split_colors(values) if color else {name: values}
    channels = {key: np.array(plane)[None] for key, plane in planes.items()}
    notes = (
        f"The transparent parts of '{name}' are read as black.",
    ) * has_transparency
    grid = Grid.from_spacing((1, *values.shape[:2]))
    return Volume(channels, grid, notes=notes, color=color)


def _open_image(path: Path, file: HeaderFile, decoders: tuple[str, ...]) -> Image.Image:
    try:
        return Image.open(file, formats=decoders)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"'{path}' is damaged or not a picture.") from error


def _composite_on_black(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Return (y, x) or (y, x, 3) values on black, and whether any were transparent."""
    if image.mode.startswith(_HIGH_BIT_DEPTH_MODES):
        values = np.asarray(image)
        return values.astype(values.dtype.newbyteorder("="), copy=False), False
    is_grey = image.mode in ("1", "L", "LA")
    if not image.has_transparency_data:
        values, has_transparency = (
            np.asarray(image.convert("L" if is_grey else "RGB")),
            False,
        )
    else:
        with_alpha = np.asarray(image.convert("LA" if is_grey else "RGBA"))
        values, alpha = with_alpha[..., :-1], with_alpha[..., -1:]
        has_transparency = bool(alpha.min() < 255)
        if has_transparency and not values.any():  # only the alpha band holds data
            return alpha[..., 0], False
        values = ((values * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
        values = values[..., 0] if is_grey else values
    if image.mode in ("P", "PA") and (values == values[..., :1]).all():
        values = values[..., 0]
    return values, has_transparency
