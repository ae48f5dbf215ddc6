"""An edit that changes the mask relabels no other voxel."""

import json

import numpy as np
import pytest

import napari_mrclust as mr

SHAPE = (12, 18, 18)
CONTEXTS = [
    {"block": (2, 3, 3)},
    {"smoothing": 2.0},
    {"block": (1, 2, 2), "smoothing": 1.0},
    {"supervoxels": 40},
]


def cluster_noise(**options):
    values = np.random.default_rng(0).normal(100, 20, SHAPE).astype(np.float32)
    mask = np.zeros(SHAPE, bool)
    mask[1:-1, 2:-2, 4:-2] = True
    volume = mr.Volume.from_arrays({"t1": values})
    return mr.cluster(volume, "fcm", mask=mask, **options)


def make_stroke(seed):
    return np.random.default_rng(seed).random(SHAPE) < 0.2


@pytest.mark.parametrize("options", CONTEXTS, ids=str)
def test_paint_changes_only_painted_voxels(options, tmp_path):
    original = result = cluster_noise(**options)
    expected, is_painted = np.array(result.labels), np.zeros(SHAPE, bool)
    for seed, label in enumerate([0, 2, 0]):
        stroke = make_stroke(seed)
        result = result.paint(stroke, label)
        expected[stroke], is_painted[stroke] = label, True
        np.testing.assert_array_equal(result.labels, expected)
        result.save(tmp_path / str(seed))
        result = mr.load_result(tmp_path / str(seed), original.volume)
    for name in ("typicality", "membership"):
        np.testing.assert_allclose(
            np.asarray(getattr(result, name))[..., ~is_painted],
            np.asarray(getattr(original, name))[..., ~is_painted],
            atol=1e-5,
        )


def test_format_2_stroke_still_changes_its_blocks(tmp_path):
    original, stroke = cluster_noise(block=(2, 3, 3)), make_stroke(0)
    original.paint(stroke, 0).save(tmp_path / "out")
    model_path = tmp_path / "out" / "model.json"
    document = json.loads(model_path.read_text())
    del document["model"]["steps"][0]["keeps_context"], document["digest"]
    model_path.write_text(json.dumps(document))
    record_path = tmp_path / "out" / "result.json"
    record = json.loads(record_path.read_text())
    del record["result"]["state_digest"]
    record_path.write_text(json.dumps(record))
    reopened = mr.load_result(tmp_path / "out", original.volume)
    recomputed = np.asarray(reopened.merge([1, 2]).undo().labels)
    assert (recomputed != np.asarray(original.labels))[~stroke].any()
    second_stroke = make_stroke(1)
    np.testing.assert_array_equal(
        reopened.paint(second_stroke, 0).labels, recomputed * ~second_stroke
    )
