"""Exact inference: NUTS samples the scales and the noise, then draws the coefficients exactly."""

from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from bayes_cardio.errors import check_integer, require
from bayes_cardio.findings import Finding
from bayes_cardio.io.files import FilePath
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling.compilation import Density
from bayes_cardio.sampling.diagnostics import (
    MIN_ESS,
    assess_chains,
    create_independent_diagnostics,
    has_converged,
)
from bayes_cardio.sampling.nuts import ProgressCallback, create_nutpie_model, sample_with_retries
from bayes_cardio.surrogates.ard.data import draw_conditional_coefficients, get_evidence_data
from bayes_cardio.surrogates.ard.method import HierarchicalMethod
from bayes_cardio.surrogates.ard.model import IntegratedModel
from bayes_cardio.surrogates.linear.compression import CompressedRegression
from bayes_cardio.surrogates.linear.posterior import SampledPosterior
from bayes_cardio.surrogates.linear.rvm import RVM

GRADIENTS_PER_DRAW = 20  # for the run time estimate; a heuristic that was not fitted


@declare_keys(
    tune="tune",
    chains="chains",
    target_accept="target_accept",
    min_ess="min_ess",
    retries="retries",
    checkpoint=None,
)
@dataclass(frozen=True)
class NUTS(HierarchicalMethod):
    """Exact inference in the hierarchical ARD model, by nutpie's No-U-Turn Sampler.

    Args:
        prior: The prior on the ARD scales.
        draws: The number of draws that each chain returns.
        tune: The number of warm-up steps of each chain.
        chains: The number of independent chains. They run on all cores.
        target_accept: The acceptance rate that the step size is tuned to.
        min_ess: The bulk effective sample size that every variable must reach.
        retries: How many times an output that has not converged is sampled again: with smaller
            steps after divergences, and with longer chains, thinned to `draws`, after slow mixing.
        checkpoint: A directory that stores each completed output, so that the same call resumes
            after an interruption.
    """

    tune: int = 300
    chains: int = 4
    target_accept: float = 0.8
    min_ess: float = MIN_ESS
    retries: int = 4
    checkpoint: FilePath | None = field(default=None, compare=False, repr=False)

    name = "nuts"
    cost_rank = 70
    is_exact = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("tune", self.tune, 10)
        check_integer("chains", self.chains, 1)
        check_integer("retries", self.retries, 0)
        require(
            isinstance(self.target_accept, Real) and 0 < self.target_accept < 1,
            f"target_accept must be between 0 and 1; got {self.target_accept!r}.",
        )
        require(
            isinstance(self.min_ess, Real) and self.min_ess >= 0,
            f"min_ess must be a number of at least 0; got {self.min_ess!r}.",
        )

    @property
    def draw_shape(self) -> tuple[int, int]:
        return self.chains, self.draws

    @property
    def gradient_count(self) -> int:
        gradients_per_draw = 1 if self.prior.is_fixed else GRADIENTS_PER_DRAW
        return self.chains * (self.tune + self.draws) * gradients_per_draw

    @property
    def checkpoint_directory(self) -> FilePath | None:
        return self.checkpoint

    def sample_model(
        self,
        outputs: list[CompressedRegression],
        rng: np.random.Generator,
        core_count: int,
        report_progress: ProgressCallback,
    ) -> list[SampledPosterior]:
        if self.prior.is_fixed or not outputs[0].term_count:
            return self._sample_at_rvm_estimates(outputs, rng, core_count)
        model = IntegratedModel(self.prior, outputs)
        density = Density(model.create_definition())
        results = sample_with_retries(
            create_nutpie_model(density.callback, density.packed_data, density.start),
            self,
            partial(model.draw_posteriors, density, rng=rng, core_count=core_count),
            rng,
            core_count,
            report_progress,
        )
        return [replace(posterior, diagnostics=diagnostics) for posterior, diagnostics in results]

    def get_diagnostics(self, posterior: SampledPosterior) -> dict[str, Any]:
        diagnostics = posterior.diagnostics or create_independent_diagnostics(posterior.noise.size)
        return diagnostics | {"converged": has_converged(diagnostics, self.min_ess)}

    def assess_convergence(self, diagnostics: Any) -> Finding:
        remedy = "Use more draws or chains, a lower degree, or bc.RegularisedHorseshoe()."
        return assess_chains(diagnostics, remedy)

    def _sample_at_rvm_estimates(
        self, outputs: list[CompressedRegression], rng: np.random.Generator, core_count: int
    ) -> list[SampledPosterior]:
        """Draw independent coefficients, with the scales and the noise fixed at the RVM's."""
        rvm = self.closed_form if isinstance(self.closed_form, RVM) else RVM()
        scale = np.zeros((len(outputs), outputs[0].term_count))
        noise_sd = np.zeros(len(outputs))
        for index, output in enumerate(outputs):
            (maximum,) = rvm.maximise_evidence(output)
            scale[index, maximum.active_terms] = maximum.noise_sd / np.sqrt(maximum.precision)
            noise_sd[index] = maximum.noise_sd
        variables = {
            "scale": np.tile(scale, (*self.draw_shape, 1, 1)),
            "noise_sd": np.tile(noise_sd, (*self.draw_shape, 1)),
        }
        data = get_evidence_data(outputs)
        return draw_conditional_coefficients(outputs, data, variables, {}, rng, core_count)
