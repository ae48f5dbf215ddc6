"""The head phantom as napari sample data."""

from dataclasses import replace
from typing import Any

from ..engine.tiles import compute_array
from ..phantom import make_phantom
from .layer_data import LayerData, make_channel_layer_data
from .reader import attach_current_session


def head() -> list[LayerData]:
    """Return a healthy head (PD, T1, T2 and FLAIR) with its true labels."""
    return _make_phantom_layers(in_memory=True)


def head_with_tumour() -> list[LayerData]:
    """Return a head with a tumour and a bias field."""
    return _make_phantom_layers(
        in_memory=True, lesion=True, bias=0.15, channels=("T1ce", "T1", "T2", "FLAIR")
    )


def large_head() -> list[LayerData]:
    """Return a lazily computed head with 0.4 mm voxels."""
    return _make_phantom_layers(in_memory=False, shape=(450, 550, 450))


def _make_phantom_layers(in_memory: bool, **options: Any) -> list[LayerData]:
    phantom = make_phantom(**options)
    arrays = {**phantom.volume.channels, "true labels": phantom.labels}
    if in_memory:
        arrays = {name: compute_array(array) for name, array in arrays.items()}
    layers = make_channel_layer_data(replace(phantom.volume, channels=arrays))
    for _, settings, _ in layers:
        settings["visible"] = settings["name"] == "T1"
    attach_current_session()
    return layers
