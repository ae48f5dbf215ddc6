"""The docks in a real viewer."""

import csv
import threading

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication

import napari_mrclust as mr
from napari_mrclust.core.progress import check_cancelled
from napari_mrclust.gui.forms import MethodForm
from napari_mrclust.gui.run import cluster_tab
from napari_mrclust.workflows.cluster import run_clustering


def get_displayed_slice(layer):
    return layer._slice.image.raw


def click_row(qtbot, table, row):
    position = table.visualRect(table.model().index(row, 2)).center()
    qtbot.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=position)


@pytest.fixture
def slow_fit(monkeypatch):
    """An event that blocks fits until it is set; `.stopped` is set on cancellation."""
    release_event = threading.Event()
    release_event.stopped = threading.Event()

    def blocking_cluster(*args, **options):
        try:
            while not release_event.wait(0.005):
                check_cancelled()
        except mr.Cancelled:
            release_event.stopped.set()
            raise
        return run_clustering(*args, **options)

    monkeypatch.setattr(cluster_tab, "run_clustering", blocking_cluster)
    yield release_event
    release_event.set()


@pytest.mark.parametrize("name", mr.methods())
def test_method_form_returns_defaults_and_presets(qtbot, name):
    form, cls = MethodForm(), mr.methods()[name]
    form.dropdown.value = name
    assert form.value == cls()
    assert all(control.tooltip for control in form.controls.values())
    for preset in cls.presets:
        form.preset.value = preset
        assert form.value == cls.preset(preset)


def test_run_shows_layers_and_metrics_follow_the_slice(
    ui, head_files, head_directory, tmp_path
):
    ui.run_clustering()
    expected = mr.cluster(head_files, mask=head_directory / "brain.nii.gz")
    ui.session.go_to(25)
    assert np.array_equal(
        get_displayed_slice(ui.viewer.layers["labels"]), expected.labels[25]
    )
    pixels = ui.viewer.screenshot(flash=False)[..., :3].astype(int)
    assert (pixels[..., 0] - pixels[..., 2] > 100).mean() > 0.01  # the orange class
    summary = ui.metrics.summary.columns
    assert summary["volume"][2] == pytest.approx(expected.fidelity().mse)
    assert summary["slice"][2] == pytest.approx(
        expected.fidelity().per_slice["mse"][25]
    )
    ui.select_choice(ui.main.result.view.plane, "coronal")
    ui.session.go_to(30)
    assert ui.metrics.summary.columns["slice"][5] == pytest.approx(
        expected.sicm().along(1)["ici"][30]
    )
    assert ui.metrics.slices.cursor.value() == 30
    ui.metrics.export_table(tmp_path / "s.csv", "slices")
    ui.wait_until((tmp_path / "s.csv").exists)
    assert (
        len(list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))) == 48
    )
    ui.main.result.copy_script()
    namespace = {}
    exec(
        QApplication.clipboard().text().replace("viewer = napari.current_viewer()", ""),
        namespace,
    )
    assert np.array_equal(namespace["result"].labels, expected.labels)


def test_every_method_runs_in_the_dock(ui):
    ui.metrics.tabs.setCurrentWidget(ui.metrics.fit.native)
    for name, cls in mr.methods().items():
        ui.main.cluster.method.dropdown.value = name
        ui.run_clustering()
        assert ui.session.result.model.method == cls()
        assert ui.metrics.fit.poles.isVisible() == (name in ("odc", "odm"))


def test_input_errors_appear_in_status_line(ui):
    ui.main.cluster.method.controls["tol"].value = "small"
    ui.run_clustering()
    assert "tol should be a valid number" in ui.main.activity.status.text()
    ui.main.cluster.method.controls["tol"].value = "0"
    ui.main.inputs.mask.value = ui.session.sketch(
        mr.from_layers(ui.viewer.layers["t1"])
    )
    ui.run_clustering()
    assert "mask is empty" in ui.main.activity.status.text()
    ui.main.inputs.layers = []
    ui.run_clustering()
    assert "at least one channel" in ui.main.activity.status.text()
    assert "labels" not in ui.viewer.layers


def test_live_mode_shows_result_of_latest_setting(ui, qtbot):
    ui.main.cluster.live.value = True
    for count in (4, 9, 6, 5):
        ui.main.cluster.method.controls["n_clusters"].value = count
        qtbot.wait(45)
    ui.wait_until(
        lambda: ui.session.runs.current and len(ui.session.result.centers) == 5
    )
    ui.wait_until_idle()
    assert len(ui.session.runs) == 1
    assert len(ui.metrics.classes.table.columns["label"]) == 5


def test_live_mode_caches_brain_mask(ui, head_files):
    ui.main.inputs.layers = list(ui.viewer.layers[:3])
    ui.main.inputs.mask.value = "brain"
    ui.run_clustering()
    brain_mask = ui.session.result.segmentation.scan.mask
    ui.main.cluster.live.value = True
    ui.main.cluster.method.controls["n_clusters"].value = 4
    ui.wait_until(lambda: len(ui.session.result.centers) == 4)
    expected = mr.cluster(head_files, mr.KMeans(n_clusters=4), mask="brain")
    assert ui.session.result.segmentation.scan.mask is brain_mask
    assert ui.session.result.model.mask == "brain"
    assert np.array_equal(ui.session.result.labels, expected.labels)
    ui.main.inputs.layers = [ui.viewer.layers["t1"]]
    ui.wait_until(lambda: len(ui.session.result.volume.names) == 1)
    assert ui.session.result.segmentation.scan.mask is not brain_mask


def test_scrolling_renaming_and_3d_during_a_fit(ui, slow_fit):
    slow_fit.set()
    ui.run_clustering()
    slow_fit.clear()
    ui.main.cluster.method.controls["n_clusters"].value = 6
    ui.main.cluster.start_run()
    layer = ui.viewer.layers["labels"]
    for step in range(200):
        ui.viewer.dims.set_current_step(0, step % 40)
        QApplication.processEvents()
        if step == 100:
            ui.viewer.layers["t1"].name, layer.name = "<b>T1</b>", "mine"
            ui.viewer.layers.remove("typicality")
            slow_fit.set()
    ui.wait_until_idle()
    ui.session.go_to(22)
    assert np.array_equal(get_displayed_slice(layer), ui.session.result.labels[22])
    assert get_displayed_slice(layer).max() == 6
    ui.session.only("quantized")
    ui.viewer.dims.ndisplay = 3
    ui.run_clustering()
    ui.session.only("labels")
    assert get_displayed_slice(layer).shape == (40, 48, 40)
    assert not layer.editable


@pytest.mark.parametrize(
    "stop_action", ["cancel", "remove a channel", "close the docks"]
)
def test_cancelled_run_adds_no_result(ui, slow_fit, qtbot, stop_action):
    ui.main.cluster.start_run()
    qtbot.wait(50)
    if stop_action == "cancel":
        ui.main.activity.cancel_button.native.click()
    elif stop_action == "remove a channel":
        ui.viewer.layers.remove("t2")
    else:
        ui.viewer.window.remove_dock_widget("all")
    ui.wait_until(slow_fit.stopped.is_set)
    ui.viewer.dims.set_current_step(0, 3)
    qtbot.wait(50)
    assert ui.session.runs.current is None


def test_review_by_buttons_keys_and_clicks(ui, qtbot):
    ui.run_clustering()
    slices, session = ui.metrics.slices, ui.session
    curves = [curve.getData()[1] for curve in slices.plot.listDataItems()[-3:]]
    assert np.allclose(curves, session.result.class_areas().to_numpy().T / 100)
    for name, rank in (("Worst", 0), ("Next", 1)):
        ui.click_button(slices.buttons[name])
        assert session.slice[1] == mr.worst_slices(session.result)[rank]
    slices.note.value = "ringing"
    qtbot.keyClick(ui.canvas, Qt.Key.Key_F, Qt.KeyboardModifier.ShiftModifier)
    ui.wait_until_idle()
    assert slices.table.columns["note"][session.slice[1]] == "ringing"
    ui.metrics.tabs.setCurrentWidget(slices.table)
    slices.table.sortByColumn(1, Qt.SortOrder.DescendingOrder)
    slices.table.scrollToTop()
    click_row(qtbot, slices.table, 0)
    assert slices.table.columns["voxels"][session.slice[1]] == max(
        slices.table.columns["voxels"]
    )
    slices.cursor.setValue(12.3)
    slices.cursor.sigDragged.emit(slices.cursor)
    assert session.slice == (0, 12)
    ui.metrics.tabs.setCurrentIndex(0)
    for expected_label in (2, None):
        click_row(qtbot, ui.metrics.classes.table, 1)
        assert session.display.isolated_class == expected_label
    ui.metrics.classes.reference.value = ui.viewer.layers["truth"]
    ui.wait_until(lambda: "Dice 0.9" in ui.metrics.classes.agreement.text())


@pytest.mark.parametrize("channels", [["t1"], ["pd", "t1", "t2"]])
def test_feature_space_and_the_voxel_under_the_cursor(ui, channels):
    ui.main.inputs.layers = [ui.viewer.layers[name] for name in channels]
    ui.run_clustering()
    features = ui.metrics.features
    ui.metrics.tabs.setCurrentWidget(features.native)
    ui.wait_until(features.plot.listDataItems)
    ui.viewer.cursor.position = ui.viewer.layers["t1"].data_to_world((19, 30, 14))
    ui.wait_until(lambda: "typicality" in ui.metrics.readout.text())
    value = ui.viewer.layers["t1"].data[19, 30, 14]
    assert f"t1 {value}" in ui.metrics.readout.text()
    assert features.voxel.getData()[0] == [value]
    features._on_click(*(*ui.session.result.centers[1][-2:], 0)[:2])
    assert ui.session.display.isolated_class == 2


def test_refining_and_editing(ui, tmp_path):
    ui.main.cluster.method.controls["n_clusters"].value = 5
    ui.run_clustering()
    refine, session = ui.main.refine, ui.session
    refine.suggest_merge()
    refine.name.value = "<i>Joined</i>"
    refine.merge_classes()
    refine.classes.value = [session.result.model.classes[-1].label]
    refine.recluster_classes()
    ui.wait_until_idle()
    assert len(ui.metrics.classes.table.columns["name"]) == 6
    assert "<i>Joined</i>" in ui.metrics.classes.table.columns["name"]
    ui.click_button(ui.main.result.undo_button)
    refine.split.value, refine.atypical.value = True, 0.3
    ui.wait_until(lambda: session.result.thresholds == (0.3,))
    assert ui.viewer.layers["subsegments"].visible
    ui.click_button(ui.main.review.tools.buttons["Paint"])
    ui.viewer.layers["labels (edited)"].data_setitem(tuple(np.c_[[20, 24, 14]]), 9)
    ui.wait_until(lambda: 9 in ui.metrics.classes.table.columns.get("label", ()))
    ui.main.result.save_result(tmp_path / "out")
    ui.wait_until_idle()
    assert mr.load_result(tmp_path / "out").labels[20, 24, 14] == 9


def test_tissues_compare_sweep_and_similar(ui, qtbot):
    main = ui.main
    ui.click_button(main.tissues.run_button)
    assert ui.metrics.classes.table.columns["name"] == [
        "CSF",
        "Grey matter",
        "White matter",
    ]
    main.compare.reference.value = ui.viewer.layers["truth"]
    main.open_tab("compare")
    main.compare.compare_methods()
    ui.wait_until_idle()
    assert min(main.compare.table.columns["mean_dice"]) > 0.9
    click_row(qtbot, main.compare.table, 1)
    assert ui.session.result.model.method.kind == "fcm"
    main.compare.max_classes.value = 5
    main.compare.sweep_class_counts()
    ui.wait_until_idle()
    assert list(main.compare.sweep.table.index) == [2, 3, 4, 5]
    ui.session.go_to(25)
    main.similar.find_similar()
    ui.wait_until_idle()
    main.similar.show_match(0)
    assert ui.session.slice[1] in (24, 26)


def test_docks_load_settings_of_scripted_result(plugin_viewer, head, qtbot):
    mr.show(mr.cluster(head.volume, mr.GK(n_clusters=4), mask="head"), plugin_viewer)
    main, metrics = plugin_viewer.window.dock_widgets.values()
    qtbot.waitUntil(lambda: metrics.scores is not None, timeout=120_000)
    assert main.cluster.method.value == mr.GK(n_clusters=4)
    assert main.inputs.mask.value == "head"
    assert [layer.name for layer in main.inputs.layers] == ["PD", "T1", "T2"]


def test_sample_data_clusters_accurately(plugin_viewer):
    layers = plugin_viewer.open_sample("napari-mrclust", "head")
    assert [layer.name for layer in layers] == [
        "PD",
        "T1",
        "T2",
        "FLAIR",
        "true labels",
    ]
    assert mr.overlap(mr.cluster(layers[:4], mask="brain"), layers[4]).mean_dice > 0.9


@pytest.mark.parametrize("codes", ["LAS", "PSR", "tilted"])
def test_saved_layers_overlay_their_scan(plugin_viewer, head, tmp_path, codes):
    viewer = plugin_viewer
    image = nib.Nifti1Image(head.volume["T1"].T, np.diag([1.0, 1, 3, 1]))
    if codes == "tilted":
        affine = (
            nib.affines.from_matvec(nib.eulerangles.euler2mat(x=0.26)) @ image.affine
        )
    else:
        ornt = nib.orientations
        image = image.as_reoriented(
            ornt.ornt_transform(ornt.axcodes2ornt("RAS"), ornt.axcodes2ornt(codes))
        )
        affine = image.affine
    path = save_nifti(tmp_path / "scan.nii.gz", np.asarray(image.dataobj), affine)
    (scan,) = viewer.open(path, plugin="napari-mrclust")
    viewer._new_labels()
    painted_layer = viewer.layers[-1]
    painted_layer.data[...] = scan.data > 500
    session = mr.show(mr.cluster(scan, mask=painted_layer), viewer)
    for plane in ("coronal", "sagittal", "axial"):
        session.view(plane)
        QApplication.processEvents()
    for layer in (painted_layer, session.layer(), session.layer("quantized")):
        layer.save(str(tmp_path / "saved.nii.gz"), plugin="napari-mrclust")
        saved = nib.load(tmp_path / "saved.nii.gz")
        assert np.allclose(saved.affine, nib.load(path).affine)
        assert np.array_equal(
            np.asarray(saved.dataobj).squeeze() > 0, np.asarray(image.dataobj) > 500
        )
    unrelated_layer = viewer.add_labels(np.ones((3, 4, 5), np.uint8))
    with pytest.raises(OSError, match="not drawn over any scan"):
        unrelated_layer.save(str(tmp_path / "astray.nii.gz"), plugin="napari-mrclust")
