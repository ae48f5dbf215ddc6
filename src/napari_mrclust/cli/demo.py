"""``mrclust demo``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ..algorithms.fcm import FuzzyCMeans
from ..engine.tiles import compute_array
from ..io.atomic import stage_output
from ..io.writing import lock_output_directory
from ..phantom import make_phantom
from ..results.display import get_label_colors
from ..results.result import Result
from ..results.storage.loading import is_saved_result
from ..workflows.cluster import cluster
from . import options as o
from .console import print_message, print_result, show_progress_and_connect
from .view import create_viewer, has_display


def command(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Write here instead of opening the viewer.",
        ),
    ] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Cluster a generated head phantom, and open it in napari.

    With no display, the results and a picture go to ./mrclust-demo instead.
    """
    with show_progress_and_connect():
        phantom = make_phantom(channels=("PD", "T1", "T2"))
        channels = {
            name: compute_array(a, f"Making {name}")
            for name, a in phantom.volume.channels.items()
        }
        volume = replace(phantom.volume, channels=channels)
        result = cluster(volume, FuzzyCMeans(n_clusters=3), mask="brain")
    if output is None and has_display():
        viewer = create_viewer()
        import napari

        from ..gui.show import show

        show(result, viewer)
        napari.run()
        return
    directory = (output or Path("mrclust-demo")).expanduser()
    overwrite = overwrite or (output is None and is_saved_result(directory))
    with (
        lock_output_directory(directory, ["demo.png"], overwrite=overwrite),
        show_progress_and_connect(),
    ):
        result.save(directory, report=True, overwrite=overwrite)
        _write_figure(result, directory / "demo.png")
    print_result(result, directory.resolve())
    print_message(
        f"See {(directory / 'demo.png').resolve()}, or report.html beside it."
    )


def _write_figure(result: Result, path: Path) -> None:
    """Write one axial slice of T1, labels, quantized and typicality to `path`."""
    from matplotlib.figure import Figure

    z = result.volume.shape[0] * 9 // 16
    quantized = np.moveaxis(result.raster("quantized")[:, z], 0, -1)
    panels = {
        "T1": (result.volume["T1"][z], "gray"),
        "Labels": (get_label_colors(result)[result.raster("labels")[z]], None),
        "Quantized": (quantized / quantized.max(axis=(0, 1)), None),
        "Typicality": (result.raster("typicality")[z], "viridis"),
    }
    figure = Figure(figsize=(12, 4), layout="constrained", facecolor="black")
    for axes, (title, (image, colormap)) in zip(
        figure.subplots(1, 4), panels.items(), strict=True
    ):
        axes.imshow(image, cmap=colormap, origin="lower", interpolation="nearest")
        axes.set_title(title, color="white")
        axes.set_axis_off()
    with stage_output(path) as staging_path:
        figure.savefig(staging_path, dpi=100)
