"""The floor of a command: import nibabel and numba, and load one cached kernel."""

import nibabel  # noqa: F401
import numba
import numpy as np

numba.njit(cache=True)(lambda x: x[0])(np.ones(1))
