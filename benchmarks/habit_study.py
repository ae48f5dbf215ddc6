"""HABIT's side of habitats.py: STUDY OUTPUT SUPERVOXELS CLASSES RESTARTS.

STUDY is in HABIT's own layout. SUPERVOXELS is 0 for voxels, and CLASSES may be "auto".
"""

import sys
from dataclasses import replace

from habit.contracts import cohort_from_directory
from habit.recipes import direct_pooling_habitat, two_step_habitat
from habit.spec import Spec

study, output, supervoxels, classes, restarts = sys.argv[1:]
modalities = ["t1", "t2", "flair", "t1ce"]
options = {
    "modalities": modalities,
    "roi": "t1",
    "n_habitats": classes if classes == "auto" else int(classes),
    "habitat_features": ["volume", "ith_score", "msi"],
    "random_seed": 0,
}
if int(supervoxels):
    pipeline = two_step_habitat(
        n_supervoxels=int(supervoxels), supervoxel_algorithm="slic", **options
    )
else:
    pipeline = direct_pooling_habitat(**options)
fitter = pipeline.spec.habitat_model_fitter
fitter = Spec(
    fitter.name, {**fitter.params, "n_init": int(restarts), "max_habitats": 8}
)
pipeline.spec = replace(
    pipeline.spec,
    habitat_model_fitter=fitter,
    voxel_feature_preprocessors=(Spec("zscore"),),
)
result = pipeline.fit_predict(
    cohort_from_directory(study, modalities=modalities, roi="t1")
)
result.save(output, table_format="csv", map_format="nii.gz", write_units_table=False)
