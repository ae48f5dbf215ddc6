"""Rigid alignment against SimpleITK, its accuracy, and its refusal of two heads."""

import tracemalloc
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import SimpleITK as sitk
from harness import load_brainweb, parse_arguments, print_table, time_interleaved
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_mrclust as mr

ZYX = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])
LPS = np.diag([-1, -1, 1, 1])


def sample_world_points(grid, inside):
    return grid.affine @ np.r_[np.nonzero(inside)[::-1], [inside[inside]]][:, ::101]


def compute_displacements(first, second, points):
    return np.linalg.norm((first - second) @ points, axis=0)


def as_itk(array, grid):
    image = sitk.GetImageFromArray(np.asarray(array, np.float32))
    image.SetSpacing(grid.spacing[::-1])
    image.SetOrigin(grid.origin[::-1])
    return image


def register_with_simpleitk(fixed, moving):
    """Mattes mutual information on two levels, sampled, by regular-step descent.

    Of the settings tried, these were the fastest that came within 0.2 mm.
    """
    method, rotation = sitk.ImageRegistrationMethod(), sitk.Euler3DTransform()
    center = np.array(fixed.GetSize()) / 2
    rotation.SetCenter(fixed.TransformContinuousIndexToPhysicalPoint(center))
    method.SetInitialTransform(rotation)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([0.2, 0.04], 1)
    method.SetShrinkFactorsPerLevel([4, 2])
    method.SetSmoothingSigmasPerLevel([2, 0])
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(4, 0.03, 200)
    method.SetOptimizerScalesFromPhysicalShift()
    method.Execute(fixed, moving)
    return as_matrix(rotation)


def as_matrix(transform):
    origin = np.array(transform.TransformPoint((0, 0, 0)))
    matrix = np.eye(4)
    matrix[:3, :3] = (
        np.array([transform.TransformPoint(e) for e in np.eye(3)]) - origin
    ).T
    matrix[:3, 3] = origin
    return matrix


def move_t2(volume, points, rng):
    """The T2 shifted by 10 mm and turned by 10 degrees, in random directions."""
    directions = rng.normal(size=(2, 3))
    shift, rotation = (
        10 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    )
    center, matrix, affine = points.mean(axis=1)[:3], np.eye(4), volume.grid.affine
    matrix[:3, :3] = Rotation.from_rotvec(rotation, degrees=True).as_matrix()
    matrix[:3, 3] = center + shift - matrix[:3, :3] @ center
    inverse = np.linalg.solve(matrix @ affine, affine)[ZYX]
    t2 = ndimage.affine_transform(volume["t2"].astype(np.float32), inverse, order=1)
    return replace(volume, channels={"t1": volume["t1"], "t2": t2}), matrix


def measure_simulated_motion(data, count):
    volume, mask, _ = load_brainweb(data)
    points, rng, measurements = (
        sample_world_points(volume.grid, mask),
        np.random.default_rng(0),
        {},
    )
    for _ in range(count):
        pair, truth = move_t2(volume, points, rng)
        images = [as_itk(array, pair.grid) for array in pair.channels.values()]
        seconds, outputs = time_interleaved(
            {
                "mr.align": lambda pair=pair: mr.align(pair).motions["t2"].matrix,
                "SimpleITK": lambda images=images: register_with_simpleitk(*images),
            },
            repeats=1,
            warm_up=not measurements,
        )
        for name, (matrix,) in outputs.items():
            error = compute_displacements(matrix, truth, points)
            measurements.setdefault(name, []).append(
                (seconds[name], error.mean(), error.max())
            )
    rows = [
        {
            "": name,
            "seconds": np.median(runs, axis=0)[0],
            "mean error, mm": np.mean(runs, axis=0)[1],
            "largest error, mm": np.max(runs, axis=0)[2],
        }
        for name, runs in measurements.items()
    ]
    print_table(rows, f"BrainWeb's T2, moved {count} times by 10 mm and 10 degrees")
    still = time_interleaved({"still": lambda: mr.align(volume)})[0]["still"]
    print(f"Three channels in place: {still:.3f} s")

    grid = replace(pair.grid, shape=tuple(2 * n for n in pair.shape), header=None)
    grid = replace(grid, affine=grid.affine @ np.diag([0.5, 0.5, 0.5, 1]))
    twice = np.ix_(*(np.arange(2 * n) // 2 for n in pair.shape))
    fine = mr.Volume({name: a[twice] for name, a in pair.channels.items()}, grid)
    tracemalloc.start()
    np.asarray(mr.align(fine)["t2"][180])
    print(
        f"Working memory at 0.5 mm: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB\n"
    )
    tracemalloc.stop()


def measure_real_motion(data):
    folder, rows = data / "ms" / "moved", []
    volume = mr.load([folder / f"study2_{n}.nii.gz" for n in ("FLAIR", "T1W", "T2W")])
    aligned, flair = mr.align(volume), np.asarray(volume[volume.names[0]])
    points = sample_world_points(volume.grid, flair > np.quantile(flair, 0.99) / 4)
    for name, short in zip(volume.names[1:], ("T1W", "T2W"), strict=True):
        reference = (
            LPS @ as_matrix(sitk.ReadTransform(folder / f"{short}_to_FLAIR.txt")) @ LPS
        )
        before, after = (
            compute_displacements(m, reference, points).mean()
            for m in (np.eye(4), aligned.motions[name].matrix)
        )
        rows.append({"channel": short, "mm before": before, "mm after": after})
    print_table(rows, "Mean distance from the data set's own affine transforms")


def count_refusals(data):
    people = [mr.load(case) for case in sorted((data / "brats").iterdir())]
    people = [[v.select(n) for n in ("t1", "t2", "flair", "t1ce")] for v in people]
    for names, *cases in (
        (("T1", "T2", "FLAIR"), "patient07", "patient19"),
        (("T1", "FLAIR"), "mslesseg_P18", "mslesseg_P39"),
    ):
        people += [
            [mr.load(data / "ms" / c / f"{n}.nii.gz") for n in names] for c in cases
        ]
    groups = people[:-4], people[-4:]
    pairs = {
        "one head": [pair for person in people for pair in combinations(person, 2)],
        "two heads": [(a[0], b[1]) for g in groups for a, b in permutations(g, 2)],
    }
    rows = []
    for title, group_pairs in pairs.items():
        outcomes = [classify_alignment(*pair) for pair in group_pairs]
        kinds = ("aligned", "left, with a concern", "refused")
        rows.append({"": title, **{k: outcomes.count(i) for i, k in enumerate(kinds)}})
    print_table(rows, "Pairs of stripped scans in a standard space")


def classify_alignment(first, second):
    arrays = {"a": first[first.names[0]], "b": second[second.names[0]]}
    try:
        return int(not mr.align(mr.Volume(arrays, first.grid)).motions["b"].confirmed)
    except mr.InputError:
        return 2


if __name__ == "__main__":
    args = parse_arguments(
        __doc__, lambda p: p.add_argument("--motions", type=int, default=8)
    )
    measure_simulated_motion(args.data, args.motions)
    measure_real_motion(args.data)
    count_refusals(args.data)
