"""Deferred values, such as the reference that a model computes only for `apply`."""

import pickle

import numpy as np

import napari_mrclust as mr
from napari_mrclust.core.records import Deferred, to_json


def test_deferred_is_computed_once_and_pickles_as_its_value():
    calls = []
    deferred = Deferred(lambda: calls.append(1) or 7)
    assert not calls
    assert pickle.loads(pickle.dumps(deferred)).value == deferred.value == 7
    assert calls == [1]


def make_box_mask(head):
    mask = np.zeros_like(head.brain)
    mask[17:24, 21:30, 13:22] = True
    return mask


def test_model_is_unchanged_when_input_arrays_are_overwritten(head):
    channels = [c.copy() for c in head.volume.channels.values()]
    mask = make_box_mask(head)
    expected = to_json(mr.cluster(channels, mask=mask).model)
    model = mr.cluster(channels, mask=mask).model
    assert not model.reference.is_computed
    for array in (*channels, mask):
        array[:] = 0
    assert model.reference.value.place == "outside"
    assert to_json(model) == expected


def test_result_saves_with_extreme_values_outside_mask(head, tmp_path):
    mask = make_box_mask(head)
    fill = np.random.default_rng(0).uniform(1e37, 3e38, mask.shape)
    channels = [np.where(mask, c, fill) for c in head.volume.channels.values()]
    mr.cluster(channels, mask=mask).save(tmp_path)
    assert mr.load_model(tmp_path).reference.value is None
