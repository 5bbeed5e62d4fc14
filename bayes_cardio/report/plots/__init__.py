"""Figures. This module selects the fits and outputs that a figure shows.

`arviz_plots` is not used: it is no faster, needs over 1 s of imports, and changes pyplot's state.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.comparison import find_reference_fit
from bayes_cardio.errors import format_list, require
from bayes_cardio.surrogates.result import Fit

type Fits = Fit | Mapping[str, Fit]
type Names = str | Sequence[str] | None

MAX_PANELS = 20


def parse_fits(fits: Fits) -> dict[str, Fit]:
    """Return the fits by name. A single fit is named after its method."""
    if not isinstance(fits, Mapping):
        return {fits.method: fits}
    require(fits, "fits is empty. Pass a Fit, or a dict of fits by name.")
    return dict(fits)


def select_comparable_fits(fits: Fits) -> dict[str, Fit]:
    """Return the fits whose coefficients are comparable with the reference's, which comes last.

    The reference is the NUTS fit, or else the last fit. Degrees may differ, but not the scaling of
    the inputs.
    """
    fits_by_name = parse_fits(fits)
    reference_name = find_reference_fit(fits_by_name) or list(fits_by_name)[-1]
    reference = fits_by_name.pop(reference_name)
    comparable = {
        name: fit
        for name, fit in fits_by_name.items()
        if _get_input_scaling(fit) == _get_input_scaling(reference)
    }
    return comparable | {reference_name: reference}


def parse_names(requested: str | Sequence[str], available: Sequence[str]) -> list[str]:
    """Return the `requested` names as a list, and reject any that is not `available`."""
    names = [str(name) for name in np.atleast_1d(requested)]
    require(
        names and set(names) <= set(available),
        f"The names to plot must be among {format_list(available)}; got {names}.",
    )
    return names


def select_outputs(
    scores: xr.DataArray, requested: Names, score_name: str = "error"
) -> tuple[list[str], str]:
    """Return the `requested` outputs or those with the largest `scores`, and a caption's suffix."""
    available = scores["output"].values.tolist()
    if requested is not None:
        return parse_names(requested, available), ""
    if len(available) <= MAX_PANELS:
        return available, ""
    indices = np.argsort(-scores.fillna(0).values, kind="stable")[:MAX_PANELS]
    suffix = f" Shown: the {MAX_PANELS} of {len(available)} with the largest {score_name}."
    return [available[index] for index in np.sort(indices)], suffix


def find_varying_outputs(fit: Fit) -> Array:
    """Return a mask of shape (output,) of those that are not constant over the training rows."""
    return np.nanmax(fit.y, axis=0) > np.nanmin(fit.y, axis=0)


def _get_input_scaling(fit: Fit) -> object:
    return fit.inputs, getattr(fit.basis, "maps", fit.terms)
