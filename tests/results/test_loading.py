"""Load and overwrite saved results after their sources or labels changed on disk."""

import json
import shutil
from pathlib import Path

import dask.array as da
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_mrclust as mr
from napari_mrclust.engine import tiles
from napari_mrclust.results.storage.checksums import compute_volume_digest

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format-1"
PER_CLASS = ["membership", "typicalities", "residual"]


@pytest.fixture
def files(head_files, tmp_path):
    (tmp_path / "scans").mkdir()
    return [Path(shutil.copy(path, tmp_path / "scans")) for path in head_files]


def modify_nifti(path, change):
    image = nib.load(path)
    values = np.asarray(image.dataobj).copy()
    change(values)
    nib.save(nib.Nifti1Image(values, image.affine, image.header), path)


def increment_one_voxel(values):
    values[1, 1, 1] += 1


def paint_labels(labels):
    labels[18:22, 20:24, 20:23], labels[16:18, 22, 18:22] = 9, 1
    labels[20, 26:30, 15:25], labels[0, 0, 0] = 0, 2


def test_single_changed_source_voxel_is_detected(files, tmp_path):
    out = mr.cluster(files).save(tmp_path / "out")
    modify_nifti(files[1], lambda values: None)
    assert mr.load_result(out).has_sources
    modify_nifti(files[1], increment_one_voxel)
    assert not mr.load_result(out).has_sources
    with pytest.raises(mr.InputError, match="not the images"):
        mr.load_result(out, files)


def test_source_change_between_run_and_save_is_detected(files, tmp_path):
    result = mr.cluster(files)
    modify_nifti(files[0], increment_one_voxel)
    assert not mr.load_result(result.save(tmp_path / "out")).has_sources


def test_format_1_detects_change_in_any_labelled_slice(tmp_path):
    directory = Path(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    result = mr.load_result(directory / "result")
    assert result.volume.files[0].parent == directory.resolve()
    assert result.has_sources
    z, y, x = np.argwhere(result.raster("labels"))[0]

    def zero_voxel(values):
        values[x, y, z] = 0

    modify_nifti(directory / "t2.nii.gz", zero_voxel)
    record = directory / "result" / "result.json"
    document = json.loads(record.read_text())
    document["result"]["folder"] = str(directory / "result")
    document["result"]["sources"] = [str(directory / f"t{i}.nii.gz") for i in (1, 2)]
    record.write_text(json.dumps(document))
    assert not mr.load_result(directory / "result").has_sources


@given(st.tuples(*[st.integers(1, 7)] * 3), st.integers(0, 99))
def test_digest_depends_only_on_values_and_positions(chunks, seed):
    rng = np.random.default_rng(seed)
    values = rng.permutation(210).reshape(5, 6, 7).astype(np.int16)
    expected = compute_volume_digest(mr.Volume.from_arrays(values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_VALUES", 3)
        lazy = da.from_array(values.astype(">f8"), chunks)
        assert compute_volume_digest(mr.Volume.from_arrays(lazy)) == expected
    pair = rng.choice(values.size, 2, replace=False)
    values.put(pair, values.take(pair[::-1]))
    assert compute_volume_digest(mr.Volume.from_arrays(values)) != expected


@pytest.mark.parametrize("channels", [1, 3])
def test_external_label_edit_loads_without_sources(files, tmp_path, channels):
    out, moved_sources = tmp_path / "out", tmp_path / "away"
    first = mr.cluster(files[-channels:], "fcm").subsegment(0.3)
    first.save(out, maps=PER_CLASS, report=True)
    modify_nifti(out / "labels.nii.gz", paint_labels)
    expected = mr.load_result(out)
    assert np.array_equal(expected.undo().labels, first.labels)
    files[0].parent.rename(moved_sources)
    without_sources = mr.load_result(out)
    was_inside = np.asarray(first.labels) > 0
    for result in (
        without_sources,
        mr.load_result(without_sources.save(out, overwrite=True)),
    ):
        assert np.array_equal(result.labels, expected.labels)
        for name in ("membership", "typicality", "typicalities", "subsegments"):
            actual, reference = (
                np.asarray(result.raster(name)) for result in (result, expected)
            )
            assert np.allclose(actual[..., was_inside], reference[..., was_inside]), (
                name
            )
        assert result.classes.iloc[:, :5].equals(expected.classes.iloc[:, :5])
        assert result.slices(1)["voxels"].equals(expected.slices(1)["voxels"])
        assert result.components(9).equals(expected.components(9))
        assert np.isnan([result.fidelity().rmse, result.sicm().ici]).all()
        assert result.measure()["mean t2"].isna().all()
        assert "blank" in result.notes[-1]
    assert "Class 9" in (out / "report.html").read_text("utf-8")
    moved_sources.rename(files[0].parent)
    with_sources = mr.load_result(out)
    assert with_sources.measure().equals(expected.measure())
    assert np.isfinite(with_sources.fidelity().rmse)
    assert not any("blank" in note for note in with_sources.notes)


def test_structures_follow_labels_edited_without_the_sources(files, tmp_path):
    out = mr.segment_tissues(files).save(tmp_path / "out")
    before = mr.load_result(out).structures
    modify_nifti(out / "labels.nii.gz", paint_labels)
    expected = mr.load_result(out).structures
    shutil.rmtree(files[0].parent)
    mr.load_result(out).save(out, report=True, overwrite=True)
    assert mr.load_result(out).structures.equals(expected)
    assert not expected.equals(before)


@pytest.mark.parametrize("sources", ["there", "gone"])
def test_overwriting_own_directory_updates_every_file(
    files, head_directory, tmp_path, sources
):
    out, flair = (
        tmp_path / "out",
        shutil.copy(head_directory / "flair.nii.gz", files[0].parent),
    )
    result = mr.cluster(files, "fcm")
    result.save(out, maps=["membership"], measure={"F": flair}, format="nrrd")
    result.report(out / "report.html")
    before, measures = set(out.iterdir()), pd.read_csv(out / "measures.csv")
    if sources == "gone":
        shutil.rmtree(files[0].parent)
    mr.load_result(out).rename(1, "Fluid").save(out, overwrite=True)
    assert set(out.iterdir()) == before
    for name in ("report.html", "labels.txt", "classes.csv", "components.csv"):
        assert "Fluid" in (out / name).read_text("utf-8")
    assert pd.read_csv(out / "measures.csv").iloc[:, 2:].equals(measures.iloc[:, 2:])
    if sources == "there":
        merged = mr.load_result(out).merge([1, 2])
        merged.save(out, overwrite=True)
        assert len(mr.load(out / "membership.nrrd").names) == 2
        assert list(pd.read_csv(out / "measures.csv")["p90 F"]) == pytest.approx(
            merged.measure(flair)["p90 flair"]
        )


def test_overwrite_removes_stale_report_and_keeps_user_report(files, tmp_path):
    out = mr.cluster(files).save(tmp_path / "out")
    mr.load_result(out).report(out / "report.html")
    mr.cluster(files[:2]).save(out, overwrite=True)
    assert not (out / "report.html").exists()
    (out / "report.html").write_text("mine")
    mr.load_result(out).save(out, overwrite=True)
    assert (out / "report.html").read_text() == "mine"


def test_reclustered_and_painted_classes_get_distinct_colors(head):
    result = mr.cluster(head.volume)
    result = result.rename(1, color="#f0e442").rename(2, color="#cd7aa8")
    split = result.focus([3], mr.KMeans(n_clusters=3))
    painted = result.with_labels(np.where(head.truth == 1, 4, result.labels))
    for each, count in ((split, 5), (painted, 4)):
        colors = np.array([list(bytes.fromhex(c[1:])) for c in each.classes["colour"]])
        distances = np.linalg.norm(colors[:, None] - colors, axis=2)
        assert np.count_nonzero(distances < 40) == len(colors) == count


def test_maps_saved_in_source_directory_are_not_loaded_as_channels(
    head_files, tmp_path
):
    for file in head_files:
        shutil.copy(file, tmp_path)
    result = mr.cluster(tmp_path, mask="brain", supervoxels=30)
    result.save(tmp_path, maps=["anomaly"])
    assert mr.load(tmp_path).names == result.volume.names
    mr.load_result(tmp_path).merge([1, 2]).save(tmp_path, overwrite=True)
    assert len(mr.load_result(tmp_path).classes) == 2


def test_saved_maps_used_as_channels_are_not_overwritten(head_files, tmp_path):
    mr.cluster(head_files[0]).save(tmp_path)
    with pytest.raises(mr.InputError, match="is an input"):
        mr.cluster(tmp_path).save(tmp_path, overwrite=True)


@given(st.permutations(range(3)), st.integers(0, 2))
def test_digest_is_independent_of_memory_order(order, axis):
    values = np.random.default_rng(0).integers(-99, 99, (5, 6, 7), np.int16)
    stored = np.flip(values, axis).transpose(order).astype(float, order="C")
    view = np.flip(stored.transpose(np.argsort(order)), axis)
    assert compute_volume_digest(mr.Volume.from_arrays(view)) == compute_volume_digest(
        mr.Volume.from_arrays(values)
    )
