"""The default method: rounds on the local GP, until its draws can be corrected and trusted."""

from collections.abc import Callable

from scipy import special

from bayes_cardio.calibration import model_checks
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.importance_sampling import PosteriorSample, correct_draws
from bayes_cardio.calibration.rounds import MAX_FAILED_FRACTION, MIN_RELATIVE_ESS, Round, run_round
from bayes_cardio.sampling.diagnostics import MIN_ESS

# The stopping rules are heuristics that were not fitted.
MAX_STALLED_ROUNDS = 3
STALLED_MISFIT_RATIO = 0.9  # of the best misfit to that of MAX_STALLED_ROUNDS earlier
GROSS_MISFIT_FACTOR = 4  # a stalled misfit is final if it is significant when divided by this
MIN_FAILING_RELATIVE_ESS = 0.5  # below it, another round locates the failures more cheaply
MIN_ESS_GAIN = 1.2  # of a round over the best earlier one, to count as progress
EXACT_RUN_MARGIN = 1.5  # on the runs that exact weights are expected to need
MIN_SPENT_FRACTION = 1 / 3  # of the budget, before the rounds give way to exact weights
MIN_EXPECTED_ESS = 120  # of the remaining runs; refitting the local GP between them raises it


def sample_by_surrogate(
    design: AdaptiveDesign,
    round_run_count: int,
    max_run_count: int,
    draw_count: int,
    advance_progress: Callable[[float], None],
) -> PosteriorSample:
    """Run rounds until the draws pass validation, the budget is spent or the misfit stalls."""
    misfits: list[float] = []
    ess_history: list[float] = []

    def count_remaining_runs() -> int:
        return max_run_count - len(design.scores)

    while True:
        previous_count = len(design.scores)
        last_round = run_round(design, round_run_count, count_remaining_runs())
        advance_progress(len(design.scores) - previous_count)
        misfit, value_count = model_checks.compute_misfit(design, *design.find_best_run())
        misfits.append(misfit)
        has_stalled = _has_stalled(misfits, value_count)
        ess_history.append(last_round.weights.relative_ess)
        if design.forward_model.is_surrogate:
            prefers_exact_weights = _has_plateaued(ess_history)
        else:
            prefers_exact_weights = not design.is_random and _is_exact_cheaper(
                last_round, len(design.scores), count_remaining_runs()
            )
        is_ready = last_round.has_passed or (last_round.is_valid and prefers_exact_weights)
        if is_ready or has_stalled or count_remaining_runs() < round_run_count:
            sample = correct_draws(design, last_round, draw_count, count_remaining_runs(), is_ready)
            assert sample.validation
            if (
                sample.validation.has_passed
                or has_stalled
                or count_remaining_runs() < round_run_count
            ):
                return sample


def _has_stalled(misfits: list[float], value_count: int) -> bool:
    """Return whether the best misfit has stopped falling, far above what the noise explains."""
    return (
        len(misfits) > MAX_STALLED_ROUNDS
        and misfits[-1] > STALLED_MISFIT_RATIO * misfits[-1 - MAX_STALLED_ROUNDS]
        and special.chdtrc(value_count, misfits[-1] / GROSS_MISFIT_FACTOR)
        < model_checks.MIN_P_VALUE
    )


def _has_plateaued(ess_history: list[float]) -> bool:
    """Return whether the relative ESS has stopped rising."""
    *earlier, latest = ess_history
    return bool(earlier) and latest < MIN_ESS_GAIN * max(earlier)


def _is_exact_cheaper(last_round: Round, spent_count: int, remaining_count: int) -> bool:
    """Return whether to stop relying on the local GP's weights, and run every draw that is kept.

    That is so if only failed runs keep the round from passing, if the rounds have already cost as
    much, or if the rest of the budget is needed for it.
    """
    relative_ess = last_round.weights.relative_ess
    expected_count = MIN_ESS / relative_ess
    min_failing_ess = max(
        MIN_RELATIVE_ESS * (1 - last_round.failed_fraction), MIN_FAILING_RELATIVE_ESS
    )
    if last_round.failed_fraction > MAX_FAILED_FRACTION and relative_ess >= min_failing_ess:
        return expected_count <= remaining_count
    if relative_ess >= MIN_RELATIVE_ESS:  # the next round is likely to pass
        return False
    is_late = spent_count >= MIN_SPENT_FRACTION * (spent_count + remaining_count)
    return relative_ess * remaining_count >= MIN_EXPECTED_ESS and (
        EXACT_RUN_MARGIN * expected_count <= spent_count
        or (is_late and EXACT_RUN_MARGIN * expected_count > remaining_count)
    )
