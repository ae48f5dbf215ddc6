"""The script that `mrclust run kmeans` is raced against: FOLDER CLASSES FILE..."""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from sklearn.cluster import KMeans

output_directory, classes, *files = sys.argv[1:]
images = [nib.load(file) for file in files]
shape = images[0].shape[:3]
table = np.stack(
    [np.asarray(i.dataobj).ravel("F") for i in images], 1, dtype=np.float32
)
fitted = KMeans(int(classes), random_state=0).fit(table[:: len(table) // 100_000 + 1])
labels = fitted.predict(table)
quantized = fitted.cluster_centers_[labels]
squared = ((table - quantized) ** 2).sum(axis=1)
spread = np.bincount(labels, squared) / np.bincount(labels)
maps = {
    "labels": (labels + 1).astype(np.uint8).reshape(shape, order="F"),
    "quantized": quantized.reshape((*shape, -1), order="F"),
    "typicality": (1 / (1 + squared / spread.astype(np.float32)[labels])).reshape(
        shape, order="F"
    ),
}
Path(output_directory).mkdir(exist_ok=True)
for name, values in maps.items():
    nib.save(
        nib.Nifti1Image(values, images[0].affine),
        Path(output_directory, f"{name}.nii.gz"),
    )
