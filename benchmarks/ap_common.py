"""The reference cells of the action-potential benchmarks, which CVODES solved."""

import numpy as np
import xarray as xr

from benchmarks import SHARED_DATA

DATA = SHARED_DATA / "crn"


def load_cells(*names: str) -> tuple[np.ndarray, xr.DataArray]:
    """Load and concatenate the reference sets `names`: "reference", "train" or "test".

    Returns:
        The scale factors over (cell, parameter), and the traces in mV over (cell, time).
    """
    archives = [dict(np.load(DATA / f"crn_{name}.npz")) for name in names]
    scales = np.vstack([archive["scales"] for archive in archives])
    traces = np.vstack([archive["V"] for archive in archives])
    return scales, xr.DataArray(traces, dims=("cell", "time"), coords={"time": archives[0]["t"]})
