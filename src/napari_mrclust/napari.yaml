name: napari-mrclust
display_name: MR Clustering
visibility: public
categories: [Segmentation, Image Processing, Measurement, IO]
contributions:
  commands:
    - id: napari-mrclust.cluster
      title: Cluster MR volumes
      python_name: napari_mrclust.gui.run.cluster_dock:ClusterDock
    - id: napari-mrclust.metrics
      title: Clustering metrics
      python_name: napari_mrclust.gui.review.metrics_dock:MetricsDock
    - id: napari-mrclust.read
      title: Open MR images or a saved result
      python_name: napari_mrclust.viewer.reader:get_reader
    - id: napari-mrclust.write_labels
      title: Save labels on their scan's grid
      python_name: napari_mrclust.viewer.writer:write_labels
    - id: napari-mrclust.write_image
      title: Save an image on its scan's grid
      python_name: napari_mrclust.viewer.writer:write_map
    - id: napari-mrclust.phantom
      title: Head phantom
      python_name: napari_mrclust.viewer.samples:head
    - id: napari-mrclust.phantom_tumour
      title: Head phantom with a tumour
      python_name: napari_mrclust.viewer.samples:head_with_tumour
    - id: napari-mrclust.phantom_large
      title: Large lazy head phantom
      python_name: napari_mrclust.viewer.samples:large_head
  widgets:
    - command: napari-mrclust.cluster
      display_name: Cluster
    - command: napari-mrclust.metrics
      display_name: Metrics
      default_dock_area: bottom
  menus:
    napari/layers/segment:
      - command: napari-mrclust.cluster
    napari/layers/measure:
      - command: napari-mrclust.metrics
  readers:
    - command: napari-mrclust.read
      accepts_directories: true
      # napari asks which reader to use if two match, so TIFF and pictures are left
      # to its own. It matches directories, such as Zarr, without any pattern.
      filename_patterns:
        ["*.nii.gz", "*.nii", "*.hdr.gz", "*.hdr", "*.img.gz", "*.img", "*.mgh.gz",
         "*.mgz", "*.mgh", "*.mnc.gz", "*.mnc", "*.head", "*.brik.gz", "*.brik.bz2",
         "*.brik", "*.par", "*.rec", "*.nrrd", "*.nhdr", "*.mha", "*.mhd", "*.dcm",
         "*.dicom", "*.ima",
         # DICOM as scanners name it: with no suffix, or a numeric one.
         "*.[0-9]", "*.[0-9][0-9]", "*.[0-9][0-9][0-9]", "*.[0-9][0-9][0-9][0-9]",
         "*.[0-9][0-9][0-9][0-9][0-9]", "*.[0-9][0-9][0-9][0-9][0-9][0-9]",
         "*.[0-9][0-9][0-9][0-9][0-9][0-9][0-9]",
         "[!.]", "[!.][!.]", "[!.][!.][!.]", "[!.][!.][!.][!.]",
         "[!.][!.][!.][!.][!.]", "[!.][!.][!.][!.][!.][!.]", "[!.][!.][!.][!.][!.][!.][!.]",
         "*[!./][!./][!./][!./][!./][!./][!./][!./]"]
  writers:
    - command: napari-mrclust.write_labels
      display_name: MR labels
      layer_types: [labels]
      filename_extensions: [.nii.gz, .nii, .nrrd, .ome.zarr]
    - command: napari-mrclust.write_image
      display_name: MR image
      layer_types: [image]
      filename_extensions: [.nii.gz, .nii, .nrrd, .ome.zarr]
  sample_data:
    - command: napari-mrclust.phantom
      key: head
      display_name: Head phantom
    - command: napari-mrclust.phantom_tumour
      key: tumour
      display_name: Head phantom with a tumour and shading
    - command: napari-mrclust.phantom_large
      key: large
      display_name: Large lazy head phantom
