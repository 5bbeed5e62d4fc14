"""Ordinary least squares."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import CompressedRegression
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior

EPSILON = np.finfo(float).eps
# A singular value counts as zero below EPSILON × the largest × the term count, or × this factor
# if there are fewer terms. It is a heuristic that was not fitted.
MIN_RANK_TOLERANCE_FACTOR = 100


@dataclass(frozen=True)
class OLS(Method):
    """Least squares with the classical covariance and Student-t intervals. It has no options.

    If columns are linearly dependent, it gives the minimum-norm solution, and counts the degrees
    of freedom by the rank.
    """

    name = "ols"
    cost_rank = 10
    max_auto_terms = 2000
    has_flat_prior = True

    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        """Compute the posterior of each output by singular value decomposition."""
        data = data.triangularise_root()
        left_vectors, singular_values, right_vectors = np.linalg.svd(data.root, full_matrices=False)
        tolerance_factor = max(MIN_RANK_TOLERANCE_FACTOR, data.term_count)
        is_nonzero = singular_values > singular_values.max(initial=0) * EPSILON * tolerance_factor
        factor = right_vectors[is_nonzero].T / singular_values[is_nonzero]
        projections = data.target @ left_vectors
        rss = data.residual_sum_of_squares + np.square(projections[:, ~is_nonzero]).sum(axis=1)
        dof = int(data.row_count - is_nonzero.sum())
        noise_sds = np.maximum(np.sqrt(rss / dof), EPSILON)

        posteriors: list[ClosedFormPosterior] = []
        for output, mean in enumerate(projections[:, is_nonzero] @ factor.T):
            posterior = ClosedFormPosterior.from_compressed(
                data, output, np.arange(data.term_count), mean, factor, noise_sds[output], dof
            )
            if posteriors:  # all outputs share one array, to save memory
                posterior = replace(posterior, factor=posteriors[0].factor)
            posteriors.append(posterior)
        return posteriors
