"""Show where k-means and GKPFCM disagree. Shift+X then flips between them."""

import napari

import napari_mrclust as mr

phantom = mr.make_phantom((72, 88, 72), channels=("PD", "T1", "T2"))
viewer = napari.Viewer()
for method in (mr.KMeans(n_clusters=3), mr.GKPFCM(n_clusters=3)):
    session = mr.show(mr.cluster(phantom.volume, method, mask=phantom.brain), viewer)

differences = session.differences()
print(f"{differences.data.sum().compute():,} voxels differ")

if __name__ == "__main__":
    napari.run()
