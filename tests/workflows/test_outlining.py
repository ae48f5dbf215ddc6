"""`import_labels` and `segment_from_strokes`, against generated ground truth."""

import nibabel as nib
import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.core.raster import Raster

SHAPE = (20, 40, 44)


def make_ball(center, radius, shape=SHAPE):
    offsets = np.indices(shape) - np.reshape(center, (3, 1, 1, 1))
    return (offsets**2).sum(axis=0) <= radius**2


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def get_labels(result):
    return np.asarray(result.raster("labels"))


def write_nifti(path, array):
    nib.save(nib.Nifti1Image(array.T, np.eye(4)), path)
    return path


@pytest.fixture
def truth():
    balls = 3 * make_ball((10, 20, 12), 6) + 300 * make_ball((10, 20, 30), 6)
    return balls.astype(np.uint16)


@pytest.fixture
def channels(truth):
    noise = np.random.default_rng(0).normal(0, 5, (2, *SHAPE))
    t1 = 100 + 60 * (truth == 3) + 120 * (truth == 300) + noise[0]
    return {"t1": np.float32(t1), "t2": np.float32(200 - 80 * (truth > 0) + noise[1])}


@pytest.fixture
def strokes():
    strokes = np.zeros(SHAPE, np.uint16)
    strokes[10, 17:24, 12], strokes[10, 17:24, 30] = 3, 300
    strokes[10, [11, 29], 3:40] = strokes[10, 11:30, [3, 39]] = 2
    return strokes


@pytest.mark.parametrize("class_count", [1, 2])
def test_import_matches_numpy(channels, truth, class_count, tmp_path):
    truth[10, 20, 30] = 3  # nearer to the other class's mean
    truth[truth == 300] = 300 * (class_count - 1)
    result, labels = mr.import_labels(channels, truth), [3, 300][:class_count]
    np.testing.assert_array_equal(result.labels, truth)
    assert result.classes["label"].tolist() == labels
    for row, label in enumerate(labels):
        expected = channels["t1"][truth == label].mean(dtype=float)
        assert result.measure()["mean t1"][row] == pytest.approx(expected, 1e-4)
        quantized = np.asarray(result.quantized)[0][truth == label]
        np.testing.assert_allclose(quantized, expected, 1e-4)
    membership, typicality = (
        np.asarray(result.membership),
        np.asarray(result.typicality),
    )
    np.testing.assert_allclose(membership.sum(axis=0), truth > 0, atol=1e-5)
    assert (np.take(labels, membership.argmax(axis=0)) == truth)[truth > 0].all()
    assert typicality[10, 20, 30] < 0.1 < np.median(typicality[truth == 3])
    assert np.isfinite(result.fidelity().rmse)
    assert len(result.slices()) == SHAPE[0]
    maps = ["membership", "typicalities", "residual", "fractions", "anomaly"]
    result.save(tmp_path / "out", maps=maps, report=True)


def test_edits_keep_imported_labels(channels, truth):
    expected, result = truth.copy(), mr.import_labels(channels, truth)
    truth[:] = 0
    with pytest.raises(mr.InputError, match="no step to undo"):
        result.undo()
    painted = result.paint([(0, 0, 0), (0, 0, 1), (10, 20, 12)], [3, 7, 300])
    assert get_labels(painted)[[0, 0, 10], [0, 0, 20], [0, 1, 12]].tolist() == [
        3,
        7,
        300,
    ]
    erased = painted.erase([(0, 0, 0), (0, 0, 1), (10, 20, 12)])
    for restored in (painted.undo(), erased):
        np.testing.assert_array_equal(get_labels(restored), expected)
    np.testing.assert_array_equal(
        get_labels(result.merge([3, 300])), 3 * (expected > 0)
    )
    removed = get_labels(result.remove_component((10, 20, 30)))
    np.testing.assert_array_equal(removed, 3 * (expected == 3))
    focused = get_labels(result.focus([3], mr.KMeans(n_clusters=2)))
    np.testing.assert_array_equal(focused == 300, expected == 300)
    with pytest.raises(mr.InputError, match="belong to one scan"):
        mr.apply(result, channels)


@pytest.mark.parametrize("function", [mr.import_labels, mr.segment_from_strokes])
def test_script_and_reopening_reproduce_labels(function, channels, strokes, tmp_path):
    files = [write_nifti(tmp_path / f"{n}.nii", a) for n, a in channels.items()]
    label_file = write_nifti(tmp_path / "drawn.nii", strokes)
    original = function(files, label_file)
    result = original.paint([(0, 0, 0)], 3)
    namespace = {}
    exec(result.script(), namespace)
    np.testing.assert_array_equal(get_labels(namespace["result"]), get_labels(result))
    result.save(tmp_path / "out")
    label_file.unlink()
    reopened = mr.load_result(tmp_path / "out")
    assert reopened.script() == result.script()
    np.testing.assert_array_equal(get_labels(reopened), get_labels(result))
    np.testing.assert_array_equal(get_labels(reopened.undo()), get_labels(original))
    expected = get_labels(result)
    files[0].unlink()
    without_sources = mr.load_result(tmp_path / "out")
    np.testing.assert_array_equal(get_labels(without_sources), expected)


def test_import_keeps_segment_names(channels, truth, tmp_path):
    files = [write_nifti(tmp_path / f"{n}.nii", a) for n, a in channels.items()]
    named = mr.import_labels(files, truth).rename(3, "Cyst").rename(300, "Tumour")
    result = mr.import_labels(files, named.export(tmp_path / "drawn.seg.nrrd"))
    assert result.classes["name"].tolist() == ["Cyst", "Tumour"]
    np.testing.assert_array_equal(get_labels(result), truth)


def test_import_accepts_labels_layer(channels, truth):
    from napari.layers import Image, Labels

    result = mr.import_labels(Image(channels["t1"]), Labels(truth))
    np.testing.assert_array_equal(get_labels(result), truth)


@pytest.mark.parametrize(
    ("factor", "message"), [(0, "no non-zero"), (0.123, "integer"), (-1, "from 1 to")]
)
def test_import_rejects_invalid_labels(channels, truth, factor, message):
    with pytest.raises(mr.InputError, match=message):
        mr.import_labels(channels, truth.astype(float) * factor)


@pytest.mark.parametrize("has_non_finite", [False, True])
def test_strokes_recover_two_balls(channels, truth, strokes, has_non_finite):
    strokes[10, 20, 14], strokes[10, 13, 12] = 2, 3  # contradict the intensities
    if has_non_finite:
        channels["t1"][:2], channels["t2"][10, 17, 12] = np.nan, np.inf
    labels = get_labels(mr.segment_from_strokes(channels, strokes))
    for label in (3, 300):
        assert compute_dice(labels == label, truth == label) > 0.9
    is_painted = (strokes > 0) & np.isfinite(channels["t2"])
    assert (labels == strokes * (strokes != 2))[is_painted].all()


@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 30, 30), (30, 1, 30), (9, 12, 12)])
@pytest.mark.parametrize("value", [0, 7, None])
def test_one_voxel_strokes_on_degenerate_images(shape, value):
    image = np.random.default_rng(0).random(shape)
    image = image if value is None else np.full(shape, value, np.int16)
    strokes = np.zeros(shape, np.uint8)
    strokes[0, 0, 0], strokes[0, 0, -1] = 2, 5
    result = mr.segment_from_strokes([image], strokes, background_label=5)
    assert get_labels(result)[0, 0, [0, -1]].tolist() == [2, 0]
    assert np.isfinite(np.asarray(result.raster("typicality"))).all()


def test_strokes_read_only_nearby_voxels():
    shape, regions = (60, 120, 120), []
    ball = make_ball((15, 20, 20), 5, shape)

    def read_box(region):
        regions.append(region)
        return np.float32(100 + 50 * ball[region])

    strokes = np.zeros(shape, np.uint8)
    strokes[15, 18:23, 20], strokes[15, [12, 28], 14:27] = 1, 2
    image = Raster(read_box, shape, np.dtype(np.float32), (1, 1, 1))
    result = mr.segment_from_strokes([image], strokes)
    assert max(side.stop for region in regions for side in region) < 45
    assert compute_dice(get_labels(result) > 0, ball) > 0.9


@pytest.mark.parametrize(
    ("labels", "background_label", "message"),
    [
        ([3], 2, "no background stroke"),
        ([3, 300], 2, "no background stroke"),
        ([2], 2, "only background_label=2"),
        ([], 2, "no non-zero voxel"),
        ([2, 3], 0, "positive integer"),
    ],
)
def test_invalid_strokes_raise(channels, strokes, labels, background_label, message):
    strokes *= np.isin(strokes, labels)
    with pytest.raises(mr.InputError, match=message):
        mr.segment_from_strokes(channels, strokes, background_label)


def test_strokes_outside_scan_raise(channels, strokes):
    from napari.layers import Image, Labels

    with pytest.raises(mr.InputError, match="cannot be aligned"):
        mr.segment_from_strokes(
            Image(channels["t1"]), Labels(strokes, translate=(500, 0, 0))
        )
