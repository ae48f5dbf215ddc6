"""Draw docs/images/pathology.png from the phantom with a tumour."""

import numpy as np
from methods import create_panels, save_figure, show_image

import napari_mrclust as mr
from napari_mrclust.results.display import get_label_colors

if __name__ == "__main__":
    phantom = mr.make_phantom(lesion=True, channels=("T1", "T2", "FLAIR", "T1ce"))
    result = mr.segment_tissues(phantom.volume, pathology=True)
    labels = np.asarray(result.labels)
    z = (labels == 5).sum(axis=(1, 2)).argmax()
    figure, axes = create_panels(3)
    for name, panel in zip(("FLAIR", "T1ce"), axes, strict=False):
        show_image(panel, phantom.volume[name][z], name, cmap="gray")
    show_image(axes[2], get_label_colors(result)[labels[z]], "Labels")
    save_figure(figure, "pathology.png")
