"""The pressure-to-flow study: fit each face's flow to all faces' pressures, by several methods."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.analysis.comparison import (
    collect_predictions,
    compare_rows,
    verdict,
)
from bayes_cardio.analysis.metrics import score_rows
from bayes_cardio.core.labels import check_probability
from bayes_cardio.core.model import Domain
from bayes_cardio.errors import format_list, require
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow.cycles import (
    MAX_CYCLE_DRIFT,
    compute_relative_rms,
    find_period,
    find_transient,
    select_evenly_spaced_steps,
)
from bayes_cardio.flow.reading import is_prescribed, parse_notes
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.fitting import fit, fit_without_diagnostics
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.rvm import RVM
from bayes_cardio.surrogates.methods import METHODS, resolve_method, resolve_noise_model
from bayes_cardio.surrogates.preparation import Degree, choose_noise, prepare_training
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.splits import assign_cycle_blocks, split_rows

# Cross-validation of a single cycle: each fold holds out two blocks, half a cycle apart.
BLOCK_COUNT = 10
FOLD_COUNT = 5

# These limits are heuristics that were not fitted.
MIN_TRAIN_STEPS = 3
MIN_TEST_STEPS = 2
MAX_EXTRAPOLATED_FRACTION = 0.5  # of the held-out steps, above which the study warns
NUTS_MIN_ESS = 1000  # for the method name "nuts"

PRESCRIBED_FLOW = FindingType(
    "prescribed_flow",
    Severity.INFO,
    "Face {face} has a prescribed flow in the pressure file: it is an input only.",
)
NO_PERIOD = FindingType(
    "no_period",
    Severity.INFO,
    "The flows do not repeat, so the {step_count} steps are treated as a single cycle.",
)
PERIOD_DETECTED = FindingType(
    "period_detected", Severity.INFO, "The period is {period} steps, detected from the flows."
)
PERIOD_SPECIFIED = FindingType(
    "period_specified", Severity.INFO, "The period is {period} steps, as specified."
)
NO_TRANSIENT = FindingType("no_transient", Severity.INFO, "No start-up transient is excluded.")
TRANSIENT_DETECTED = FindingType(
    "transient_detected",
    Severity.INFO,
    "The first {transient} steps are excluded as the start-up transient.",
)
TRANSIENT_SPECIFIED = FindingType(
    "transient_specified", Severity.INFO, "The first {transient} steps are excluded, as specified."
)
CYCLE_DRIFT = FindingType(
    "cycle_drift", Severity.INFO, "Pressures in the last two cycles differ by {drift:.1%}."
)
NOT_PERIODIC = FindingType(
    "periodic_state_not_reached",
    Severity.WARNING,
    "The run has not reached its periodic state: simulate more cycles.",
)
RANDOM_SPLIT = FindingType(
    "random_split",
    Severity.INFO,
    "{train_count} steps are fitted, and the other {test_count}, drawn at random, are held out.",
)
LAST_CYCLE_SPLIT = FindingType(
    "last_cycle_split",
    Severity.INFO,
    "{train_count} steps are fitted, and the last cycle ({test_count} steps) is held out.",
)
BLOCK_CROSS_VALIDATION = FindingType(
    "block_cross_validation",
    Severity.INFO,
    "All {step_count} steps are fitted. The scores are from block cross-validation: each fold "
    "holds out blocks from across the cycle.",
)
TEST_STEPS_EXTRAPOLATED = FindingType(
    "test_steps_extrapolated",
    Severity.WARNING,
    "{fraction:.0%} of the held-out steps lie outside the training range, so the scores measure "
    "extrapolation. More cycles or a random split measure interpolation.",
)
NOISE_SELECTED = FindingType(
    "study_noise_selected",
    Severity.INFO,
    "The noise is modelled as {label}, selected from the training residuals.",
)
CORRELATED_NOISE = FindingType(
    "study_noise_correlated",
    Severity.INFO,
    "Errors are modelled as autocorrelated between steps ({label}).",
)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `study`.

    Attributes:
        run: The pressures and flows over (step, face), as `read` returned them.
        fits, comparison: A fit for each method, and their scores on the held-out steps.
        period, transient: In steps. `period` is None for a run that does not repeat.
        x, y: The inputs over (step, input) and the outputs over (step, output). Inputs are named
            ``P_face``, or ``Q_face`` for a prescribed flow; outputs are named by face.
        train, test: The indices of the training and the held-out steps. A single cycle is fitted
            whole and scored by block cross-validation, so both hold all its steps.
        predicted: Each method's predictions for the held-out steps.
        notes: The choices that the study made, as text.
        findings: The statements of `notes`, with their codes and values.
    """

    run: xr.Dataset
    fits: dict[str, Fit]
    comparison: xr.Dataset
    period: int | None
    transient: int
    x: pd.DataFrame
    y: pd.DataFrame
    train: Array
    test: Array
    notes: list[str]
    predicted: xr.Dataset
    findings: Sequence[Finding] = ()

    def __repr__(self) -> str:
        heading = f"Study of {self.y.shape[1]} flows by {', '.join(self.fits)}"
        return "\n".join([heading, *self.notes, *verdict(self.comparison)])


def study(
    run: xr.Dataset,
    *,
    methods: str | Method | Sequence[str | Method] = ("ols", "rvm", "nuts"),
    degree: Degree = 1,
    period: int | None = None,
    transient: int | None = None,
    train_share: float | None = None,
    noise: str | None = None,
    prob: float = 0.9,
    seed: int = 0,
    progress: bool | None = None,
    on_fit: Callable[[str, Fit], object] | None = None,
) -> Study:
    """Fit each face's flow as a polynomial of all the pressures, and score it on held-out steps.

    Args:
        run: ``pressure`` and ``flow`` over (step, face), as `read` returns them.
        methods: Names or options objects, as for `bc.fit`. Here ``"nuts"`` is
            ``bc.NUTS(min_ess=1000)``.
        period, transient: The number of steps in a cardiac cycle, and the number to exclude at the
            start. By default they are detected.
        train_share: The fraction of the steps to train on, drawn at random. By default the last
            cycle is held out, or a single cycle is cross-validated in blocks.
        noise: As for `bc.fit`. By default "ar1" for a single cycle, as its wider intervals suit a
            phase outside the training data. Otherwise the training residuals select
            "independent", "varying" or "student".
        degree, seed, progress: As for `bc.fit`.
        prob: The probability of the prediction intervals that are scored.
        on_fit: Called with the name and the fit as each method finishes, for instance to save it.

    Returns:
        The fits, their held-out scores and predictions, and the choices that were made.
    """
    check_probability(prob)
    _check_run(run)
    run = select_evenly_spaced_steps(run)
    methods_by_name = _resolve_methods(methods)
    x, y, input_findings = _create_tables(run)
    period, period_finding = _resolve_period(run, period)
    transient, transient_findings = _resolve_transient(run, period, transient)
    steps = np.arange(transient, len(x))
    train, test, split_finding = _split_steps(steps, period, train_share, seed)
    is_single_cycle = np.array_equal(train, test)
    x_train = x.iloc[train]
    x_test = x.iloc[test]

    # The findings in each inner list form one note.
    notes = [[finding] for finding in input_findings]
    notes += [[period_finding], transient_findings, [split_finding]]
    extrapolated_fraction = _compute_extrapolated_fraction(x_train, x_test)
    if extrapolated_fraction > MAX_EXTRAPOLATED_FRACTION:
        notes.append([TEST_STEPS_EXTRAPOLATED.create(fraction=extrapolated_fraction)])

    if noise is None and is_single_cycle:
        noise = "ar1"
    elif noise is None:
        selected_noise = choose_noise(*prepare_training(x_train, y.iloc[train], RVM(), degree))
        noise = selected_noise.name
        notes.append([NOISE_SELECTED.create(noise=noise, label=selected_noise.label)])
    noise_model = resolve_noise_model(noise)
    if noise_model.is_temporal:
        notes.append([CORRELATED_NOISE.create(noise=noise, label=noise_model.label)])

    def fit_steps(steps: Array, method: Method, fit_function: Callable[..., Fit]) -> Fit:
        # Each range of consecutive steps is a group, so errors are not correlated across gaps.
        groups = steps - np.arange(len(steps)) if noise_model.is_temporal else None
        options = {"groups": groups, "noise": noise, "seed": seed, "progress": progress}
        return fit_function(x.iloc[steps], y.iloc[steps], method, degree=degree, **options)

    def score_steps(steps: Array, model: Fit) -> xr.Dataset:
        return score_rows(model, x.iloc[steps], y.iloc[steps], prob)

    def cross_validate_blocks(method: Method) -> xr.Dataset:
        folds = assign_cycle_blocks(len(test), period or len(test), BLOCK_COUNT) % FOLD_COUNT
        fold_scores = []
        for fold in np.unique(folds):
            fold_fit = fit_steps(test[folds != fold], method, fit_without_diagnostics)
            fold_scores.append(score_steps(test[folds == fold], fold_fit))
        return xr.concat(fold_scores, "row").sortby("row")

    fits = {}
    scores = {}
    for name, method in methods_by_name.items():
        fits[name] = fit_steps(train, method, fit)
        if on_fit is not None:
            on_fit(name, fits[name])
        if is_single_cycle:
            scores[name] = cross_validate_blocks(method)
        else:
            scores[name] = score_steps(test, fits[name])
    last_fit = list(fits.values())[-1]
    return Study(
        run=run,
        fits=fits,
        comparison=compare_rows(fits, scores, x_test),
        period=period,
        transient=transient,
        x=x,
        y=y,
        train=train,
        test=test,
        notes=[" ".join(map(str, note)) for note in notes],
        predicted=collect_predictions(scores, last_fit.parse_inputs(x_test), has_time_steps=True),
        findings=[finding for note in notes for finding in note],
    )


def _check_run(run: object) -> None:
    is_valid = isinstance(run, xr.Dataset) and all(
        name in run and run[name].dims == ("step", "face") for name in ("pressure", "flow")
    )
    require(
        is_valid,
        "run must be a Dataset with pressure and flow over (step, face). Pass the result of "
        "bc.flow.read.",
    )


def _resolve_methods(methods: str | Method | Sequence[str | Method]) -> dict[str, Method]:
    """Return the methods under unique names. All are checked here, before any slow fit starts."""
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    methods_by_name = {}
    name_counts: Counter[str] = Counter()
    for specification in methods:
        method = resolve_method(specification)
        if isinstance(specification, str) and isinstance(method, NUTS):
            method = NUTS(min_ess=NUTS_MIN_ESS)
        name_counts[method.name] += 1
        count = name_counts[method.name]
        name = method.name if count == 1 else f"{method.name}_{count}"
        methods_by_name[name] = method
    require(methods_by_name, f"methods is empty. Pass any of {format_list(METHODS)}.")
    return methods_by_name


def _create_tables(run: xr.Dataset) -> tuple[pd.DataFrame, pd.DataFrame, list[Finding]]:
    """Return the inputs, the outputs, and the findings about the run's faces."""
    faces = run["face"].to_numpy().astype(str)
    has_prescribed_flow = is_prescribed(run)
    require(
        not has_prescribed_flow.all(), "Every face's flow is prescribed. Include a face to predict."
    )
    flow = run["flow"].to_numpy()
    x = pd.DataFrame(
        np.where(has_prescribed_flow, flow, run["pressure"]),
        columns=np.where(has_prescribed_flow, "Q_", "P_") + faces,
    )
    y = pd.DataFrame(flow[:, ~has_prescribed_flow], columns=faces[~has_prescribed_flow])
    findings = parse_notes(run)
    findings += [PRESCRIBED_FLOW.create(face=face) for face in faces[has_prescribed_flow].tolist()]
    return x.rename_axis("step"), y.rename_axis("step"), findings


def _resolve_period(run: xr.Dataset, period: int | None) -> tuple[int | None, Finding]:
    """Check the argument `period`, or detect the period if it is None."""
    step_count = run.sizes["step"]
    if period is not None:
        require(
            isinstance(period, Integral) and 2 <= period <= step_count,
            f"period must be a whole number of steps, from 2 to the run's {step_count}; "
            f"got {period}.",
        )
        return int(period), PERIOD_SPECIFIED.create(period=int(period))
    period = find_period(run["flow"].to_numpy())
    if period is None:
        return None, NO_PERIOD.create(step_count=step_count)
    return period, PERIOD_DETECTED.create(period=period)


def _resolve_transient(
    run: xr.Dataset, period: int | None, transient: int | None
) -> tuple[int, list[Finding]]:
    """Check the argument `transient`, or detect the transient if it is None."""
    step_count = run.sizes["step"]
    if transient is not None:
        require(
            isinstance(transient, Integral) and 0 <= transient < step_count,
            f"transient must be a whole number of steps below the run's {step_count}; "
            f"got {transient}.",
        )
        return int(transient), [TRANSIENT_SPECIFIED.create(transient=int(transient))]
    pressure = run["pressure"].to_numpy()[:, ~is_prescribed(run)]
    transient = find_transient(pressure, period)
    finding_type = TRANSIENT_DETECTED if transient else NO_TRANSIENT
    findings = [finding_type.create(transient=transient)]
    if period is not None and step_count >= 2 * period:
        drift = compute_relative_rms(pressure[-2 * period : -period], pressure[-period:])
        findings.append(CYCLE_DRIFT.create(drift=drift))
        if drift > MAX_CYCLE_DRIFT:
            findings.append(NOT_PERIODIC.create())
    return transient, findings


def _split_steps(
    steps: Array, period: int | None, train_share: float | None, seed: int
) -> tuple[Array, Array, Finding]:
    """Return the training and the test steps. Both are all `steps` for a single cycle."""
    if train_share is not None:
        require(
            0 < train_share < 1,
            f"train_share must be between 0 and 1, such as 0.67; got {train_share}.",
        )
        train, test = split_rows(steps, round(train_share * len(steps)), create_rng(seed))
        finding_type = RANDOM_SPLIT
    elif period is not None and len(steps) >= 2 * period:
        train, test = split_rows(steps, len(steps) - period)
        finding_type = LAST_CYCLE_SPLIT
    else:
        require(
            len(steps) >= FOLD_COUNT,
            f"Block cross-validation requires at least {FOLD_COUNT} steps after the transient; "
            f"got {len(steps)}. Use a longer run.",
        )
        return steps, steps, BLOCK_CROSS_VALIDATION.create(step_count=len(steps))
    require(
        len(train) >= MIN_TRAIN_STEPS and len(test) >= MIN_TEST_STEPS,
        f"A study requires at least {MIN_TRAIN_STEPS} training steps and {MIN_TEST_STEPS} held-out "
        f"steps; got {len(train)} and {len(test)}. Use a longer run, a shorter transient or "
        "another train_share.",
    )
    return train, test, finding_type.create(train_count=len(train), test_count=len(test))


def _compute_extrapolated_fraction(x_train: pd.DataFrame, x_test: pd.DataFrame) -> float:
    domain = Domain.from_rows(tuple(x_train), x_train.to_numpy(), {})
    return float(domain.find_extrapolated_rows(x_test.to_numpy()).mean())
