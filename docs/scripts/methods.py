"""Draw docs/images/method-NAME.png for every method, from the phantom."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import napari_mrclust as mr
from napari_mrclust.results.display import get_label_colors

IMAGES = Path(__file__).parents[1] / "images"
SLICE = 80


def save_figure(figure, name):
    """Write a figure with a palette, which keeps noisy pictures small."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    picture = Image.open(buffer).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(
        IMAGES / name, optimize=True
    )


def create_panels(count):
    figure = Figure(figsize=(2.7 * count, 3.2), layout="constrained")
    return figure, figure.subplots(1, count)


def show_image(axes, picture, title, **style):
    axes.set_title(title, fontsize=10)
    axes.axis("off")
    return axes.imshow(picture, origin="lower", interpolation="nearest", **style)


def draw_method_figure(name, volume, brain):
    result = mr.cluster(volume, name, mask=brain)
    labels, colors = np.asarray(result.labels[SLICE]), get_label_colors(result)
    t1, t2 = volume["T1"][SLICE], volume["T2"][SLICE]
    figure, (scan, classes, typical, space) = create_panels(4)
    show_image(scan, t1, "T1", cmap="gray")
    show_image(classes, colors[labels], f"{len(result.centers)} classes")
    degrees = np.asarray(result.typicality[SLICE])
    image = show_image(typical, degrees, "Typicality", cmap="magma", vmin=0, vmax=1)
    figure.colorbar(image, shrink=0.7, ticks=[0, 0.5, 1])
    inside = labels > 0
    space.scatter(t1[inside], t2[inside], 2, colors[labels[inside]], linewidths=0)
    space.plot(*result.centers[:, 1:].T, "k+", markersize=8, markeredgewidth=1.5)
    space.set(xlabel="T1", ylabel="T2", xticks=[], yticks=[])
    space.set_title("Voxels and centres", fontsize=10)
    space.spines[["top", "right"]].set_visible(False)
    save_figure(figure, f"method-{name}.png")


def draw_subsegmentation():
    phantom = mr.make_phantom(lesion=True, skull=False)
    result = mr.cluster(phantom.volume, "gkpfcm").subsegment(0.05)
    z = int((np.asarray(phantom.labels) > 3).sum(axis=(1, 2)).argmax())
    colors = get_label_colors(result)
    parts = np.vstack([colors[:1], colors[1:].repeat(2, axis=0)])
    parts[1::2] *= 0.45
    figure, (scan, classes, typical, split) = create_panels(4)
    show_image(scan, np.asarray(phantom.volume["FLAIR"][z]), "FLAIR", cmap="gray")
    show_image(classes, colors[np.asarray(result.labels[z])], "3 classes")
    degrees = np.asarray(result.typicality[z])
    show_image(typical, degrees, "Typicality", cmap="magma", vmin=0, vmax=1)
    show_image(
        split, parts[np.asarray(result.subsegments[z])], "Atypical parts, bright"
    )
    save_figure(figure, "subsegmentation.png")


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    phantom = mr.make_phantom(channels=("PD", "T1", "T2"))
    channels = {name: np.asarray(a) for name, a in phantom.volume.channels.items()}
    volume, brain = mr.Volume.from_arrays(channels), np.asarray(phantom.brain)
    for name in mr.methods():
        draw_method_figure(name, volume, brain)
    draw_subsegmentation()
    save_figure(mr.sweep(volume, mask=brain).plot(), "sweep.png")
