"""Cluster the phantom, flag its three worst coronal slices, and go on by hand."""

import napari

import napari_mrclust as mr

viewer = napari.Viewer()
*channels, _ = viewer.open_sample("napari-mrclust", "head")
result = mr.cluster(
    mr.from_layers(channels), mr.FuzzyCMeans(n_clusters=3), mask="brain"
)

session = mr.show(result, viewer)
session.view("coronal")
for rank in range(3):
    index = session.go_to_worst("rmse", rank)
    session.mark("flagged", f"RMSE rank {rank + 1}")
    print(f"Flagged coronal slice {index}")
session.only("residual")

if __name__ == "__main__":
    napari.run()
