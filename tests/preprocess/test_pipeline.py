import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.preprocess.pipeline import MaskCache
from napari_mrclust.preprocess.stages import masking as masking
from napari_mrclust.workflows.cluster import run_clustering


@pytest.fixture(scope="module")
def guide():
    """What the stage in the contributing guide defines."""
    text = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"## Adding a stage.*?```python\n(.*?)```", text, re.S)
    names = {"__package__": "napari_mrclust.preprocess.stages", "__name__": __name__}
    exec(code, names)
    return names


def test_custom_stage_runs_in_apply_and_saves_its_estimate(guide, head_files, tmp_path):
    model = mr.cluster(head_files).model
    pipeline = model.pipeline.with_stages(guide["MeasureNoise"](channel=1))
    mr.apply(replace(model, pipeline=pipeline), head_files).save(tmp_path / "out")
    saved = mr.load_result(tmp_path / "out").segmentation.scan.find_estimate(
        guide["Noise"]
    )
    volume = mr.load(head_files)
    doubled = mr.Volume.from_arrays({n: 2.0 * volume[n] for n in volume.names})
    again = mr.apply(tmp_path / "out", doubled).segmentation.scan.find_estimate(
        guide["Noise"]
    )
    assert again.deviation == pytest.approx(2 * saved.deviation)
    assert saved.deviation > 0


def test_mask_cache_computes_the_mask_once(head, monkeypatch):
    searches, search = [], masking.compute_head_mask
    monkeypatch.setattr(
        masking, "compute_head_mask", lambda *a: searches.append(a) or search(*a)
    )
    options = {"mask": "head", "mask_cache": MaskCache()}
    run_clustering(head.volume, "fcm", bias_correction=True, **options)
    second = run_clustering(head.volume, "kmeans", **options)
    assert len(searches) == 1
    alone = mr.cluster(head.volume, mask="head")
    assert np.array_equal(second.labels, alone.labels)
    assert (second.notes, second.history) == (alone.notes, alone.history)


def test_prior_maps_are_saved_and_reloaded(head, head_files, tmp_path):
    priors = [(head.truth == k) + 0.1 for k in (1, 2, 3)]
    result = mr.cluster(head_files, mr.GaussianMixture(n_clusters=3), priors=priors)
    out = result.save(tmp_path / "out")
    assert len(list((out / "priors").iterdir())) == 3
    assert np.allclose(mr.load_result(out).membership, result.membership, atol=1e-5)
