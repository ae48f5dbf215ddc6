"""Selecting the inputs of a run: the menu, several subjects and uncommon layers."""

from dataclasses import replace

import nibabel as nib
import numpy as np
from helpers import save_nifti
from qtpy.QtWidgets import QMenu

import napari_mrclust as mr
from napari_mrclust.gui import dialogs
from napari_mrclust.gui.forms import get_form_parameters
from napari_mrclust.gui.show import open_dock
from napari_mrclust.model.options import ClusterOptions, TissueOptions
from napari_mrclust.workflows.tissues import DISCLAIMER

PLUGIN = "napari-mrclust"


def get_layer_names(layers):
    return [layer.name for layer in layers]


def test_menu_and_open_dock_share_instances(plugin_viewer):
    window = plugin_viewer.window
    menus = window.plugins_menu.findChildren(QMenu)
    entries = {a.text().split(" (")[0]: a for m in menus for a in m.actions()}
    entries["Cluster"].trigger()
    (from_menu,) = window.dock_widgets.values()
    assert open_dock(plugin_viewer, "Cluster") is from_menu
    open_dock(plugin_viewer, "Metrics")
    entries["Metrics"].trigger()
    assert len(window.dock_widgets) == 2


def test_second_subject_replaces_channels(ui, head, tmp_path):
    layers = ui.viewer.layers
    ui.run_clustering()
    open_second_subject(ui.viewer, head, tmp_path)
    assert get_layer_names(ui.main.inputs.layers) == ["T1", "T2"]
    assert ui.main.inputs.mask.value == "auto"
    ui.run_clustering()
    assert layers.index("labels") > layers.index("T2")
    assert ui.session.slice[1] is not None
    ui.session.flip()
    assert layers.index("labels") > layers.index("pd") > layers.index("T2")


def test_clearing_layers_resets_docks_and_keeps_runs(ui):
    ui.run_clustering()
    ui.viewer.layers.clear()
    assert ui.metrics.scores is None
    assert ui.metrics.hint.isVisible()
    assert not ui.main.activity.status.text()
    assert ui.viewer.scene.camera.orientation2d[0] == "down"
    ui.main.result.runs.value = 0
    ui.wait_until_idle()
    assert {"t1", "labels"} <= set(get_layer_names(ui.viewer.layers))
    assert not ui.metrics.hint.isVisible()


def test_2d_image_is_clustered_separately_from_volume(ui, head):
    ui.viewer.add_image(np.asarray(head.volume["T1"][20]), name="labels")
    ui.main.cluster.method.controls["n_clusters"].value = 2
    ui.run_clustering()
    assert ui.session.result.volume.shape[0] == 1
    assert ui.session.layer().name == "labels (result)"
    for step in (0, 30):
        ui.viewer.dims.set_current_step(0, step)
        assert ui.session.slice == (0, 0)


def test_live_run_preserves_typicality_thresholds(ui):
    ui.run_clustering()
    ui.session.update(ui.session.result.subsegment(0.2))
    ui.main.cluster.method.controls["n_clusters"].value = 4
    ui.main.cluster.live.value = True
    ui.wait_until(lambda: len(ui.session.result.centers) == 4)
    assert ui.session.result.thresholds == (0.2,)


def test_prior_layers_are_excluded_from_channels(ui):
    tab, truth = ui.main.cluster, ui.viewer.layers["truth"]
    channels = ui.main.inputs.layers
    placement = {key: getattr(truth, key) for key in ("scale", "translate", "units")}
    priors = [
        ui.viewer.add_image(0.1 + 0.7 * (np.asarray(truth.data) == k), **placement)
        for k in (3, 1, 2)
    ]
    tab.method.dropdown.value = "gmm"
    tab.priors.layers = priors
    assert ui.main.inputs.layers == channels
    ui.run_clustering()
    expected = mr.cluster(
        channels, "gmm", mask=ui.main.inputs.mask.value, priors=priors
    )
    assert ui.session.result.model.context.priors == 3
    assert np.array_equal(ui.session.result.centers, expected.centers)
    tab.method.dropdown.value = "kmeans"
    ui.run_clustering()
    assert ui.session.result.model.method.kind == "kmeans"


def test_saved_codebook_is_searchable(ui, tmp_path, monkeypatch):
    path, similar = tmp_path / "axial.codebook", ui.main.similar
    monkeypatch.setattr(dialogs, "prompt_save_path", lambda *_: path)
    monkeypatch.setattr(dialogs, "prompt_existing_path", lambda *_: path)
    similar.save_codebook()
    ui.wait_until_idle()
    ui.viewer.dims.set_current_step(0, 22)
    similar.source.value = "file"
    similar.find_similar()
    ui.wait_until_idle()
    assert similar.table.columns["match"][0] == 22


def test_concerns_precede_untruncated_notes(ui, head):
    noise = np.random.default_rng(0).normal(0, 150, head.volume.shape)
    volume = replace(head.volume, channels={"T1": head.volume["T1"] + noise})
    result = mr.segment_tissues(volume, head.brain)
    extra_notes = ("word " * 100, "<b>T1</b> was resampled.")
    ui.session.show(replace(result, notes=(*result.notes, *extra_notes)))
    activity = ui.main.activity
    assert activity.concerns.text().splitlines() == list(result.quality.concerns) != []
    notes = activity.notes.text().splitlines()
    assert (
        notes.index(extra_notes[0])
        < notes.index(extra_notes[1])
        < notes.index(DISCLAIMER)
    )
    ui.wait_until(
        lambda: (
            activity.concerns.visibleRegion().boundingRect() == activity.concerns.rect()
        )
    )


def test_oblique_series_overlay_and_tilt_is_reported(plugin_viewer, tmp_path):
    tilt = nib.affines.from_matvec(nib.eulerangles.euler2mat(x=0.3), [5, -20, 8])
    cropped = tilt @ nib.affines.from_matvec(np.eye(3), [2, 10, 1])
    voxels = np.ones((20, 30, 8), np.float32)
    full_layer, cropped_layer = plugin_viewer.open(
        [
            save_nifti(tmp_path / "whole.nii", voxels, tilt),
            save_nifti(tmp_path / "part.nii", voxels[2:, 10:, 1:], cropped),
        ],
        plugin=PLUGIN,
    )
    assert np.allclose(
        cropped_layer.data_to_world((0, 0, 0)),
        full_layer.data_to_world((1, 10, 2)),
        atol=1e-3,
    )
    note = open_dock(plugin_viewer, "Cluster").inputs.tilt
    assert "17°" in note.text()
    assert not note.isHidden()


def open_second_subject(viewer, head, directory):
    return viewer.open(
        [
            save_nifti(directory / f"{name}.nii", head.volume[name].T, np.eye(4))
            for name in ("T1", "T2")
        ],
        plugin=PLUGIN,
    )


def test_subjects_opened_before_first_run_stay_separate(ui, head, tmp_path):
    first = ui.main.inputs.layers
    second = open_second_subject(ui.viewer, head, tmp_path)
    assert ui.main.inputs.layers == second
    ui.main.cluster.priors.layers = second  # reassign them as prior maps
    assert ui.main.inputs.layers == first


def test_loaded_result_reuses_open_channel_layers(ui, head, tmp_path):
    ui.run_clustering()
    layers, first = ui.viewer.layers, ui.main.inputs.layers
    directory = ui.session.result.save(tmp_path / "out")
    open_second_subject(ui.viewer, head, tmp_path)
    count = len(layers)
    ui.viewer.open(directory, plugin=PLUGIN)
    assert len(layers) == count + 3
    assert list(layers[-6:-3]) == first == ui.main.inputs.layers


def test_applied_tissue_model_does_not_change_form(ui, head):
    model = mr.segment_tissues(head.volume, head.brain).model
    mr.show(mr.apply(model, head.volume, mask=head.brain), ui.viewer)
    assert ui.main.cluster.method.value == mr.KMeans()


def test_loaded_tissue_result_selects_tissues_tab(ui, head_files, tmp_path):
    directory = mr.segment_tissues(head_files).save(tmp_path / "out")
    ui.viewer.open(directory, plugin=PLUGIN)
    assert ui.main.tabs.tabText(ui.main.tabs.currentIndex()) == "Tissues"
    ui.metrics.tabs.setCurrentWidget(ui.metrics.measures.native)
    ui.wait_until(
        lambda: "Thalamus" in ui.metrics.measures.table.columns.get("name", ())
    )


def test_setting_changed_during_fit_is_preserved(ui):
    ui.main.cluster.start_run()
    ui.main.cluster.method.controls["n_clusters"].value = 7
    ui.wait_until_idle()
    assert ui.main.cluster.method.value.n_clusters == 7


def test_hidden_layers_are_added_after_labels(ui):
    layer_names_per_change = []
    ui.session.runs.changed.connect(
        lambda: layer_names_per_change.append(get_layer_names(ui.viewer.layers))
    )
    ui.run_clustering()
    assert "labels" in layer_names_per_change[0]
    assert "quantized" not in layer_names_per_change[0]
    assert get_layer_names(ui.viewer.layers)[-3:] == [
        "quantized",
        "typicality",
        "labels",
    ]
    assert ui.viewer.layers.selection.active.name == "labels"
    ui.run_clustering()
    hidden = ui.viewer.layers["typicality"].metadata["mrclust"]
    assert hidden["result"] is ui.session.result


def test_layer_copies_are_selectable_but_not_auto_selected(ui):
    from napari.layers._layer_actions import _duplicate_layer, _project

    ui.run_clustering()
    layers, channels = ui.viewer.layers, ui.main.inputs.layers
    for action, name in [
        (_duplicate_layer, "t1"),
        (_project, "t1"),
        (_duplicate_layer, "labels"),
    ]:
        layers.selection.active = layers[name]
        action(layers)
    assert ui.main.inputs.layers == channels
    assert ui.viewer.scene.camera.orientation2d[0] == "up"
    ui.metrics.classes.reference.value = layers["labels copy"]
    ui.wait_until(lambda: "Dice 1.000" in ui.metrics.classes.agreement.text())


def test_camera_moves_to_subject_outside_view(ui, head, tmp_path):
    def is_in_view(layer):
        point = (ui.viewer.dims.point[0], *ui.viewer.scene.camera.center[1:])
        return np.allclose(layer.world_to_data(point), (19.5, 23.5, 19.5), atol=1)

    first = ui.main.inputs.layers
    distant_affine = nib.affines.from_matvec(np.eye(3), [300, 400, 500])
    path = save_nifti(tmp_path / "T1.nii", head.volume["T1"].T, distant_affine)
    (second,) = ui.viewer.open(path, plugin=PLUGIN)
    assert is_in_view(second)
    ui.main.inputs.layers = first
    ui.run_clustering()
    assert is_in_view(first[0])
    ui.viewer.scene.camera.zoom = 9
    ui.run_clustering()
    assert ui.viewer.scene.camera.zoom == 9


def open_subject_with_same_names(ui, head, directory):
    """Open a second subject with the same affine and the same file names."""
    paths = [
        save_nifti(directory / f"{name}.nii", array.T[::-1], head.volume.grid.affine)
        for name, array in (("t1", head.volume["T1"]), ("t2", head.volume["T2"]))
    ]
    return paths, ui.viewer.open(paths, plugin=PLUGIN)


def test_model_channel_names_omit_duplicate_layer_suffix(ui, head, tmp_path):
    paths, layers = open_subject_with_same_names(ui, head, tmp_path)
    assert get_layer_names(layers) == ["t1 [1]", "t2 [1]"]
    ui.run_clustering()
    result = ui.session.result
    assert np.array_equal(mr.apply(result, mr.load(paths)).labels, result.labels)
    both = mr.from_layers(ui.viewer.layers["t1"], layers[0])
    assert both.names == ("t1", "t1 [1]")


def test_live_mode_keeps_one_run_per_subject(ui, head, tmp_path):
    tab, session, first = ui.main.cluster, ui.session, ui.main.inputs.layers
    classes = tab.method.controls["n_clusters"]
    tab.live.value = True
    ui.wait_until(lambda: session.runs.current)
    first_run = session.runs.current
    open_subject_with_same_names(ui, head, tmp_path)
    classes.value = 4
    ui.wait_until(lambda: len(session.result.centers) == 4)
    assert first_run in session.runs
    session.select(first_run)
    assert ui.main.inputs.layers == first
    assert not tab._live_timer.isActive()


def test_reference_is_stored_per_subject(ui, head, tmp_path):
    tab, truth = ui.metrics.classes, ui.viewer.layers["truth"]
    tab.reference.value = truth
    ui.run_clustering()
    ui.run_clustering()
    assert tab.reference.value is truth
    open_subject_with_same_names(ui, head, tmp_path)
    ui.run_clustering()
    assert tab.reference.value is None
    ui.session.flip()
    ui.wait_until(lambda: "Mean Dice" in tab.agreement.text())
    assert tab.reference.value is truth


def test_hover_readout_works_with_stale_feature_plot(ui):
    metrics = ui.metrics
    ui.run_clustering()
    metrics.tabs.setCurrentWidget(metrics.features.native)
    ui.wait_until(lambda: metrics.features._space)
    metrics.tabs.setCurrentIndex(0)
    ui.main.inputs.layers = [ui.viewer.layers["t1"]]
    ui.run_clustering()
    ui.viewer.cursor.position = ui.viewer.dims.point
    ui.wait_until(lambda: "typicality" in metrics.readout.text())


def test_option_forms_return_declared_defaults_and_booleans(ui):
    forms = {ClusterOptions: ui.main.cluster.form, TissueOptions: ui.main.tissues.form}
    for record, form in forms.items():
        values = form.get_values()
        for parameter in get_form_parameters(record):
            assert values[parameter.name] == parameter.default
            assert form[parameter.name].tooltip == parameter.help.text
    for record, name in ((ClusterOptions, "align"), (TissueOptions, "atlas")):
        for value in (True, False, "auto"):
            forms[record].set_values({name: value})
            assert forms[record].get_values()[name] == value
