"""Draw docs/images/corrections.png, and tissues.jpg from the T1 that is named."""

import sys

import numpy as np
from matplotlib.figure import Figure
from methods import IMAGES, SLICE, create_panels, save_figure, show_image
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.core.display import get_class_color, parse_rgb
from napari_mrclust.results.display import get_label_colors


def draw_tissues(t1):
    result = mr.segment_tissues(t1)
    scan = np.asarray(result.volume[result.volume.names[0]])
    labels, structures = np.asarray(result.labels), np.asarray(result.structure_labels)
    (brain,) = ndimage.find_objects((labels > 0).view(np.uint8))
    head = tuple(slice(max(s.start - 14, 0), s.stop + 14) for s in brain)
    thalamus = result.structures.query("name == 'Thalamus'").label.iloc[0]
    centre = np.round(ndimage.center_of_mass(structures[head] == thalamus)).astype(int)
    grey = np.clip(scan / np.quantile(scan[labels > 0], 0.999), 0, 1)[head][..., None]
    names = [None, *result.structures.name]
    kinds = list(dict.fromkeys(names))
    palette = (
        np.array([parse_rgb(get_class_color(kinds.index(name))) for name in names])
        / 255
    )
    rows = [grey.repeat(3, axis=-1)]
    for colors, found in ((get_label_colors(result), labels), (palette, structures)):
        found = found[head]
        blend = 0.45 * grey + 0.55 * colors[found]
        rows.append(np.where(found[..., None] > 0, blend, grey))
    figure = Figure(figsize=(9, 8.4), facecolor="black", layout="constrained")
    for axes, row in zip(figure.subplots(3, 3), rows, strict=True):
        for axis, panel in enumerate(axes):
            panel.imshow(row.take(centre[axis], axis), origin="lower")
            panel.set_axis_off()
    figure.savefig(IMAGES / "tissues.jpg", dpi=100, pil_kwargs={"quality": 90})


def draw_corrections():
    phantom = mr.make_phantom(bias=0.3, noise=0.07, channels=["T1"])
    volume, brain = phantom.volume, np.asarray(phantom.brain)
    uncorrected = mr.cluster(volume, mask=brain)
    mended = mr.cluster(volume, mask=brain, bias_correction=True, smoothing=1)
    figure, (scan, before, field, after) = create_panels(4)
    show_image(scan, volume["T1"][SLICE], "Noisy T1, with a bias field", cmap="gray")
    show_image(
        before,
        get_label_colors(uncorrected)[np.asarray(uncorrected.labels[SLICE])],
        "k-means",
    )
    labels = np.asarray(mended.labels[SLICE])
    result = np.where(labels > 0, np.asarray(mended.bias_field[0, SLICE]), np.nan)
    figure.colorbar(show_image(field, result, "Bias field", cmap="viridis"), shrink=0.7)
    show_image(after, get_label_colors(mended)[labels], "Corrected and smoothed")
    save_figure(figure, "corrections.png")


if __name__ == "__main__":
    draw_tissues(sys.argv[1])
    draw_corrections()
