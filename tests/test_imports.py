import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

import napari_mrclust as mr


def test_no_import_cycles_at_run_time():
    """Imports inside functions count too."""
    graph = grimp.build_graph(
        "napari_mrclust", cache_dir=None, exclude_type_checking_imports=True
    )
    imports = {m: graph.find_modules_directly_imported_by(m) for m in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # or a CycleError
    assert order.index("napari_mrclust.core.volume") < order.index(
        "napari_mrclust.results.result"
    )


def test_every_method_is_exported():
    for method_class in mr.methods().values():
        assert getattr(mr, method_class.__name__) is method_class


def test_package_import_loads_no_heavy_library():
    code = "import sys, napari_mrclust; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"dask", "napari", "numba", "numpy", "qtpy"}.isdisjoint(modules)
