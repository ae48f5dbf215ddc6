"""The packaged atlas, and its registration to scans that are synthesized from it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import napari_mrclust as mr
from napari_mrclust.brain import atlas
from napari_mrclust.brain.atlas_fit import AtlasFit
from napari_mrclust.model import maps
from napari_mrclust.model.pyramid import get_pyramid_levels
from napari_mrclust.model.tissue_rule import PALE, WHITE
from napari_mrclust.spatial.registration import transform_points

SHAPE, SPACING_MM = (64, 76, 64), 3.0
T1_INTENSITIES = [25, 60, 100, 95, 3, 15, 55, 130]
"""CSF, grey, white, pale; air, bone, muscle, fat."""


def make_atlas_scan(intensities=T1_INTENSITIES, degrees=(0, 0, 0), size=1.1):
    """Return a warped, rotated scan of the atlas, its MNI coordinates and classes."""
    indices = np.indices(SHAPE).reshape(3, -1)
    matrix = (
        size
        * SPACING_MM
        * Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    )
    affine = np.c_[matrix, atlas.BRAIN_CENTER - matrix @ np.divide(SHAPE, 2)]
    coordinates = transform_points(affine, indices)
    coordinates += 2.5 * np.sin(coordinates[[1, 2, 0]] / 25)
    fractions = atlas.load_class_priors("fine").interpolate_at(coordinates) ** 3
    fractions[4] += 1e-6
    fractions /= fractions.sum(axis=0)
    values = intensities @ fractions + np.random.default_rng(0).normal(
        0, 3, fractions.shape[1]
    )
    volume = mr.Volume.from_arrays(
        {"scan": np.abs(values).reshape(SHAPE)}, [SPACING_MM] * 3
    )
    oriented_grid = replace(volume.grid, orientation=np.array([[0, 1], [1, 1], [2, 1]]))
    return (
        replace(volume, grid=oriented_grid),
        coordinates,
        fractions.argmax(axis=0).reshape(SHAPE),
    )


@pytest.fixture(scope="module")
def upright():
    volume, coordinates, classes = make_atlas_scan()
    return mr.segment_tissues(volume), coordinates, classes


def test_the_atlas_is_small_licensed_and_symmetric():
    assert atlas.ATLAS_PATH.stat().st_size < 6e6
    assert "McGill" in atlas.ATLAS_PATH.with_name("COPYING").read_text()
    values = atlas.load_class_priors("fine").values.astype(int)
    assert np.abs(values - values[:, :, ::-1]).max() <= 1
    assert np.abs(values[1:-1, 1:-1, 1:-1].sum(axis=-1) - 255).max() <= 4


@pytest.mark.parametrize(
    ("xyz", "tissue", "name", "side"),
    [
        ((-11, -18, 8), 1, "Thalamus", "left"),
        ((25, 4, 1), 1, "Putamen", "right"),
        ((-12, 12, 10), 1, "Caudate", "left"),
        ((-30, -66, -36), 1, "Cerebellum grey matter", "left"),
        ((54, -10, -18), 1, "Temporal lobe grey matter", "right"),
        ((-20, 34, 14), 2, "Frontal lobe white matter", "left"),
        ((0, -26, -32), 2, "Brainstem", ""),
        ((7, 6, 16), 0, "Lateral ventricle", "right"),
    ],
)
def test_structures_lie_at_their_mni_coordinates(xyz, tissue, name, side):
    index = np.subtract(xyz[::-1], atlas.ORIGIN).astype(int)
    structure = atlas.STRUCTURES[atlas.load_structure_maps()[tissue][tuple(index)] - 1]
    assert (structure.name, structure.side) == (name, side)


@pytest.mark.parametrize(
    "head",
    [{}, {"degrees": (8, -10, 30)}, {"size": 1.6}, {"degrees": (90, 0, 180)}],
    ids=str,
)
def test_registration_recovers_mni_coordinates(head):
    volume, coordinates, classes = make_atlas_scan(**head)
    fit = mr.cluster(volume, mask="brain").segmentation.scan.find_estimate(AtlasFit)
    brain = classes.ravel() < 4
    estimated = fit.to_mni(np.indices(SHAPE).reshape(3, -1)[:, brain])
    assert np.linalg.norm(estimated - coordinates[:, brain], axis=0).mean() < 1.5
    assert fit.sided == (head != {"degrees": (90, 0, 180)})


def test_pale_nuclei_are_grey_matter_in_every_map(upright):
    result, _, classes = upright
    pale = classes == PALE
    assert (np.asarray(result.labels)[pale] == 2).mean() > 0.85
    assert np.median(np.asarray(result.fractions[1])[pale]) > 0.9
    assert np.median(np.asarray(result.membership[1])[pale]) > 0.9
    assert (np.asarray(result.labels)[classes == WHITE] == 3).mean() > 0.93


def test_structures_partition_tissues_by_hemisphere(upright):
    result, coordinates, _ = upright
    table, structure_map = result.structures, np.asarray(result.structure_labels)
    labels = np.asarray(result.labels)
    assert structure_map[labels > 1].all()
    assert not structure_map[labels == 0].any()
    assert np.allclose(
        table.mL, np.bincount(structure_map.ravel())[table.label] * SPACING_MM**3 / 1000
    )
    left = np.isin(structure_map.ravel(), table.label[table.side == "left"])
    assert (coordinates[2, left] < 1).mean() > 0.99
    assert np.array_equal(result.structure_labels[:, 30], structure_map[:, 30])


def test_array_input_has_no_hemispheres():
    volume = mr.Volume.from_arrays(make_atlas_scan()[0]["scan"].T, [SPACING_MM] * 3)
    result = mr.segment_tissues(volume)
    assert set(result.structures.side) == {""}
    assert set(np.unique(np.asarray(result.structure_labels))) == {
        0,
        *result.structures.label,
    }


def test_structures_follow_edits_and_reopen_without_the_scan(upright, tmp_path):
    result = upright[0]
    left = np.asarray(result.structure_labels) == result.structures.label[0]
    edited = result.with_labels(np.where(left, 1, np.asarray(result.labels)))
    assert edited.structures.mL[0] == 0 < result.structures.mL[0]
    reopened = mr.load_result(edited.save(tmp_path / "out"))
    assert reopened.structures.equals(edited.structures)
    assert reopened.quality == result.quality
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names >= {"structures.csv", "structure_labels.nii.gz", "mask.nii.gz"}


def test_a_clustering_has_no_structures(head):
    with pytest.raises(mr.InputError, match="segment_tissues"):
        _ = mr.cluster(head.volume).structures


def test_neonatal_contrast_does_not_swap_tissues():
    volume, _, classes = make_atlas_scan([20, 90, 60, 70, 3, 15, 55, 130], size=1.5)
    result = mr.segment_tissues(volume, contrasts="t1")
    assert (np.asarray(result.labels)[classes == WHITE] == 3).mean() > 0.9
    assert "not T1" in result.notes[0]


def test_unknown_orientation_has_no_hemispheres():
    volume = make_atlas_scan()[0]
    unoriented = replace(volume, grid=replace(volume.grid, assumed_position=True))
    assert set(mr.segment_tissues(unoriented).structures.side) == {""}


def test_atlas_fit_applies_to_pyramid_levels():
    volume = make_atlas_scan()[0]
    small = np.asarray(volume["scan"])[1::3, 1::3, 1::3]
    volume = replace(volume, pyramid={"scan": [small]})
    result = mr.segment_tissues(volume)
    (level,) = get_pyramid_levels(result.segmentation)
    labels = np.asarray(maps.make_label_map(level))
    expected = np.asarray(result.labels)[1::3, 1::3, 1::3]
    assert (labels == expected)[expected > 0].mean() > 0.85
    fits = [
        segmentation.scan.find_estimate(AtlasFit)
        for segmentation in (level, result.segmentation)
    ]
    centers = [
        (np.c_[list(segmentation.shape)] - 1) / 2
        for segmentation in (level, result.segmentation)
    ]
    assert np.allclose(
        *(f.to_mni(m) for f, m in zip(fits, centers, strict=True)), atol=0.01
    )
