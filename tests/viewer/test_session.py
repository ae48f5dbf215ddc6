"""`Session` and its layers, in a headless viewer."""

import gc
import weakref
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti
from napari.components import ViewerModel
from napari.layers import Image
from napari.utils._proxies import PublicOnlyProxy

import napari_mrclust as mr
from napari_mrclust.results.display import get_label_colors
from napari_mrclust.viewer.reader import get_reader

PLUGIN = "napari-mrclust"


@pytest.fixture
def viewer(head_files, plugins):
    viewer = ViewerModel()
    viewer.open(head_files, plugin=PLUGIN)
    return viewer


@pytest.fixture
def session(viewer, head):
    return mr.show(mr.cluster(mr.from_layers(*viewer.layers), mask=head.brain), viewer)


def get_layer_names(viewer):
    return [layer.name for layer in viewer.layers]


def test_map_layers_are_lazy_read_only_named_and_aligned(viewer, session):
    assert get_layer_names(viewer) == [
        "pd",
        "t1",
        "t2",
        "quantized",
        "typicality",
        "labels",
    ]
    labels, result = viewer.layers["labels"], session.result
    assert hasattr(labels.data, "dask")
    assert not labels.editable
    assert viewer.layers["quantized"].rgb
    for layer in viewer.layers:
        assert np.allclose(layer.extent.world, viewer.layers[0].extent.world)
        assert layer.units == viewer.layers[0].units
    session.update(result.rename(2, "Grey", "#ff0000"))
    voxel = np.argwhere(np.asarray(result.labels)[19] == 2)[0]
    viewer.dims.set_current_step(0, 19)
    assert "Grey" in str(
        labels.get_status(labels.data_to_world((19, *voxel)), world=True)
    )
    assert list(labels.get_color(2)) == [1, 0, 0, 1]


def test_runs_update_in_place_unless_kept(viewer, session):
    layer, volume = viewer.layers["labels"], session.result.volume
    layer.opacity = 0.3
    five = mr.cluster(volume, mr.KMeans(n_clusters=5))
    mr.show(five, viewer)
    assert viewer.layers["labels"] is layer
    assert (layer.opacity, layer.editable, len(viewer.layers)) == (0.3, False, 6)
    assert np.array_equal(layer.data, five.labels)
    mr.show(mr.cluster(volume, "fcm"), viewer, keep=True)
    assert layer.name == "2. k-means, 5 classes: labels"
    assert np.array_equal(layer.data, five.labels)
    assert len(viewer.layers) == 9


def test_flipping_and_differences(viewer, session, head):
    first = session.result
    second = mr.cluster(first.volume, "gk", mask=head.brain)
    session.show(second)
    expected = np.asarray(first.labels) != np.asarray(second.labels)
    assert np.array_equal(session.differences().data, expected)
    session.flip()
    assert session.result is first
    assert np.array_equal(viewer.layers["labels"].data, first.labels)
    session.show(first.merge([1, 2]))
    assert "differences" not in viewer.layers


def test_old_runs_are_discarded_unless_edited(session):
    session.mark("flagged")
    marked, volume = session.runs.current, session.result.volume
    session.show(mr.cluster(volume))
    old = weakref.ref(session.result)
    for seed in range(13):
        session.show(mr.cluster(volume, seed=seed))
    gc.collect()
    assert old() is None
    assert session.runs[0] is marked


def test_extra_layers_update_with_result(viewer, session):
    assert np.array_equal(
        session.layer("membership", 3).data, session.result.membership[2]
    )
    residual = session.layer("residual")
    session.update(session.result.merge([2, 3]).subsegment(0.2))
    assert "membership: Class 3" not in viewer.layers
    assert np.array_equal(residual.data, session.result.residual)
    assert list(viewer.layers["subsegments"].features["name"][:2]) == [
        "Class 1, typical",
        "Class 1, atypical",
    ]


def test_painted_voxel_appears_in_metrics_and_saved_files(viewer, session, tmp_path):
    before, layer = session.result.classes["voxels"], session.edit()
    layer.data_setitem(tuple(np.c_[[20, 24, 14]]), 4)
    session.update(session.result.rename(4, "Spot"))
    layer.data_setitem(tuple(np.c_[[21, 24, 14]]), 4)
    assert list(session.result.classes.iloc[-1][["name", "voxels"]]) == ["Spot", 2]
    saved = mr.load(session.result.save(tmp_path / "out") / "labels.nii.gz")["labels"]
    assert np.array_equal(saved, layer.data)
    for _ in range(3):
        session.undo()
    assert session.result.classes["voxels"].equals(before)


def test_edits_persist_after_layer_removal_and_new_run(viewer, session):
    session.edit().data[20, 24, 14] = 4
    session.show(mr.cluster(session.runs[0].result.volume))
    assert "labels (edited)" not in viewer.layers
    session.flip()
    assert viewer.layers["labels"].data[20, 24, 14] == 4


def test_plane_sets_orientation_letters_and_slice_axis(viewer, session):
    def get_letters():
        sides = ("middle_left", "middle_right", "top_center")
        return "".join(viewer.canvas.overlays[f"mrclust_{side}"].text for side in sides)

    assert (get_letters(), tuple(viewer.scene.camera.orientation2d)) == (
        "LRA",
        ("up", "right"),
    )
    session.radiological = True
    session.view("coronal")
    session.go_to(30)
    assert (get_letters(), tuple(viewer.scene.camera.orientation2d)) == (
        "RLS",
        ("up", "left"),
    )
    assert session.slice == (1, 30)
    assert viewer.dims.current_step[1] == 30
    session.view("sagittal")
    assert get_letters() == "PAS"
    assert session.go_to_worst("mae") == session.slice[1]
    viewer.dims.ndisplay = 3
    assert (get_letters(), session.slice[1]) == ("", None)


def test_opening_saved_directory_restores_result(session, tmp_path):
    session.mark("flagged", "blurred")
    directory = session.result.rename(1, "White").save(tmp_path / "run")
    viewer = ViewerModel()
    viewer.open(directory, plugin=PLUGIN)
    reopened = type(session).of(viewer)
    assert get_layer_names(viewer) == [
        "pd",
        "t1",
        "t2",
        "quantized",
        "typicality",
        "labels",
    ]
    assert reopened.result.marks[0].note == "blurred"
    assert reopened.layer().features["name"][0] == "White"


@pytest.mark.parametrize(
    "shape", [(30, 40), (30, 40, 3), (2, 6, 30, 40), (6, 30, 40, 2)]
)
def test_2d_rgb_and_4d_layers_are_clustered(shape):
    viewer = ViewerModel()
    layer = viewer.add_image(
        np.random.default_rng(0).integers(0, 255, shape, np.uint8), rgb=shape[-1] == 3
    )
    session = mr.show(mr.cluster(layer), viewer)
    assert len(session.result.volume.names) == {2: 1, 3: 3, 4: 2}[len(shape)]
    assert session.layer().data.shape == ((6, 30, 40) if len(shape) == 4 else (30, 40))


def test_show_adds_channel_layers_once(head):
    viewer = ViewerModel()
    for method in ("kmeans", "fcm"):
        mr.show(mr.cluster(head.volume, method), viewer)
    assert get_layer_names(viewer) == [
        "PD",
        "T1",
        "T2",
        "quantized",
        "typicality",
        "labels",
    ]


def test_a_pyramid_gives_multiscale_layers(head):
    pyramid = {name: [c[::2, ::2, ::2]] for name, c in head.volume.channels.items()}
    result = mr.cluster(
        replace(head.volume, pyramid=pyramid), mask=head.brain, bias_correction=True
    )
    session = mr.show(result, ViewerModel())
    session.layer().locked_data_level = 0
    session.show(mr.cluster(result.volume, mask=head.brain, bias_correction=True))
    assert session.layer().locked_data_level == 0
    fine, coarse = session.layer().data
    assert (np.asarray(fine)[::2, ::2, ::2] == np.asarray(coarse)).mean() > 0.9
    session.paint(np.argwhere(np.ones((5, 4, 7))) + 17, 9)
    fine, coarse = (np.asarray(level) == 9 for level in session.layer().data)
    assert np.array_equal(fine[1::2, 1::2, 1::2], coarse)


@pytest.mark.parametrize("reorient", [np.asarray, np.transpose, lambda a: a.T[:, ::-1]])
def test_geometry_is_read_from_file_of_other_plugins_layer(head, tmp_path, reorient):
    from napari.layers._source import layer_source

    image = nib.Nifti1Image(head.volume["T1"].T, head.volume.grid.affine)
    image = image.as_reoriented([[2, -1], [0, -1], [1, 1]])
    path = save_nifti(tmp_path / "t1.nii", np.asarray(image.dataobj), image.affine)
    with layer_source(path=str(path), reader_plugin="other"):
        layer = Image(reorient(np.asarray(image.dataobj)), name="t1")
    result = mr.cluster(layer)
    assert result.labels.shape == layer.data.shape
    saved = nib.load(result.save(tmp_path / "out") / "labels.nii.gz")
    assert np.allclose(saved.affine, image.affine)
    assert np.array_equal(reorient(np.asarray(saved.dataobj)), result.labels)
    assert np.array_equal(
        mr.load_result(tmp_path / "out").typicality, result.typicality
    )


def test_mask_layer_without_geometry_must_match_shape(viewer, head):
    mask = viewer.add_labels(head.brain[::2].astype(np.uint8), name="half")
    with pytest.raises(mr.InputError, match="'half' has 40x48x20"):
        mr.cluster(viewer.layers["t1"], mask=mask)


def test_get_reader_returns_none_for_unsupported_paths(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert get_reader(str(tmp_path / "notes.txt")) is None
    assert get_reader(str(tmp_path)) is None


def test_the_manifest_lists_every_format():
    from npe2 import PluginManifest

    from napari_mrclust.io import images
    from napari_mrclust.io.formats import PICTURE, TIFF, ZARR

    contributions = PluginManifest.from_distribution(PLUGIN).contributions
    patterns = contributions.readers[0].filename_patterns
    unmatched = set(images.READ_SUFFIXES) - {pattern[1:] for pattern in patterns}
    assert unmatched == {*TIFF.suffixes, *PICTURE.suffixes, *ZARR.suffixes}
    assert all(
        set(w.filename_extensions) == set(images.WRITE_SUFFIXES)
        for w in contributions.writers
    )


def test_2d_image_over_scan_resets_camera_orientation(viewer, session, tmp_path):
    from PIL import Image as Picture

    Picture.new("L", (20, 10)).save(tmp_path / "photo.png")
    camera = viewer.scene.camera
    (photo,) = viewer.open(tmp_path / "photo.png", plugin=None)
    assert camera.orientation2d[0] == "down"
    assert not viewer.canvas.overlays["mrclust_top_center"].visible
    photo.visible = False
    assert camera.orientation2d[0] == "up"
    assert viewer.canvas.overlays["mrclust_top_center"].text == "A"


def test_a_scan_read_with_its_result_is_read_once(session, head_files, tmp_path):
    paths = [head_files[1], session.result.save(tmp_path / "out")]
    layer_names = [settings["name"] for _, settings, _ in get_reader(paths)(paths)]
    assert layer_names == ["t1", "pd", "t2", "quantized", "typicality", "labels"]


def test_a_run_with_more_classes_slices_the_labels_once(viewer, session):
    layer, events = session.layer(), []
    layer.events.connect(lambda event: events.append(event.type))
    session.show(mr.cluster(session.result.volume, mr.KMeans(n_clusters=6)))
    assert (events.count("set_data"), events.count("data")) == (1, 1)
    assert not {"colormap", "editable"} & set(events)
    assert len(layer.features) == 6
    assert np.allclose(layer.get_color(6)[:3], get_label_colors(session.result)[6])


@pytest.mark.parametrize("action", ["show_layer", "keep_layers", "draw_deferred"])
def test_deferred_layer_is_updated_before_use(viewer, session, action):
    layer, volume = viewer.layers["typicality"], session.result.volume
    old, new = layer.data, mr.cluster(volume, "fcm")
    with session.runs.defer_hidden_layers():
        session.show(new)
    assert layer.data is old
    if action == "show_layer":
        layer.visible = True
    elif action == "keep_layers":
        session.show(mr.cluster(volume), keep=True)
    else:
        session.runs.map_layers.draw_deferred()
    assert np.array_equal(layer.data, new.typicality)


@pytest.mark.parametrize("change", ["finer units", "moved"])
def test_slice_matches_displayed_data(viewer, session, change):
    if change == "moved":
        for layer in viewer.layers:
            layer.translate = layer.translate + np.array([20, 0, 0])
    else:
        viewer.add_image(np.ones((5, 5, 5)), units=("um",) * 3)
    session.go_to(25)
    assert session.slice == (0, 25)
    assert np.array_equal(session.layer()._slice.image.raw, session.result.labels[25])


def test_writer_saves_modified_layer_data(session, tmp_path):
    layer = session.layer("typicality")
    layer.data = np.asarray(layer.data) * 100
    layer.save(str(tmp_path / "percent.nii"), plugin=PLUGIN)
    assert np.array_equal(mr.load(tmp_path / "percent.nii")["percent"], layer.data)


@pytest.mark.parametrize(("unit", "size"), [("um", 500), ("mm", 0.5), ("pixel", 500)])
def test_a_layer_in_micrometres_is_measured_in_millimetres(unit, size):
    values = np.random.default_rng(0).random((6, 8, 8))
    image = Image(values, scale=(500,) * 3, units=("um",) * 3)
    mask = Image(values > 0.5, scale=(size,) * 3, units=(unit,) * 3)
    result = mr.cluster(mr.from_layers(image), mask=mask)
    assert result.classes["mL"].sum() == pytest.approx((values > 0.5).sum() * 0.125e-3)


def test_reading_the_result_commits_and_redraws_nothing(session):
    layer, run, events = session.edit(), session.runs.current, []
    committed = run.result
    session.runs.changed.connect(lambda: events.append("changed"))
    layer.data[20, 24, 14] = 4
    assert session.result.labels[20, 24, 14] == 4
    assert session.result is session.result
    assert (run.result, events) == (committed, [])


def test_edit_methods_match_result_methods(session):
    start, voxel = np.asarray(session.result.labels), (22, 24, 14)
    session.paint([voxel, (10, 24, 20)], 4)
    assert [f.ml for f in session.findings("lesions")] == [
        session.volume.grid.voxel_ml
    ] * 2
    assert session.next_finding(-1).voxel == session.crosshair == voxel
    session.erase([voxel])
    session.remove_component((10, 24, 20))
    assert np.array_equal(session.result.labels, start)
    polygon = [(0, 0), (500, 0), (500, 500), (0, 500)]
    expected = session.result.grow(voxel, 4).lasso(["t1", "t2"], polygon)
    session.grow(voxel, 4)
    preview_mask = np.asarray(session.preview_lasso(["t1", "t2"], polygon).data) > 0
    session.lasso(["t1", "t2"], polygon)
    assert preview_mask.any()
    assert np.array_equal(preview_mask, expected.labels == 5)
    session.drop_islands([1], ml=1)
    assert np.array_equal(session.result.labels, expected.drop_islands([1], 1).labels)


def test_session_and_viewer_share_lifetime(head):
    session = mr.show(mr.cluster(head.volume), ViewerModel())
    gc.collect()
    viewer, session_ref = session.viewer, weakref.ref(session)
    assert "labels" in viewer.layers
    del session
    gc.collect()
    assert len(mr.Session.of(viewer).runs) == 1
    del viewer
    gc.collect()
    assert session_ref() is None


def test_run_name_tracks_class_count(head):
    session = mr.Session.of(ViewerModel())
    run = session.show(mr.cluster(head.volume))
    session.update(session.result.focus([3], mr.KMeans(n_clusters=3)))
    assert "5 classes" in run.name
    session.update(session.result.undo())
    assert "3 classes" in run.name


def test_proxied_viewer_gets_same_session(viewer, session):
    assert mr.Session.of(PublicOnlyProxy(viewer)) is session
