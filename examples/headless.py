"""Over-cluster, merge, edit and save through a viewer that has no window."""

from napari.components import ViewerModel

import napari_mrclust as mr

phantom = mr.make_phantom((72, 88, 72), channels=("T1", "T2"))
result = mr.cluster(phantom.volume, mr.KMeans(n_clusters=5), mask=phantom.brain)
while len(result.centers) > 3:
    result = result.merge(result.suggest_merges()[0])

session = mr.show(result, ViewerModel())
session.edit().data[:5] = 0  # trim the brainstem
print(session.result.classes[["label", "mL"]])
print("Saved in", session.result.save("headless-result", overwrite=True))
