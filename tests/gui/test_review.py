"""Findings, edits and the sensitivity slider, by clicks and keys in a real viewer."""

import csv
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti
from qtpy.QtCore import QPointF, Qt
from scipy.ndimage import distance_transform_edt

import napari_mrclust as mr

LEFT = Qt.MouseButton.LeftButton
CONTROL = Qt.KeyboardModifier.ControlModifier
SHIFT = Qt.KeyboardModifier.ShiftModifier


def get_labels(ui):
    return np.asarray(ui.session.result.labels)


def drag_mouse(qtbot, widget, positions):
    qtbot.mousePress(widget, LEFT, pos=positions[0])
    for position in positions[1:]:
        qtbot.wait(30)
        qtbot.mouseMove(widget, position)
    qtbot.wait(30)
    qtbot.mouseRelease(widget, LEFT, pos=positions[-1])


def click_row(qtbot, table, row):
    position = table.visualRect(table.model().index(row, 1)).center()
    qtbot.mouseClick(table.viewport(), LEFT, pos=position)


@pytest.fixture
def lesions(ui, head):
    """The centres of three boxes of class 4, in a result shown in the Review tab."""
    ui.run_clustering()
    result, centers = ui.session.result, [(24, 30, 13), (20, 16, 25), (27, 22, 24)]
    ui.tissue_labels = get_labels(ui)
    for center, extents in zip(centers, [(3, 3, 3), (1, 3, 3), (1, 1, 3)], strict=True):
        cube = np.argwhere(np.ones(extents)) - np.array(extents) // 2 + center
        result = result.paint(cube, 4)
    ui.session.show(result)
    ui.main.open_tab("review")
    ui.wait_until(lambda: len(ui.session.review.findings) == 3)
    return centers


def test_findings_are_visited_and_judged(ui, lesions, qtbot, tmp_path):
    session, findings = ui.session, ui.main.review.findings
    click_row(qtbot, findings.table, 1)
    assert np.abs(np.subtract(session.crosshair, lesions[1])).max() <= 1
    assert session.display.visible_classes == [4]
    ui.press_key("K")
    findings.note.value = "a vessel"
    for letter in "RAR":  # faster than the edits are applied
        ui.press_key(letter)
    ui.wait_until_idle()
    findings_table = session.result.findings()
    assert list(findings_table["verdict"]) == ["rejected", "accepted", "rejected"]
    assert list(findings_table["note"]) == ["a vessel", "", ""]
    assert (get_labels(ui) == 4).sum() == 9
    assert np.array_equal(get_labels(ui)[22:], ui.tissue_labels[22:])
    ui.press_key("A")
    ui.press_key("Z", CONTROL)  # queued behind the verdict, which it undoes
    ui.wait_until_idle()
    assert list(session.result.findings()["verdict"]) == list(findings_table["verdict"])
    ui.press_key("Z", CONTROL)
    ui.wait_until(lambda: findings.table.columns["verdict"][2] == "")
    assert (get_labels(ui) == 4).sum() == 12
    session.visit(0)
    session.judge("accepted")
    assert (get_labels(ui) == 4).sum() == 39
    reopened = mr.load_result(session.save(tmp_path / "out"))
    assert list(reopened.findings()["verdict"][:2]) == ["accepted", "accepted"]


def test_anomaly_is_listed_and_highlighted(ui, head):
    depth = distance_transform_edt(head.truth == 3)
    anomaly_voxel = np.unravel_index(depth.argmax(), depth.shape)
    t2 = head.volume["T2"].astype(np.float32)
    t2[tuple(slice(i - 1, i + 2) for i in anomaly_voxel)] *= 4
    volume = replace(head.volume, channels={**head.volume.channels, "T2": t2})
    ui.viewer.layers.clear()
    ui.session.show(mr.cluster(volume, "fcm", mask=head.brain))
    ui.press_key("J")
    ui.wait_until(lambda: ui.session.review.current)
    assert np.abs(np.subtract(ui.session.crosshair, anomaly_voxel)).max() <= 1
    screenshot = ui.viewer.screenshot(flash=False)[..., :3].astype(int)
    position = ui.get_canvas_position(ui.session.crosshair)
    red, _, blue = screenshot[position.y(), position.x()]
    assert red > 200 > blue
    assert (np.ptp(screenshot, axis=-1) > 30).mean() < 0.1


def test_each_stroke_is_one_undo_step(ui, qtbot):
    ui.run_clustering()
    tools, session = ui.main.review.tools, ui.session
    ui.main.open_tab("review")
    ui.click_button(tools.buttons["Paint"])
    tools.form["brush"].value = 1
    session.go_to(22)
    states, layer = [get_labels(ui)], session.runs.editor.layer
    for y in (18, 24, 30):
        drag_mouse(
            qtbot, ui.canvas, [ui.get_canvas_position((22, y, x)) for x in (12, 16, 20)]
        )
        states.append(get_labels(ui))
        assert (states[-1][22, y, 12:21] == 4).all()
    assert len(session.result.history.edits) == 3
    for modifiers, state in [(CONTROL, 2), (CONTROL, 1), (CONTROL | SHIFT, 2)]:
        ui.press_key("Z", modifiers)
        assert np.array_equal(get_labels(ui), states[state])
        assert np.array_equal(layer.data, states[state])
    ui.click_button(ui.main.result.redo_button)
    session.update(session.result.merge([1, 2]))
    ui.click_button(ui.main.result.undo_button)
    assert np.array_equal(get_labels(ui), states[3])
    namespace = {}
    exec(session.result.script(), namespace)
    assert np.array_equal(namespace["result"].labels, states[3])


def test_eraser_restores_underlying_tissue(ui, lesions, qtbot):
    tools = ui.main.review.tools
    ui.click_button(tools.buttons["Erase"])
    tools.form["brush"].value = 7
    ui.session.center_on(lesions[1])
    for _ in range(2):
        qtbot.mouseClick(ui.canvas, LEFT, pos=ui.get_canvas_position(lesions[1]))
        assert np.array_equal(get_labels(ui)[20], ui.tissue_labels[20])
        assert np.array_equal(
            ui.session.runs.editor.layer.data[20], ui.tissue_labels[20]
        )
    assert "show it alone" in ui.main.activity.status.text()
    ui.click_button(tools.buttons["Paint"])
    tools.label.value = 0
    qtbot.mouseClick(ui.canvas, LEFT, pos=ui.get_canvas_position(lesions[1]))
    assert get_labels(ui)[lesions[1]] == 0


def test_grow_remove_and_islands_tools(ui, lesions, qtbot):
    tools, session, before = ui.main.review.tools, ui.session, ui.session.result

    def click_with_tool(tool, voxel):
        ui.click_button(tools.buttons[tool])
        session.center_on(voxel)
        qtbot.mouseClick(ui.canvas, LEFT, pos=ui.get_canvas_position(voxel))
        ui.wait_until_idle()

    click_with_tool("Remove", lesions[0])
    assert (get_labels(ui) == 4).sum() == 12
    assert [c.name for c in tools.form if c.visible] == []
    ui.click_button(tools.buttons["Islands"])
    ui.main.review.classes.boxes[1].click()
    assert session.display.visible_classes == [2, 3, 4]
    session.isolate(4)
    tools.form["ml"].value = 5 * session.volume.grid.voxel_ml
    ui.click_button(tools.form["drop"])
    assert (get_labels(ui) == 4).sum() == 9
    seed = tuple(np.argwhere(ui.tissue_labels[20] == 1)[30].tolist())
    expected = session.result.grow((20, *seed), 4)
    click_with_tool("Grow", (20, *seed))
    assert np.array_equal(get_labels(ui), expected.labels)
    assert (get_labels(ui) == 4).sum() > 9
    for _ in range(3):
        session.undo()
    assert np.array_equal(get_labels(ui), before.labels)


def test_lasso_previews_voxels_and_creates_class(ui, head, qtbot):
    ui.run_clustering()
    features = ui.metrics.features
    ui.metrics.tabs.setCurrentWidget(features.native)
    ui.wait_until(features.plot.listDataItems)
    qtbot.wait(100)
    plot, (x, y) = features.plot, ui.session.result.centers[1, 1:]
    square = [(0.8, 0.8), (1.2, 0.8), (1.2, 1.2), (0.8, 1.2)]
    corners = [
        plot.getViewBox().mapViewToScene(QPointF(x * a, y * b)) for a, b in square
    ]
    drag_mouse(qtbot, plot.viewport(), [plot.mapFromScene(c) for c in corners])
    ui.wait_until(features.make_button.native.isVisible)
    qtbot.wait(100)
    preview_mask = np.asarray(ui.viewer.layers["lasso"].data) > 0
    relative_distances = np.maximum(
        abs(head.volume["T1"] / x - 1), abs(head.volume["T2"] / y - 1)
    )
    assert preview_mask[head.brain & (relative_distances < 0.15)].all()
    assert not preview_mask[relative_distances > 0.25].any()
    ui.click_button(features.make_button)
    assert "lasso" not in ui.viewer.layers
    assert np.array_equal(get_labels(ui) == 4, preview_mask)


def test_measures_use_extra_images_and_mask_labels(ui, head, tmp_path):
    channels = ui.main.inputs.layers
    ui.main.inputs.layers = channels[1:]
    ui.main.inputs.mask.value = ui.viewer.layers["truth"]
    ui.main.inputs.mask_labels.value = "2, 3"
    ui.run_clustering()
    labels, tab = get_labels(ui), ui.metrics.measures
    assert np.array_equal(labels > 0, np.isin(head.truth, (2, 3)))
    ui.metrics.tabs.setCurrentWidget(tab.native)
    tab.images.layers = channels
    ui.wait_until_idle()
    means = [head.volume["PD"][labels == k].mean() for k in (1, 2, 3)]
    assert np.allclose(tab.table.columns["mean pd"], means)
    ui.main.result.save_result(tmp_path / "out")
    ui.wait_until_idle()
    assert "mean pd" in (tmp_path / "out/measures.csv").read_text()
    tab.kind.value = 2
    ui.metrics.export_table(tmp_path / "parts.csv", "measures")
    ui.wait_until_idle()
    rows = csv.DictReader((tmp_path / "parts.csv").read_text().splitlines())
    assert sum(int(row["voxels"]) for row in rows) == (labels == 2).sum()


def test_registered_channel_has_aligned_layer_and_checkerboards(ui, tmp_path):
    volume = mr.make_phantom((72, 88, 72), channels=("T1", "T2")).volume
    shifted = nib.affines.from_matvec(np.eye(3), [6, 0, 0]) @ volume.grid.affine
    paths = [
        save_nifti(tmp_path / f"{name}.nii", np.asarray(volume[name]).T, affine)
        for name, affine in (("T1", volume.grid.affine), ("T2", shifted))
    ]
    layers, session = ui.viewer.layers, ui.session
    layers.clear()
    originals = ui.viewer.open(paths, plugin="napari-mrclust")
    ui.click_button(ui.main.tissues.run_button)
    result = session.result
    assert [x.name for x in layers if x.visible] == ["T1", "T2 (aligned)", "labels"]
    assert (session.channel, ui.main.inputs.layers) == ("T2", originals)
    inside = np.asarray(result.labels) > 0
    errors = [
        np.nanmean(np.abs(np.asarray(session.layer(kind, "T2").data) - truth)[inside])
        for truth in [make_checkerboard(volume, originals)]
        for kind in ("checkerboard", "unaligned")
    ]
    assert errors[0] < 0.5 * errors[1]
    session.only("structure_labels")
    assert "Thalamus left" in list(session.layer("structure_labels").features["name"])
    session.show(mr.cluster(originals, align=False))
    assert "T2 (aligned)" not in layers
    assert originals[1].visible
    layers.clear()
    ui.viewer.open(result.save(tmp_path / "out"), plugin="napari-mrclust")
    assert [x.name for x in layers if x.visible] == ["T1", "T2 (aligned)", "labels"]


@pytest.mark.parametrize("kind", ["picture", "4D", "pyramid", "sources gone"])
def test_review_supports_uncommon_result_types(ui, head, tmp_path, qtbot, kind):
    viewer, session = ui.viewer, ui.session
    viewer.layers.clear()
    if kind == "sources gone":
        path = save_nifti(tmp_path / "t1.nii", head.volume["T1"].T)
        mr.cluster(path).save(tmp_path / "out")
        path.unlink()
        viewer.open(tmp_path / "out", plugin="napari-mrclust")
    else:
        t1 = np.asarray(head.volume["T1"])
        data = {
            "picture": t1[20],
            "4D": np.stack([t1, head.volume["T2"]]),
            "pyramid": [t1, t1[::2, ::2, ::2]],
        }
        viewer.add_image(data[kind])
        ui.main.inputs.mask.value = "auto"
        ui.run_clustering()
    ui.main.open_tab("review")
    ui.select_choice(ui.main.review.findings.kind, 2)
    ui.wait_until_idle()
    ui.press_key("J")
    assert get_labels(ui)[session.crosshair] == 2
    for layout in ("channels", "planes"):
        session.layout(layout)
        qtbot.wait(100)
    for map_choice in ui.main.result.view.top_map.choices[:7]:
        ui.select_choice(ui.main.result.view.top_map, map_choice)
        qtbot.wait(30)
    if kind != "sources gone":
        ui.click_button(ui.main.review.tools.buttons["Paint"])
        layer = session.runs.editor.layer
        layer.paint(session.crosshair[-layer.ndim :], 4)
        assert get_labels(ui)[session.crosshair] == 4
    viewer.layers.clear()
    qtbot.wait(100)


def make_checkerboard(volume, layers):
    extents = np.round(25 / np.array(volume.spacing))[:, None, None, None]
    is_odd_cell = (np.indices(volume.shape) // extents).sum(axis=0) % 2
    first, second = (
        np.interp(np.asarray(volume[x.name]), x.contrast_limits, (0, 1)) for x in layers
    )
    return np.where(is_odd_cell, second, first)


def test_reject_skips_judged_rows_and_never_restores(ui):
    ui.run_clustering()
    session, findings_list = ui.session, ui.main.review.findings
    result, voxels = session.result, [(20, y, 14) for y in (14, 18, 22, 26, 30)]
    for length, (z, y, x) in zip(range(5, 0, -1), voxels, strict=True):
        result = result.paint([(z, y, x + offset) for offset in range(length)], 4)
    for row, verdict in [(1, "rejected"), (2, "accepted"), (4, "rejected")]:
        result = result.judge(result.findings()["voxel"][row], verdict)
    session.show(result)
    ui.main.open_tab("review")
    ui.wait_until(lambda: len(session.review.findings) == 5)

    def count_lesion_voxels():
        ui.wait_until_idle()
        return np.count_nonzero(np.asarray(session.result.labels) == 4)

    session.visit(0)
    ui.press_key("R")
    assert session.review.findings.index(session.review.current) == 3
    for _ in range(3):
        ui.press_key("R")
        assert count_lesion_voxels() == 3
    assert len(session.result.history.edits) == len(result.history.edits) + 2

    session.visit(1)
    ui.click_button(findings_list.buttons["Reject"])
    assert count_lesion_voxels() == 3
    ui.click_button(findings_list.buttons["Restore"])
    assert count_lesion_voxels() == 7
    assert not findings_list.buttons["Restore"].enabled
    session.visit(2)
    ui.press_key("U")
    assert count_lesion_voxels() == 7
    verdicts = session.result.findings()["verdict"].fillna("").tolist()
    assert verdicts == ["rejected", "", "", "rejected", "rejected"]


def test_sensitivity_slider_changes_are_one_undo_step(ui):
    phantom = mr.make_phantom((48, 58, 48), lesion=True, channels=("T1", "FLAIR"))
    first = mr.segment_tissues(phantom.volume, pathology=True, sensitivity=0.4)
    mr.show(first, ui.viewer)
    slider = ui.main.tissues.sensitivity
    assert slider.value == 0.4
    for value in (0.7, 0.9):
        slider.value = value
        ui.wait_until(lambda value=value: ui.session.result.sensitivity == value)
    np.testing.assert_array_equal(
        ui.session.layer().data, first.with_sensitivity(0.9).labels
    )
    ui.session.undo()
    assert (ui.session.result.sensitivity, slider.value) == (0.4, 0.4)
    assert not ui.session.runs.can_undo
    ui.wait_until_idle()
