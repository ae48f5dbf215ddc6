"""Compare intensities, components and borders with numpy, scipy and scikit-image."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from skimage import measure

import napari_mrclust as mr
from napari_mrclust.core.grid import Grid
from napari_mrclust.engine import tiles
from napari_mrclust.metrics import intensities as module
from napari_mrclust.metrics.heterogeneity import compute_border_areas
from napari_mrclust.metrics.intensities import STATISTICS, compute_intensity_statistics

chunkings = st.tuples(*[st.integers(2, 9)] * 3)


def compute_reference_statistics(values):
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return [np.nan] * 5
    return [values.mean(), values.std(), *np.percentile(values, [50, 10, 90])]


@pytest.fixture(scope="module")
def result(head):
    return mr.cluster(head.volume, bias_correction=True)


@given(st.integers(0, 99), chunkings, st.sampled_from(["u1", "i2", "f4", ">f8", "i8"]))
def test_intensities_match_numpy_for_any_chunking(seed, chunks, dtype):
    rng = np.random.default_rng(seed)
    labels = rng.choice(np.array([0, 1, 4, 300], np.uint16), (7, 8, 9))
    image = (rng.normal(size=labels.shape) * 50).astype(int).astype(dtype)
    if image.dtype.kind == "f":
        image = image / 7 + 1e4 * (seed % 2)
        image[rng.random(image.shape) < 0.1] = [np.nan, np.inf][seed % 2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_VALUES", 3)
        lazy = [da.from_array(array, chunks) for array in (labels, image)]
        (actual,) = compute_intensity_statistics(lazy[0], [1, 2, 4, 300], lazy[1:])
    expected = [
        compute_reference_statistics(image[labels == label]) for label in (1, 2, 4, 300)
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("kind", ["narrow", "signed", "vast"])
def test_approximate_percentiles_are_accurate_and_independent_of_tiling(
    kind, monkeypatch
):
    values = np.random.default_rng(0).normal(size=(40, 100, 100))
    values = {
        "narrow": 1000 + values,
        "signed": values + 0.3,
        "vast": np.sign(values + 1)
        * 10 ** np.random.default_rng(1).uniform(-37, 37, values.shape),
    }[kind].astype(np.float32)
    labels = np.ones(values.shape, np.uint8)
    whole = compute_intensity_statistics(labels, [1], [values])[0, 0]
    monkeypatch.setattr(tiles, "TILE_VALUES", 9000)
    tiled = compute_intensity_statistics(labels, [1], [values])[0, 0]
    assert list(tiled[2:]) == list(whole[2:])
    np.testing.assert_allclose(tiled, compute_reference_statistics(values), rtol=0.004)
    assert len(module._Histogram.from_values(values.ravel()).keys) <= 2**16


@given(st.integers(0, 99), chunkings)
def test_border_areas_match_shared_faces_for_any_chunking(seed, chunks):
    classes = np.array([1, 2, 7], np.uint8)
    labels = np.random.default_rng(seed).choice(np.append(classes, 0), (5, 6, 7))
    expected = np.zeros((8, 8))
    for index in np.ndindex(labels.shape):
        for step, area in zip(
            np.eye(3, dtype=int), (2 * 0.5, 3 * 0.5, 3 * 2), strict=True
        ):
            if (index + step < labels.shape).all():
                expected[labels[index], labels[tuple(index + step)]] += area
    expected = (expected + expected.T)[np.ix_(classes, classes)] * (1 - np.eye(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_VALUES", 3)
        grid = Grid.from_spacing(labels.shape, (3, -2, 0.5))
        actual = compute_border_areas(da.from_array(labels, chunks), grid, classes)
    np.testing.assert_allclose(actual, expected)


def test_measures_follow_edits(result, head):
    labels = np.asarray(result.labels).copy()
    labels[18:22, 20:24, 20:24], labels[:12] = 7, 0
    for edited in (result, result.merge([1, 3]), result.with_labels(labels)):
        label_map, table = np.asarray(edited.labels), edited.measure({"F": head.flair})
        for row, label in enumerate(edited.model.labels):
            assert (
                table["share"][row]
                == (label_map == label).sum() / (label_map > 0).sum()
            )
            for name, image in {**head.volume.channels, "F": head.flair}.items():
                actual = [table[f"{statistic} {name}"][row] for statistic in STATISTICS]
                assert actual == pytest.approx(
                    compute_reference_statistics(image[label_map == label])
                )
        sizes = [
            np.bincount(measure.label(label_map == label, connectivity=3).ravel())[1:]
            for label in edited.model.labels
        ]
        actual, total = edited.heterogeneity(), (label_map > 0).sum()
        assert list(actual.per_class["parts"]) == [len(s) for s in sizes]
        ith = 1 - sum(s.max() / len(s) for s in sizes) / total
        assert actual.ith_score == pytest.approx(ith)
        entropy = stats.entropy([s.sum() for s in sizes], base=2)
        assert actual.entropy == pytest.approx(entropy)
        assert list(edited.components(1)["voxels"]) == sorted(sizes[0], reverse=True)
        assert len(edited.components()) == sum(map(len, sizes))
    joined = ndimage.label(np.isin(labels, [1, 7]), np.ones((3, 3, 3)))[1]
    assert len(edited.components([1, 7])) == joined
    with pytest.raises(mr.InputError, match="Choose among the classes"):
        result.components(7)


def test_image_on_another_grid_is_measured_in_its_field_of_view(head_files, tmp_path):
    result = mr.cluster(head_files)
    affine = result.volume.grid.affine @ np.diag([2, -2, 2, 1.0])
    affine[:, 3] = result.volume.grid.affine @ [-1, 49, -1, 1]
    height = np.broadcast_to(2.0 * np.arange(11) - 1, (22, 26, 11))  # z, up to 19
    path = save_nifti(tmp_path / "t1.nii", height.astype(np.float32), affine)
    table, labels = result.measure(path), np.asarray(result.labels)
    assert labels[21:].any()
    for row in range(3):
        z = np.nonzero(labels[:21] == row + 1)[0].clip(max=19)
        assert table["mean t1 (2)"][row] == pytest.approx(z.mean())


def test_cached_components_stay_valid_after_spilled_save(head, tmp_path, monkeypatch):
    monkeypatch.setattr("napari_mrclust.core.memory.MAX_IN_MEMORY_MAP_BYTES", 0)
    result = mr.cluster(head.volume)
    result.save(tmp_path / "out")
    flat_indices, parts = result.get_components().get_flat_indices()
    assert np.array_equal(flat_indices, np.flatnonzero(np.asarray(result.labels)))
    assert np.array_equal(
        result.get_components().label[parts],
        np.asarray(result.labels).take(flat_indices),
    )


def test_run_command_saves_measurements(head_directory, head_files, tmp_path, mrclust):
    out, flair = tmp_path / "out", head_directory / "flair.nii.gz"
    ran = mrclust("run", "kmeans", *head_files, "-o", out, "--measure", flair)
    assert ran.code == 0
    result = mr.cluster(head_files)
    tables = {
        "measures": result.measure(flair),
        "heterogeneity": result.heterogeneity().per_class,
    }
    for name, table in tables.items():
        pd.testing.assert_frame_equal(
            pd.read_csv(out / f"{name}.csv"), table, check_dtype=False
        )
    listed = pd.read_csv(out / "components.csv").query("label == 2").iloc[:, 2:]
    np.testing.assert_allclose(listed, result.components(2)[:100], atol=1e-6)
    metrics = json.loads((out / "metrics.json").read_text())["heterogeneity"]
    assert metrics["ith_score"] == result.heterogeneity().ith_score
