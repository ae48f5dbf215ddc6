"""The headline jobs: our default call, and each peer's fastest recipe of like quality.

Both sides go from arrays in memory to every label. A peer fits on a sample, as we
do, and gets its input in the order that suits it. Only the public API is used, so
that versus.py can run our side on an earlier release.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import nibabel as nib
import numpy as np

import napari_mrclust as mr

SMALL_METHODS = {"kmeans": "k-means", "fcm": "fuzzy c-means", "som": "Kohonen"}


@dataclass
class Comparison:
    """Each side takes a seed and returns labels; `table` scores those under `keep`."""

    job: str
    peer: str
    target: float
    run_mrclust: Callable
    run_peer: Callable
    table: np.ndarray
    keep: np.ndarray | None = None

    def compute_mse(self, labels):
        """The mean squared distance of the voxels from the means of their classes."""
        masked_labels = (
            labels.ravel() if labels.size == len(self.table) else labels[self.keep]
        )
        sizes, total = np.maximum(np.bincount(masked_labels), 1), 0.0
        for column in self.table.T:
            sums = np.bincount(masked_labels, column)
            total += np.square(column, dtype=float).sum() - (sums**2 / sizes).sum()
        return total / len(masked_labels)


def run_mrclust(volume, method, mask, seed):
    """With one scale for all channels, so that both sides lower the same error."""
    result = mr.cluster(volume, method, mask=mask, scaling="shared", seed=seed)
    return result.labels.compute()


def run_scikit_learn(table, classes, step, seed):
    from sklearn.cluster import KMeans

    return KMeans(classes, random_state=seed).fit(table[::step]).predict(table)


def run_faiss(table, seed):
    import faiss

    fitted = faiss.Kmeans(3, 13, seed=seed)  # which draws a sample of its own
    fitted.train(table)
    return fitted.index.search(table, 1)[1][:, 0]


def run_scikit_fuzzy(table, step, seed):
    from scipy.cluster.vq import vq
    from skfuzzy import cmeans

    centers = cmeans(table[::step].T, 3, 2, error=0.005, maxiter=100, seed=seed)[0]
    return vq(table, centers.astype(np.float32), check_finite=False)[0]


def run_minisom(table, units, seed):
    from minisom import MiniSom
    from scipy.cluster.vq import vq

    samples = table[np.random.default_rng(seed).integers(len(table), size=10_000)]
    som = MiniSom(1, units, 3, sigma=0.5, learning_rate=0.1, random_seed=seed)
    som.random_weights_init(samples)
    som.train(samples, len(samples))
    return vq(table, som.get_weights()[0].astype(np.float32), check_finite=False)[0]


def run_script(channels, mask, step, seed):
    """Gather, fit, predict and scatter, all in the arrays' storage order."""
    channels = [np.asarray(channel) for channel in channels]  # reads a mapped file
    axes = np.argsort(np.abs(channels[0].strides))[::-1]
    inside = mask.transpose(axes)
    table = np.stack([c.transpose(axes)[inside] for c in channels], 1, dtype=np.float32)
    labels = np.zeros(inside.shape, np.uint8)
    labels[inside] = run_scikit_learn(table, 3, step, seed) + 1
    return labels.transpose(np.argsort(axes))


def stack_features(channels, mask=...):
    return np.stack([c[mask].ravel() for c in channels], 1, dtype=np.float32)


def build_script_comparison(job, volume, mask, method="kmeans"):
    """Compare with `run_script`, which fits on about 100,000 voxels."""
    channels = [np.asarray(channel) for channel in volume.channels.values()]
    step = max(round(np.count_nonzero(mask) / 100_000), 1)
    sides = (
        partial(run_mrclust, volume, method, mask),
        partial(run_script, volume.channels.values(), mask, step),
    )
    return Comparison(
        job, "scikit-learn script", 2, *sides, stack_features(channels, mask), mask
    )


def write_sagittal_copies(files, directory):
    """Uncompressed copies of .nii.gz files, stored as a sagittal scan is."""
    for file in files:
        image = nib.load(file)
        transform = nib.orientations.ornt_transform(
            nib.io_orientation(image.affine), nib.orientations.axcodes2ornt("PSR")
        )
        nib.save(image.as_reoriented(transform), directory / file.stem)
    return [directory / file.stem for file in files]


def iter_comparisons(data, scratch):
    files = [data / "brainweb" / f"{n}.nii.gz" for n in ("pd", "t1", "t2", "brainmask")]
    *channels, brain = map(np.ascontiguousarray, mr.load(files).channels.values())
    volume, brain = mr.Volume.from_arrays(channels), brain > 0
    all_voxels, brain_voxels = stack_features(channels), stack_features(channels, brain)
    job = "k-means, 13 classes, all of BrainWeb"
    k_means = partial(run_mrclust, volume, mr.KMeans(n_clusters=13), "none")
    yield Comparison(
        job,
        "scikit-learn",
        5,
        k_means,
        partial(run_scikit_learn, all_voxels, 13, 71),
        all_voxels,
    )
    yield Comparison(
        job, "faiss", 5, k_means, partial(run_faiss, all_voxels), all_voxels
    )
    sides = (
        partial(run_mrclust, volume, "fcm", brain),
        partial(run_scikit_fuzzy, brain_voxels, 71),
    )
    job = "fuzzy c-means, 3 classes, BrainWeb's brain"
    yield Comparison(job, "scikit-fuzzy", 10, *sides, brain_voxels, brain)
    sides = (
        partial(run_mrclust, volume, mr.Kohonen(n_clusters=13), "none"),
        partial(run_minisom, all_voxels, 13),
    )
    yield Comparison(
        "Kohonen, 13 units, all of BrainWeb", "MiniSom", 10, *sides, all_voxels
    )
    case = min((data / "brats").iterdir())
    names = ("t1", "t1ce", "t2", "flair")
    arrays = [nib.load(case / f"{name}.nii.gz").get_fdata() for name in names]
    job = "k-means, a BraTS brain from get_fdata()"
    yield build_script_comparison(job, mr.Volume.from_arrays(arrays), arrays[0] > 0)
    *sagittal_files, mask = write_sagittal_copies(files, scratch)
    (mask,) = map(np.asarray, mr.load(mask).channels.values())
    yield build_script_comparison(
        "k-means, BrainWeb's brain stored sagittally", mr.load(sagittal_files), mask > 0
    )
    z, y, x = np.ogrid[tuple(slice(-n // 2, n // 2) for n in brain.shape)]
    regions = {
        "one slice": (mr.Volume.from_arrays([c[90] for c in channels]), brain[90:91]),
        "a 20 mL region": (volume, z**2 + (y - 20) ** 2 + (x - 20) ** 2 <= 283),
    }
    for region, method in itertools.product(regions, SMALL_METHODS):
        job = build_script_comparison(
            f"{SMALL_METHODS[method]}, {region}", *regions[region], method
        )
        yield job
        if method == "fcm":
            fuzzy_peer = partial(run_scikit_fuzzy, job.table, 1)
            yield replace(job, peer="scikit-fuzzy", run_peer=fuzzy_peer)
        if method == "som":
            yield replace(
                job, peer="MiniSom", run_peer=partial(run_minisom, job.table, 3)
            )
