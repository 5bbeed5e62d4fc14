"""The priors of an inverse problem, parametrised by independent standard normal scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import SAMPLE_DIMS
from bayes_cardio.distributions.designs import sample_sobol_rows
from bayes_cardio.distributions.marginals import (
    Categories,
    Discrete,
    Interval,
    Marginal,
    check_any_input_varies,
    get_fixed_values,
)
from bayes_cardio.errors import format_list, require

MAX_INPUTS = 60  # a heuristic that was not fitted


@dataclass(frozen=True)
class Priors:
    """The inputs' distributions by name. A fixed input has no score."""

    marginals: Mapping[str, Marginal]

    def __post_init__(self) -> None:
        check_any_input_varies(self.marginals)
        discrete_names = [
            name for name in self.names if isinstance(self.marginals[name], Categories | Discrete)
        ]
        require(
            not discrete_names,
            f"Calibration needs a continuous prior for {format_list(discrete_names)}. Pass bounds, "
            "a distribution or a fixed number in inputs=, or calibrate each category separately.",
        )
        require(
            len(self.names) <= MAX_INPUTS,
            f"Calibration takes at most {MAX_INPUTS} inputs; got {len(self.names)}. Fix those "
            "with the smallest indices from bc.sobol.",
        )
        for name in ("noise_sd", *SAMPLE_DIMS):
            require(
                name not in self.names,
                f"An input cannot be named {name!r}, which the posterior reserves. Rename it.",
            )

    @cached_property
    def fixed_values(self) -> dict[str, float]:
        return get_fixed_values(self.marginals)

    @cached_property
    def names(self) -> list[str]:
        """The inputs that are inferred."""
        return [name for name in self.marginals if name not in self.fixed_values]

    @property
    def is_bounded(self) -> Array:
        return np.array([marginal.is_bounded for marginal in self.continuous_marginals])

    def draw_scores(self, count: int, rng: np.random.Generator) -> Array:
        """Draw quasi-random normal scores, over (row, input)."""
        return special.ndtri(sample_sobol_rows([Interval(0, 1)] * len(self.names), count, rng))

    def convert_to_inputs(self, scores: Array) -> pd.DataFrame:
        """Map the leading columns of `scores` to the values of all inputs, the fixed ones too."""
        pairs = zip(self.names, self.continuous_marginals, scores.T, strict=False)
        columns = {name: marginal.convert_scores(column) for name, marginal, column in pairs}
        return pd.DataFrame(columns | self.fixed_values)[list(self.marginals)]

    @property
    def continuous_marginals(self) -> list[Any]:
        return [self.marginals[name] for name in self.names]
