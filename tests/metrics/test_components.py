import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist
from skimage import measure

from napari_mrclust.core.grid import Grid
from napari_mrclust.engine import tiles
from napari_mrclust.metrics import components
from napari_mrclust.metrics.components import find_components

AFFINE = np.array(
    [[0.8, 0.2, 0, -30], [-0.1, 1.1, 0.4, 12], [0, -0.2, 3, 5], [0, 0, 0, 1.0]]
)


def make_random_labels(seed, shape):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0, 1.5))
    edges = np.quantile(field, np.sort(rng.uniform(size=3)))
    return np.array([2, 0, 7, 3], np.uint8)[np.digitize(field, edges)]


def compute_mesh_diameter(region):
    vertices = measure.marching_cubes(np.pad(region, 1).astype(float), 0.5)[0]
    return pdist(vertices[:, ::-1].astype(float) @ AFFINE[:3, :3].T).max()


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.tuples(*[st.integers(1, 11)] * 3),
    st.tuples(*[st.integers(2, 11)] * 3),
    st.sampled_from([None, [7], [2, 3]]),
)
def test_components_match_scikit_image_for_any_chunking(seed, shape, chunks, of):
    labels, other = make_random_labels(seed, shape), make_random_labels(seed + 1, shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_VALUES", 3 * int(np.prod(chunks)))
        patch.setattr(components, "_MAX_CACHED_HULL_VERTICES", 10**6 * (seed % 2))
        actual = find_components(da.from_array(labels, chunks), Grid(shape, AFFINE), of)
        sums, counts = actual.sum_maps(other)[0], actual.count_labels(other, 8)
        columns = actual.get_columns()
        painted = np.zeros(shape, int)
        flat_indices, component_indices = actual.get_flat_indices()
        painted.put(flat_indices, component_indices + 1)
    groups = labels if of is None else np.isin(labels, of).astype(int)
    numbered = measure.label(groups, connectivity=3)
    expected = sorted(
        measure.regionprops(numbered), key=lambda region_props: -region_props.area
    )
    assert list(actual.voxels) == [region_props.area for region_props in expected]
    for i, region_props in enumerate(expected):
        component_mask = numbered == region_props.label
        assert component_mask[tuple(actual.interior_voxel[i])]
        assert np.array_equal(painted == i + 1, component_mask)
        assert actual.label[i] == groups[component_mask][0]
        assert tuple(actual.bounds[i].T.ravel()) == region_props.bbox
        position = AFFINE @ [*region_props.centroid[::-1], 1]
        assert [columns[f"{a} mm"][i] for a in "xyz"] == pytest.approx(position[:3])
        assert columns["diameter mm"][i] == pytest.approx(
            compute_mesh_diameter(region_props.image)
        )
        assert sums[i] == other[component_mask].sum()
        assert np.array_equal(
            counts[i], np.bincount(other[component_mask], minlength=8)
        )


def test_box_diameter_matches_scikit_image_feret_diameter():
    box = np.pad(np.ones((6, 20, 11), bool), 2)
    actual = find_components(box, Grid.from_spacing(box.shape, (2.5, 1, 1)))
    (region_props,) = measure.regionprops(box.astype(int), spacing=(2.5, 1, 1))
    assert actual.compute_diameters() == pytest.approx(
        [region_props.feret_diameter_max]
    )
    assert actual.get_columns()["mL"] == pytest.approx([region_props.area / 1000])


def test_empty_map_and_component_subset():
    labels = np.zeros((3, 4, 9), np.uint16)
    grid = Grid.from_spacing(labels.shape)
    assert not len(find_components(labels, grid).get_columns()["diameter mm"])
    labels[1, 1, :4], labels[1, 1, 6:8] = 300, 300
    small = find_components(labels, grid).take([1])
    assert (small.compute_diameters(), small.sum_maps(labels)) == (2, 600)
    assert np.transpose(
        np.unravel_index(small.get_flat_indices()[0], small.grid.shape)
    ).tolist() == [[1, 1, 6], [1, 1, 7]]
