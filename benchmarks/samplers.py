"""The peers of `bc.calibrate`: sequential Monte Carlo (SMC), emcee and PyVBMC.

Each samples the standard normal scores of `PROBLEMS[name]`, given the measurements of the patient
with the seed `patient`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import optimize, special

from benchmarks.inverse_problems import PROBLEMS

if TYPE_CHECKING:
    from emcee import EnsembleSampler

SMC_BUDGETS = ((125, 5), (250, 5), (250, 10), (500, 10), (500, 20), (1000, 20))  # particles, moves
SMC_TARGET_ACCEPTANCE = 0.2
SMC_JITTER = 1e-3  # the SD of the noise that is added to each proposal
SMC_MIN_LOG_LIKELIHOOD = -1e12  # replaces -inf in the weights

EMCEE_STEP_COUNTS = (250, 500, 1000, 2000, 4000, 8000)
EMCEE_WALKER_COUNT = 48
EMCEE_PRIOR_ROWS = 500
# The scale of a differential-evolution move, `gamma0`.
EMCEE_MOVE_SCALE = 0.35
EMCEE_TRACE_MOVE_SCALE = 0.15

REFERENCE_WALKER_COUNT = 512
REFERENCE_STEP_COUNT = 1600

VBMC_MIN_LOG_LIKELIHOOD = -1e5  # replaces -inf
VBMC_DRAW_COUNT = 20_000


class Sample(NamedTuple):
    draws: np.ndarray  # over (draw, input)
    run_count: int  # of the simulator


def run_smc(
    name: str, patient: int, particle_count: int, move_count: int, final_move_count: int
) -> Sample:
    """Sample by adaptive tempering, with differential-evolution Metropolis moves.

    Each stage makes `move_count` moves, and the last one `final_move_count` more. The draws are the
    particles after each move in the second half of the last stage.
    """
    problem = PROBLEMS[name]()
    _, observed = problem.draw_patient(patient)
    input_count = len(problem.medians)
    rng = np.random.default_rng(particle_count + move_count)
    scores = rng.standard_normal((particle_count, input_count))
    log_likelihood = problem.compute_log_likelihood(scores, observed)
    run_count = particle_count
    move_scale = 2.38 / (2 * input_count) ** 0.5
    inverse_temperature = 0.0
    draws = []
    while inverse_temperature < 1:
        increment, weights = _find_tempering_step(log_likelihood, 1 - inverse_temperature)
        ancestors = rng.choice(particle_count, particle_count, p=weights)
        scores = scores[ancestors]
        log_likelihood = log_likelihood[ancestors]
        inverse_temperature = min(inverse_temperature + increment + 1e-12, 1)  # absorbs rounding
        is_last_stage = inverse_temperature == 1
        stage_move_count = move_count + final_move_count if is_last_stage else move_count

        for move_index in range(stage_move_count):
            first, second = scores[rng.integers(particle_count, size=(2, particle_count))]
            jitter = SMC_JITTER * rng.standard_normal(scores.shape)
            proposals = scores + move_scale * (first - second) + jitter
            proposal_log_likelihood = problem.compute_log_likelihood(proposals, observed)
            run_count += particle_count

            log_ratio = inverse_temperature * (proposal_log_likelihood - log_likelihood)
            log_ratio -= ((proposals**2).sum(axis=1) - (scores**2).sum(axis=1)) / 2  # the prior
            is_accepted = np.log(rng.random(particle_count)) < log_ratio
            scores = np.where(is_accepted[:, None], proposals, scores)
            log_likelihood = np.where(is_accepted, proposal_log_likelihood, log_likelihood)
            move_scale *= np.exp(is_accepted.mean() - SMC_TARGET_ACCEPTANCE)
            if is_last_stage and move_index >= stage_move_count // 2:
                draws.append(scores)
    return Sample(np.vstack(draws), run_count)


def _find_tempering_step(
    log_likelihood: np.ndarray, max_increment: float
) -> tuple[float, np.ndarray]:
    """Return the increment of the inverse temperature that halves the ESS, and its weights."""
    log_likelihood = np.maximum(log_likelihood, SMC_MIN_LOG_LIKELIHOOD)

    def compute_ess_surplus(increment: float) -> float:
        weights = special.softmax(increment * log_likelihood)
        return 1 / np.square(weights).sum() - len(weights) / 2

    if compute_ess_surplus(max_increment) > 0:
        increment = max_increment
    else:
        increment = optimize.brentq(compute_ess_surplus, 0, max_increment)
    return increment, special.softmax(increment * log_likelihood)


def iterate_smc_budgets(name: str, patient: int) -> Iterator[Sample]:
    """Yield an independent run for each of `SMC_BUDGETS`."""
    for particle_count, move_count in SMC_BUDGETS:
        yield run_smc(name, patient, particle_count, move_count, final_move_count=move_count)


def sample_reference(name: str, patient: int) -> np.ndarray:
    """Return the thinned draws of a long SMC run."""
    sample = run_smc(name, patient, particle_count=3000, move_count=10, final_move_count=120)
    return sample.draws[::7]


def extend_reference(name: str, patient: int, draws: np.ndarray) -> np.ndarray:
    """Continue from `draws` with emcee, since SMC underestimates a curved posterior's spread."""
    rng = np.random.default_rng(0)
    start = rng.choice(np.unique(draws, axis=0), REFERENCE_WALKER_COUNT, replace=False)
    sampler = _create_emcee_sampler(name, patient, REFERENCE_WALKER_COUNT)
    sampler.run_mcmc(start, REFERENCE_STEP_COUNT)
    return sampler.get_chain(discard=REFERENCE_STEP_COUNT // 2, thin=10, flat=True)


def iterate_emcee_budgets(name: str, patient: int) -> Iterator[Sample]:
    """Yield one run's draws at each of `EMCEE_STEP_COUNTS`, without the first third as burn-in.

    The walkers start at the prior rows with the highest posterior density.
    """
    sampler = _create_emcee_sampler(name, patient, EMCEE_WALKER_COUNT)
    prior_rows = np.random.default_rng(0).standard_normal((EMCEE_PRIOR_ROWS, sampler.ndim))
    log_density, _ = sampler.compute_log_prob(prior_rows)
    state = prior_rows[log_density.argsort()[-EMCEE_WALKER_COUNT:]]
    for step_count in EMCEE_STEP_COUNTS:
        state = sampler.run_mcmc(state, step_count - sampler.iteration)
        draws = sampler.get_chain(discard=step_count // 3, flat=True)
        yield Sample(draws, EMCEE_PRIOR_ROWS + EMCEE_WALKER_COUNT * step_count)


def _create_emcee_sampler(name: str, patient: int, walker_count: int) -> EnsembleSampler:
    import emcee  # only some parts of the benchmark need it

    problem = PROBLEMS[name]()
    _, observed = problem.draw_patient(patient)

    def compute_log_density(scores: np.ndarray) -> np.ndarray:
        return problem.compute_log_likelihood(scores, observed) - np.square(scores).sum(axis=1) / 2

    move_scale = EMCEE_TRACE_MOVE_SCALE if name == "trace" else EMCEE_MOVE_SCALE
    sampler = emcee.EnsembleSampler(
        walker_count,
        len(problem.medians),
        compute_log_density,
        moves=emcee.moves.DEMove(gamma0=move_scale),
        vectorize=True,
    )
    sampler.random_state = np.random.RandomState(0).get_state()
    return sampler


def run_vbmc(name: str, patient: int, run_count: int) -> Sample:
    """Run PyVBMC with the prior's central 68% as its plausible bounds, as its manual advises."""
    from pyvbmc import VBMC  # only one part of the benchmark needs it

    problem = PROBLEMS[name]()
    _, observed = problem.draw_patient(patient)

    def compute_log_density(scores: np.ndarray) -> float:
        log_likelihood = problem.compute_log_likelihood(scores, observed)[0]
        return max(log_likelihood, VBMC_MIN_LOG_LIKELIHOOD) - np.square(scores).sum() / 2

    shape = (1, len(problem.medians))
    start = np.zeros(shape)
    bounds = (np.full(shape, -np.inf), np.full(shape, np.inf))
    plausible_bounds = (-np.ones(shape), np.ones(shape))
    options = {"max_fun_evals": run_count, "min_fun_evals": run_count, "display": "off"}
    optimiser = VBMC(compute_log_density, start, *bounds, *plausible_bounds, options)
    posterior, results = optimiser.optimize()
    return Sample(posterior.sample(VBMC_DRAW_COUNT)[0], results["func_count"])
