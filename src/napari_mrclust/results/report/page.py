"""One self-contained HTML page about a result."""

import platform
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import __version__
from ...brain.class_scheme import get_class_scheme
from ...brain.lesions.locations import LOCATIONS
from ...core.display import get_class_color
from ...core.parameters import parameters
from ...core.progress import report_progress
from ...io.atomic import write_text
from ...preprocess.sample import SINGLE_VOXEL, sample_mask
from ...subjects.display_name import infer_subject_name
from ..cache import IntensityTables
from ..measurements import get_largest_components
from . import plots
from .slice_images import (
    SliceRenderer,
    format_slice_title,
    get_slice_axis,
    render_typicality_colorbar,
)
from .templates import render_template

if TYPE_CHECKING:
    from ..result import Result

type Columns = dict[str, Any]
"""A table, as a sequence of values for each column heading."""

_LIBRARIES = ("numpy", "scipy", "numba", "dask", "nibabel", "scikit-image")
_MAX_MOSAIC_CHANNELS = 4
"""Maximum number of channels that get a row in the slice mosaic."""
_MAX_LISTED_LESIONS = 15
"""Maximum number of rows in the table of the largest lesions."""
_MAX_BORDER_TABLE_CLASSES = 12
"""Maximum class count for the table of border areas, which must fit the page."""
_STATISTIC_TITLES = ("Mean", "SD", "Median", "P10", "P90")
_INDEX_TITLES = {
    "psnr": "PSNR (dB)",
    "rmse": "RMSE",
    "mae": "MAE",
    "ici": "SICM intimacy (%)",
    "typicality": "Mean typicality",
    "voxels": "Voxels in the mask",
}


def write_report(result: Result, path: Path, measured: IntensityTables) -> Path:
    """Write the page of `Result.report` to `path`; it has no file paths or links."""
    volume, grid = result.volume, result.volume.grid
    is_photo = volume.color and grid.shape[0] == 1 and grid.spacing == (1, 1, 1)
    page = render_template(
        files(__package__).joinpath("page.html.jinja").read_text("utf-8"),
        subject=result.subject or infer_subject_name(volume),
        title=get_class_scheme(result.model).title,
        is_photo=is_photo,
        result=result,
        size=" \N{MULTIPLICATION SIGN} ".join(map(str, grid.shape[::-1])),
        spacing=" \N{MULTIPLICATION SIGN} ".join(
            f"{s:.3g}" for s in grid.spacing[::-1]
        ),
        classes=result.model.classes,
        colors=[c.color for c in result.model.classes],
        tables=_build_class_tables(result, measured, is_photo),
        quality=result.quality,
        structures=_build_structure_tables(result) if result.has_structures else [],
        lesions=_build_lesion_tables(result) if result.has_lesions else None,
        heterogeneity=result.heterogeneity(),
        voxels=result.get_tally().voxels.sum(),
        non_finite_count=result.get_tally().non_finite,
        fidelity=result.fidelity(),
        sicm=result.sicm(),
        **_render_slices(result),
        plots=_render_plots(result, get_slice_axis(grid)),
        marks=[
            (format_slice_title(grid, mark.axis, mark.slice), mark)
            for mark in sorted(result.marks, key=lambda m: (m.axis, m.slice))
        ],
        settings=_collect_settings(result),
        versions={
            "napari-mrclust": __version__,
            "Python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
    )
    write_text(path, page)
    return path


def _render_slices(result: Result) -> dict[str, Any]:
    """Return the template variables for the three planes and the slice mosaic."""
    volume, renderer = result.volume, SliceRenderer(result)
    specs, names = (
        renderer.selector.select_series(),
        volume.names[:_MAX_MOSAIC_CHANNELS],
    )
    report_progress("Drawing slices", 0, 2)
    if volume.color and len(names) == 3:
        rows = [renderer.render_rgb(specs)]
    else:
        rows = [renderer.render_channel(name, specs) for name in names]
    report_progress("Drawing slices", 1, 2)
    regions = []
    if result.has_structures:
        plane_specs = replace(
            renderer.selector, focus_profiles=renderer.selector.mask_profiles
        ).select_planes()
        source, colors = (
            result.raster("structure_labels"),
            _get_structure_colors(result),
        )
        regions = renderer.render_label_map("Structures", plane_specs, source, colors)
    return {
        "regions": regions,
        "planes": [] if 1 in volume.shape else renderer.render_planes(),
        "anatomy": renderer.background_channel
        if result.has_sources and not volume.color
        else None,
        "cuts": specs,
        "rows": [
            *rows,
            renderer.render_labels(specs),
            renderer.render_typicality(specs),
        ],
        "shown": len(names),
        "ramp": render_typicality_colorbar(),
    }


def _render_plots(result: Result, axis: int) -> dict[str, str]:
    """Return the data URL of each plot that applies, with slices along `axis`."""
    plot_urls, fit, grid = {}, result.model.fit, result.volume.grid
    if grid.shape[axis] > 1:
        columns = result.get_slice_columns(axis)
        plot_urls["slices"] = plots.plot_slice_indices(
            {title: columns[name] for name, title in _INDEX_TITLES.items()},
            [m.slice for m in result.marks if (m.axis, m.status) == (axis, "flagged")],
            "Axial slice" if grid.is_anatomical else "Slice",
        )
    if result.has_sources and result.get_tally().voxels.any():
        scan = result.segmentation.edited_scan
        plotted_channels = list(scan.scaling.used[:3])
        channels = scan.correct_bias(
            sample_mask(scan.volume, scan.mask, result.model.seed)
        )
        plot_urls["features"] = plots.plot_feature_histograms(
            np.array([channels[c].ravel() for c in plotted_channels], float),
            [scan.volume.names[c] for c in plotted_channels],
            result.centers[:, plotted_channels],
            result.model.classes,
        )
    if len(fit.trace) > 1:
        plot_urls["convergence"] = plots.plot_convergence(fit.trace)
    if fit.poles:
        plot_urls["poles"] = plots.plot_pole_forces(fit.poles)
    return plot_urls


def _collect_settings(result: Result) -> dict[str, Any]:
    """Return the run's parameters by name, for the settings table."""
    model, method = result.model, result.model.method
    method_parameters = {
        p.name: getattr(method, p.name) for p in parameters(type(method))
    }
    is_fitted_by_method = get_class_scheme(model).is_fitted_by_method
    settings = {
        **({"method": method.kind, **method_parameters} if is_fitted_by_method else {}),
        "mask": _get_mask_name(result),
        "scaling": model.scaling.mode,
        "bias_correction": model.bias_correction,
        "smoothing": model.context.smoothing,
        "seed": model.seed,
    }
    if model.context.block != SINGLE_VOXEL:
        settings["block"] = model.context.block
    if model.slices is not None:
        axis, start, stop = model.slices
        settings["slices"] = f"{start} to {stop - 1} along axis {axis}"
    if model.context.priors:
        settings["priors"] = f"{model.context.priors} maps"
    if result.thresholds:
        settings["subsegment"] = ", ".join(f"{t:g}" for t in result.thresholds)
    call_arguments = result.history.verb.get_arguments()
    if "sensitivity" in call_arguments or result.sensitivity is not None:
        call_arguments["sensitivity"] = result.sensitivity
    if "contrasts" in call_arguments:
        settings["contrasts"] = ", ".join(call_arguments["contrasts"])
    # Include only numeric arguments: strings may be file paths.
    return settings | {
        k: v for k, v in call_arguments.items() if isinstance(v, int | float)
    }


def _get_mask_name(result: Result) -> str:
    mask = result.history.verb.mask or result.model.mask
    return mask if isinstance(mask, str) else "given"


def _build_class_tables(
    result: Result, measured: IntensityTables, is_photo: bool
) -> Columns:
    """Return the class, intensity, component and border tables."""
    classes = result.model.classes
    names = {"Class": [c.name for c in classes]}
    colors = {c.label: c.color for c in classes}
    heterogeneity, largest = result.heterogeneity(), get_largest_components(result, 1)
    areas = np.where(np.eye(len(classes)), np.nan, heterogeneity.areas)
    borders = {f"with {c.label}": row for c, row in zip(classes, areas, strict=True)}
    rows = np.searchsorted(result.model.labels, largest.label)
    return {
        "classes": _build_size_table(result, is_photo),
        "intensities": {
            name: names | dict(zip(_STATISTIC_TITLES, table.T, strict=True))
            for name, table in measured.items()
            if np.isfinite(table).any()
        },
        "parts": {
            "Class": [classes[row].name for row in rows],
            "Parts": heterogeneity.parts[rows],
            "Largest (mL)": largest.voxels * largest.grid.voxel_ml,
            "Of its class (%)": 100 * largest.voxels / heterogeneity.voxels[rows],
            "Diameter (mm)": largest.compute_diameters(),
            **{
                f"{axis} (mm)": np.rint(coordinates).astype(int)
                for axis, coordinates in zip("xyz", largest.position.T, strict=True)
            },
        },
        "part_colors": [colors[label] for label in largest.label],
        "borders": {"Class": [f"{c.label} {c.name}" for c in classes], **borders}
        if 1 < len(classes) <= _MAX_BORDER_TABLE_CLASSES
        else {},
    }


def _build_lesion_tables(result: Result) -> dict[str, Any]:
    """Return the lesion count and load, and tables by location and by size."""
    columns, summary = result.get_lesion_columns(), result.lesion_summary()
    locations = np.array(columns["location"], str)
    headings = {
        "lesion": "Lesion",
        "mL": "mL",
        "diameter mm": "Diameter (mm)",
        **{
            name: name.capitalize()
            for name in ("side", "lobe", "location")
            if any(columns[name])
        },
        **({"evidence": "Evidence"} if np.isfinite(columns["evidence"]).any() else {}),
    }
    return {
        "count": summary["lesions"],
        "load": summary["lesion load (mL)"],
        "locations": {
            "Location": [name.capitalize() for name in LOCATIONS],
            "Lesions": [np.count_nonzero(locations == name) for name in LOCATIONS],
            "mL": [columns["mL"][locations == name].sum() for name in LOCATIONS],
        }
        if any(columns["location"])
        else {},
        "largest": {
            title: columns[name][:_MAX_LISTED_LESIONS]
            for name, title in headings.items()
        },
    }


def _get_structure_colors(result: Result) -> dict[int, str]:
    """Return the color of each structure label; left and right share one."""
    columns = result.get_structure_columns()
    names = list(dict.fromkeys(columns["name"]))
    return {
        label: get_class_color(names.index(name) + 1)
        for label, name in zip(columns["label"], columns["name"], strict=True)
    }


def _build_structure_tables(result: Result) -> list[tuple[Columns, list[str]]]:
    """Return the structure volumes as two half tables, each with its row colors."""
    columns, colors = result.get_structure_columns(), _get_structure_colors(result)
    rows: dict[str, dict[str, Any]] = {}
    for label, name, side, ml in zip(*columns.values(), strict=True):
        row = rows.setdefault(name, {"color": colors[label], "total": 0.0})
        row |= {side: ml, "total": row["total"] + ml}
    sides = [side for side in ("left", "right") if side in columns["side"]]
    split_index, halves = -(-len(rows) // 2), []
    for names in (list(rows)[:split_index], list(rows)[split_index:]):
        volumes = {
            f"{key.capitalize()} (mL)": [rows[name].get(key, np.nan) for name in names]
            for key in (*sides, "total")
        }
        halves.append(
            ({"Structure": names, **volumes}, [rows[n]["color"] for n in names])
        )
    return halves


def _build_size_table(result: Result, is_photo: bool) -> Columns:
    """Return each class's size, intimacy and center; in pixels if `is_photo`."""
    sizes = result.get_class_columns()
    voxels = sizes["voxels"]
    return {
        "Label": sizes["label"],
        "Name": sizes["name"],
        **({"Pixels": voxels} if is_photo else {"Voxels": voxels, "mL": sizes["mL"]}),
        "Share (%)": 100 * voxels / max(voxels.sum(), 1),
        "Intimacy (%)": result.sicm().intimacy,
        **{f"Centre {name}": sizes[f"centre {name}"] for name in result.volume.names},
    }
