"""Layouts and display modes, checked against the rendered pixels."""

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti
from qtpy.QtCore import QPointF, Qt
from qtpy.QtGui import QImage

import napari_mrclust as mr
from napari_mrclust.core.display import parse_rgb
from napari_mrclust.gui.controls import shorten_names
from napari_mrclust.gui.review import metrics_dock
from napari_mrclust.gui.review.panes_dock import PanesDock
from napari_mrclust.gui.show import open_dock

LEFT = Qt.MouseButton.LeftButton


def grab_pixels(widget):
    image = widget.grab().toImage().convertToFormat(QImage.Format.Format_RGBA8888)
    data = image.constBits().asstring(image.sizeInBytes())
    return np.frombuffer(data, np.uint8).reshape(image.height(), -1, 4)[..., :3]


def get_pane_position(ui, pane, voxel):
    y, x = np.delete(ui.session.layer().data_to_world(voxel), pane.axis)
    return pane.get_screen_transform().map(QPointF(x, y)).toPoint()


def count_class_pixels(ui):
    """Return the number of canvas pixels with each class's hue, by label."""
    screenshot = ui.viewer.screenshot(flash=False)[..., :3].astype(float)
    screenshot = screenshot - screenshot.mean(axis=-1, keepdims=True)
    saturation = np.linalg.norm(screenshot, axis=-1)
    counts = {}
    for c in ui.session.result.model.classes:
        hue = np.array(parse_rgb(c.color)) - np.mean(parse_rgb(c.color))
        has_class_hue = screenshot @ (hue / np.linalg.norm(hue)) > 0.99 * saturation
        counts[c.label] = int((has_class_hue & (saturation > 20)).sum())
    return counts


@pytest.fixture
def panes(ui, qtbot):
    ui.viewer.layers["truth"].visible = False
    ui.run_clustering()
    ui.session.layer().opacity = 1
    ui.session.layout("planes")
    qtbot.wait(200)
    return PanesDock.find_in(ui.viewer)


def test_three_planes_show_the_labels_through_the_crosshair(ui, panes):
    labels = np.asarray(ui.session.result.labels)
    colors = {c.label: parse_rgb(c.color) for c in ui.session.result.model.classes}
    assert [pane.title for pane in panes.panes] == ["Coronal", "Sagittal"]
    for radiological, center in ((False, (22, 30, 14)), (True, (18, 20, 25))):
        ui.session.radiological = radiological
        ui.session.center_on(center)
        assert ui.session.crosshair == center
        for pane in panes.panes:
            screenshot, voxels = grab_pixels(pane), np.argwhere(labels)
            is_off_crosshair = (voxels != center).sum(axis=1) == 2
            voxels = voxels[
                is_off_crosshair & (voxels[:, pane.axis] == center[pane.axis])
            ]
            positions = [get_pane_position(ui, pane, voxel) for voxel in voxels[::7]]
            rendered_colors = [tuple(screenshot[p.y(), p.x()]) for p in positions]
            assert rendered_colors == [colors[labels[tuple(v)]] for v in voxels[::7]]
        coronal = panes.panes[0]
        step = get_pane_position(ui, coronal, (21, 0, 21)) - get_pane_position(
            ui, coronal, (20, 0, 20)
        )
        assert step.y() < 0  # superior is up
        assert (step.x() < 0) == radiological


def test_clicks_move_the_crosshair_and_swap_the_planes(ui, panes, qtbot):
    ui.session.center_on((20, 24, 20))
    coronal = panes.panes[0]
    qtbot.mouseClick(coronal, LEFT, pos=get_pane_position(ui, coronal, (26, 24, 12)))
    assert ui.session.crosshair == (26, 24, 12)
    assert ui.session.slice == (0, 26)
    qtbot.mouseClick(ui.canvas, LEFT, pos=ui.get_canvas_position((26, 31, 22)))
    assert ui.session.crosshair == (26, 31, 22)
    qtbot.mouseDClick(coronal, LEFT, pos=get_pane_position(ui, coronal, (26, 31, 22)))
    assert ui.session.slice == (1, 31)
    assert [pane.title for pane in panes.panes] == ["Axial", "Sagittal"]
    ui.viewer.window.remove_dock_widget(panes.parentWidget())
    assert ui.session.layout() == "single"
    ui.wait_until(ui.metrics.isVisible)
    with pytest.raises(mr.InputError, match="single, planes or channels"):
        ui.session.layout("grid")


def test_pane_stroke_is_one_step_and_matches_napari_brush(ui, panes, qtbot):
    ui.session.center_on((20, 24, 20))
    layer, pane = ui.session.edit(), panes.panes[0]
    layer.mode, layer.selected_label, layer.brush_size = "paint", 4, 5
    endpoints = [get_pane_position(ui, pane, (22, 24, x)) for x in (14, 24)]
    qtbot.mousePress(pane, LEFT, pos=endpoints[0])
    qtbot.mouseMove(pane, endpoints[1])
    qtbot.mouseRelease(pane, LEFT, pos=endpoints[1])
    assert len(ui.session.result.history.edits) == 1
    painted = np.asarray(ui.session.result.labels) == 4
    ui.session.undo()
    ui.session.view("coronal")
    for x in range(14, 25):
        layer.paint((22, 24, x), 4)
    assert np.array_equal(painted, layer.data == 4)


def test_supervoxels_are_an_option_and_a_map(ui):
    ui.main.cluster.form["supervoxels"].value = 60
    ui.run_clustering()
    ui.select_choice(ui.main.result.view.top_map, ("supervoxels", None))
    ui.run_clustering()
    supervoxels = np.asarray(ui.viewer.layers["supervoxels"].data)
    assert np.array_equal(supervoxels, ui.session.result.supervoxels)
    assert 30 < supervoxels.max() < 120


def test_channels_layout_overlays_labels_on_each_channel(ui, panes, qtbot):
    ui.press_key("G")
    assert ui.session.layout() == "channels"
    assert (ui.session.channel, [p.title for p in panes.panes]) == ("t2", ["pd", "t1"])
    ui.press_key("C")
    assert (ui.session.channel, [p.title for p in panes.panes]) == ("pd", ["t1", "t2"])
    qtbot.wait(100)
    ui.session.center_on((22, 5, 5))
    ui.session.show_classes([1])
    labels = np.asarray(ui.session.result.labels)[22]
    visible_voxel, hidden_voxel = ((22, *np.argwhere(labels == k)[20]) for k in (1, 3))
    for pane in panes.panes:
        screenshot, layer = grab_pixels(pane), ui.viewer.layers[pane.title]
        a, b = (
            get_pane_position(ui, pane, visible_voxel),
            get_pane_position(ui, pane, hidden_voxel),
        )
        assert tuple(screenshot[a.y(), a.x()]) == parse_rgb(
            ui.session.result.model.classes[0].color
        )
        grey = np.interp(layer.data[hidden_voxel], layer.contrast_limits, (0, 255))
        assert np.abs(screenshot[b.y(), b.x()] - grey).max() <= 1.5
    ui.press_key("G")
    assert PanesDock.find_in(ui.viewer) is None


def test_outline_class_visibility_and_3d(ui):
    ui.viewer.layers["truth"].visible = False
    ui.click_button(ui.main.tissues.run_button)
    filled = count_class_pixels(ui)
    ui.press_key("O")
    assert 0 < count_class_pixels(ui)[3] < filled[3]
    ui.press_key("O")
    ui.session.show_classes([1, 3])
    subset_counts = count_class_pixels(ui)
    assert (subset_counts[1], subset_counts[3]) == (filled[1], filled[3])
    assert subset_counts[2] < 0.02 * filled[2]  # the letters at the edges have its hue
    ui.session.show_classes(None)
    ui.session.outline = True
    ui.session.view("3d")
    assert ui.session.display.visible_classes == [2, 3]
    assert not ui.main.review.classes.boxes[1].isChecked()
    solid = count_class_pixels(ui)
    assert solid[1] == 0 < solid[2]
    ui.session.view("axial")
    assert (ui.session.display.visible_classes, ui.session.layer().contour) == (
        [1, 2, 3],
        1,
    )


def test_typicality_has_colorbar_and_is_transparent_outside_mask(ui):
    ui.viewer.layers["truth"].visible = False
    ui.run_clustering()
    ui.session.only(None)
    background_screenshot = ui.viewer.screenshot(flash=False)
    ui.select_choice(ui.main.result.view.top_map, ("typicality", None))
    screenshot, labels = ui.viewer.screenshot(flash=False), ui.session.result.labels
    assert ui.session.layer("typicality").colorbar.visible
    z = ui.session.slice[1]
    for x, label in enumerate(np.asarray(labels[z, 24])):
        position = ui.get_canvas_position((z, 24, x))
        if 30 < position.x() < ui.canvas.width() - 90:
            is_unchanged = (
                screenshot[position.y(), position.x()]
                == background_screenshot[position.y(), position.x()]
            ).all()
            assert is_unchanged == (label == 0)


def test_mask_outline_and_checkerboard_layers(ui, head):
    ui.run_clustering()
    mask = ui.session.layer("mask")
    assert mask.contour == 1
    assert np.array_equal(mask.data, head.brain)
    ui.select_choice(ui.main.result.view.top_map, ("checkerboard", "t1"))
    board = np.asarray(ui.session.layer("checkerboard", "t1").data)
    first, second = (
        np.interp(x.data, x.contrast_limits, (0, 1)) for x in ui.viewer.layers[:2]
    )
    is_first, is_second = np.isclose(board, first), np.isclose(board, second)
    assert (is_first | is_second).all()
    assert 0.4 < is_first[head.brain].mean() < 0.6


def test_run_raises_labels_layer_to_top(ui):
    ui.run_clustering()
    ui.session.only("typicality")
    mask = ui.session.sketch(ui.session.volume, "mask")
    mask.data[10:30, 10:30, 10:30] = 1
    ui.main.inputs.mask.value = mask
    ui.run_clustering()
    assert ui.viewer.layers[-1] is ui.session.layer()
    assert ui.session.layer().visible
    assert not mask.visible


def test_slider_steps_follow_result_on_mixed_grids(ui, head, tmp_path):
    affine = head.volume.grid.affine @ nib.affines.from_matvec(
        np.diag([1, 1, 0.5]), [0, 0, -7]
    )
    fine = np.ones((40, 48, 100), np.float32)
    path = save_nifti(tmp_path / "fine.nii", fine, affine)
    channels, mask = ui.main.inputs.layers, ui.main.inputs.mask.value
    ui.viewer.open(path, plugin="napari-mrclust")
    ui.main.inputs.layers, ui.main.inputs.mask.value = channels, mask
    ui.run_clustering()
    ui.session.layer("residual")
    ui.viewer.dims.set_current_step(0, 17)
    assert (ui.session.slice, ui.viewer.dims.nsteps[0]) == ((0, 17), 40)
    ui.viewer.layers.move(ui.viewer.layers.index("fine"), len(ui.viewer.layers))
    assert ui.viewer.dims.nsteps[0] == 100
    for visible, steps in ((False, 40), (True, 100)):
        ui.viewer.layers["fine"].visible = visible
        assert ui.viewer.dims.nsteps[0] == steps


def test_the_window_stays_on_screen_and_the_brain_fills_the_canvas(
    plugin_viewer, head, qtbot
):
    plugin_viewer.window.set_geometry(1250, 700, 600, 450)
    mr.show(mr.cluster(head.volume, mask=head.brain), plugin_viewer)
    window = open_dock(plugin_viewer, "Cluster").window()
    screen_area = window.screen().availableGeometry()
    qtbot.waitUntil(lambda: screen_area.contains(window.frameGeometry()))
    assert window.minimumSizeHint().width() <= 1366
    qtbot.wait(300)
    spans = [
        head.brain.any(axis=(0, a)).sum() * head.volume.spacing[3 - a] for a in (2, 1)
    ]
    camera, canvas = plugin_viewer.scene.camera, plugin_viewer.canvas
    assert 0.7 < (np.multiply(spans, camera.zoom) / canvas.size).max() < 1


def test_metrics_dock_is_tabified_on_short_screen(
    plugin_viewer, head, qtbot, monkeypatch
):
    monkeypatch.setattr(metrics_dock, "_MIN_SCREEN_HEIGHT_PX", 10_000)
    session = mr.show(mr.cluster(head.volume), plugin_viewer)
    main, metrics = (open_dock(plugin_viewer, name) for name in ("Cluster", "Metrics"))
    for layout in ("single", "planes", "single"):
        session.layout(layout)
        qtbot.wait(200)
        qtbot.waitUntil(
            lambda: (
                main.width() <= main.sizeHint().width()
                and not main.visibleRegion().isEmpty()
            )
        )
        assert main.main_window.tabifiedDockWidgets(main.dock_widget) == [
            metrics.dock_widget
        ]
    assert main.main_window.minimumSizeHint().height() < 720


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["t1", "t1ce"], ["t1", "t1ce"]),
        (["sub-01_ses-pre_T1w", "sub-01_ses-pre_T2w"], ["…T1w", "…T2w"]),
        (["p7_t1_brain_aligned", "p7_flair_brain_aligned"], ["p7_t1_…", "p7_flair_…"]),
        (["t2_tse", "ep2d_diff_ADC", "ep2d_diff_B"], ["t2_tse", "…ADC", "…B"]),
        (
            ["sub-01_t1_w", "sub-01_t2_w", "sub-02_t1_w"],
            ["…01_t1_…", "…01_t2_…", "…02_t1_…"],
        ),
        (["a_long_series_name", "a_long_series_name [1]"], ["…name", "…name [1]"]),
    ],
)
def test_shortened_names_remain_distinct(names, expected):
    assert shorten_names(names) == expected
