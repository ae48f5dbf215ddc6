"""Type aliases for the arguments of public functions.

The aliases are evaluated lazily, so this module imports nothing at run time. Use them
in annotations only, not in `isinstance` or in the fields of a `Record`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping, Sequence

    from napari.layers import Layer

    from .raster import Source
    from .volume import Volume

type PathLike = str | os.PathLike[str]
"""The path of a file or directory."""

type ImageLike = Volume | PathLike | Layer | Source
"""One image or label map: a volume, a path, a napari layer or an array."""

type VolumeLike = ImageLike | Sequence[PathLike | Layer | Source] | Mapping[str, Source]
"""A `Volume`, or the paths, layers or arrays of its channels."""

type MaskLike = ImageLike | None
"""An image that is non-zero inside, a Shapes layer, or a mask name such as "brain"."""

type LabelsLike = int | str | Sequence[int | str]
"""One or several labels, each a number or a segment name."""
