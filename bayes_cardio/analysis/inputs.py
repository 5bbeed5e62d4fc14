"""The input distribution of an analysis: its samples, its tails, and checks of it.

The distribution is either independent marginals or a table of samples. Its tails are sampled by
importance, since they may hold much of an output's variance.
"""

import json
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table
from bayes_cardio.core.model import Domain
from bayes_cardio.distributions.designs import Levels, apply_quantile_functions, sample_sobol_rows
from bayes_cardio.distributions.marginals import (
    Categories,
    Discrete,
    Inputs,
    Interval,
    Marginal,
    encode_categories,
    get_declared_marginals,
    is_number,
    parse_marginal,
    parse_number,
)
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import FindingType, Severity

# The attributes of a calibration's posterior: of each noise parameter, and of the whole as JSON.
NOISE_PARAMETER_ATTRIBUTE = "noise_parameter"
FIXED_INPUTS_ATTRIBUTE = "fixed_inputs"

# The other constants are heuristics that were not fitted. First, those of the test of dependence.
REJECTION_P_VALUE = 1e-5
WARNING_P_VALUE = 0.01
MIN_R_SQUARED = 0.05  # adjusted; weaker dependence barely changes a Sobol index
MIN_TESTED_ROWS = 4
MAX_TESTED_ROWS = 20_000
TEST_FAMILY_COUNT = 3  # those of `_regress_ranks`
SCRAMBLE_COUNT = 8  # of the Sobol sequences that serve as a second null distribution
SOBOL_MARGIN = 1.3  # a dependence must exceed this multiple of their largest R²
RIDGE = 1e-9  # keeps exact relations invertible, such as a binary input's rank and its square
# An input is continuous if it has at least this many distinct values, and this fraction of the
# number that a Saltelli design of the same size would give it.
MIN_CONTINUOUS_LEVELS = 8
MIN_SALTELLI_LEVEL_FRACTION = 0.9

# The test of extrapolation.
FALSE_ALARM_RATE = 0.005  # for samples from the training runs' own distribution
MIN_EXTRAPOLATED_FRACTION = 0.01
MAX_RUN_COUNT = 1e6  # in the critical fraction; assumed for a model that has no training rows
DECLARED_TAIL_MARGIN = 0.05  # added to twice a declared marginal's mass beyond the training range
MAX_MINOR_VARIANCE = 0.1  # along a principal axis of the standardised inputs
MIN_RUNS_PER_INPUT = 5  # to estimate those axes
MINOR_AXIS_TOLERANCE = 1e-6

INPUTS_EXTRAPOLATED = FindingType(
    "inputs_extrapolated",
    Severity.WARNING,
    "Part of {subject} lies beyond the training range, in {inputs}. The surrogate extrapolates "
    "there, and its intervals may be unreliable. Add runs that cover it.",
)
_DEPENDENCE_REMEDY = (
    "Sobol indices are not valid for dependent inputs, and `propagate` needs a table of samples. "
    "If they are independent, declare their distributions (inputs=, or --bounds and "
    "--distribution)."
)
PAIRWISE_DEPENDENCE = FindingType(
    "pairwise_dependence",
    Severity.WARNING,
    "The inputs are assumed independent, but in the training rows {source!r} explains "
    "{r_squared:.0%} of the variation in {input!r}. " + _DEPENDENCE_REMEDY,
)
JOINT_DEPENDENCE = FindingType(
    "joint_dependence",
    Severity.WARNING,
    "The inputs are assumed independent, but in the training rows the other inputs explain "
    "{r_squared:.0%} of the variation in {input!r}. " + _DEPENDENCE_REMEDY,
)
DECLARED_INPUTS_DEPENDENT = FindingType(
    "declared_inputs_dependent",
    Severity.WARNING,
    "The inputs were declared as independent, and the results assume so, but in the training rows "
    "{predictor} explains {r_squared:.0%} of the variation in {input!r}. If the rows represent the "
    "population, pass them to `propagate` (inputs=, or --samples). If the inputs are independent, "
    "confirm that by passing their distributions (inputs=, or --bounds and --distribution).",
)

# Of the normal scores, shared among the unbounded inputs. It affects only the sampling error.
TAIL_STRETCH = 0.8
MAX_NORMAL_SCORE = 7  # keeps a probability from rounding to 1


class Dependence(NamedTuple):
    """An input that other inputs predict."""

    input: str
    source: str | None  # the input that predicts it; None for all the other inputs together
    r_squared: float
    is_conclusive: bool  # significant at REJECTION_P_VALUE, and not only at WARNING_P_VALUE


class _RankRegression(NamedTuple):
    """The regression with the largest R² in one family of tests."""

    r_squared: float
    input_index: int
    source_index: int | None  # None for all the other inputs together
    predictor_count: int
    test_count: int  # in the family, for the Bonferroni correction


def resolve_marginals(
    domain: Domain, inputs: Inputs, is_prior: bool = False
) -> dict[str, Marginal]:
    """Resolve each input's marginal: from `inputs`, else as declared, else from the training rows.

    Args:
        domain: The model's inputs.
        inputs: The user's distributions, for some or all of them.
        is_prior: Whether the marginals must be continuous. An undeclared input is then uniform
            over its training range. Otherwise it follows its training rows. Either way, those
            rows are checked for dependence.

    Returns:
        The marginals by name, in the model's order.
    """
    names = domain.names or _list_input_names(inputs)
    require(names, "A simulator has no input distributions of its own. Pass them in inputs=.")
    marginals = dict(zip(names, get_declared_marginals(inputs, names), strict=True))
    for name, fitted in domain.marginals.items():
        if not marginals[name] and (fitted.is_declared or isinstance(fitted, Categories)):
            marginals[name] = fitted
    missing = [name for name, marginal in marginals.items() if marginal is None]
    if domain.rows is None:
        require(not missing, f"Pass the distribution of {format_list(missing)} in inputs=.")
    elif is_prior:
        columns = dict(zip(names, domain.rows.T, strict=True))
        for name in missing:
            low, high = columns[name].min(), columns[name].max()
            marginals[name] = parse_marginal((low, high) if low < high else low, name)
        _check_prior_independence({name: columns[name] for name in missing})
    else:
        columns = dict(zip(names, domain.rows.T, strict=True))
        marginals |= {name: Discrete.from_samples(columns[name]) for name in missing}
        undeclared = [
            name
            for name, marginal in marginals.items()
            if marginal and not marginal.is_declared and np.ptp(columns[name])
        ]
        _check_independence(domain.rows[:, [*map(names.index, undeclared)]], undeclared)
    return {name: parse_marginal(marginal, name) for name, marginal in marginals.items()}


def check_declared_independence(domain: Domain, inputs: Inputs) -> None:
    """Warn if the training rows contradict the independence of the inputs that the model declared.

    Distributions in `inputs` replace the model's, so those inputs are not tested.
    """
    if domain.rows is None:
        return
    replacements = get_declared_marginals(inputs, domain.names)
    columns = [
        column
        for column, replacement in enumerate(replacements)
        if replacement is None and np.ptp(domain.rows[:, column])
    ]
    names = [domain.names[column] for column in columns]
    if not any(domain.marginals[name].is_declared for name in names if name in domain.marginals):
        return  # `resolve_marginals` has tested them
    dependence = find_dependence(domain.rows[:, columns], names)
    if dependence and dependence.is_conclusive:
        source = dependence.source
        warn(
            DECLARED_INPUTS_DEPENDENT.create(
                input=dependence.input,
                source=source,
                predictor="the set of other inputs" if source is None else repr(source),
                r_squared=dependence.r_squared,
            )
        )


def encode_marginals(domain: Domain, marginals: Mapping[str, Marginal]) -> list[Marginal]:
    """List the `marginals`, with any categories replaced by the model's codes for them."""
    return [_encode_marginal(domain, name, marginal) for name, marginal in marginals.items()]


def describe_marginals(marginals: Mapping[str, Marginal]) -> str:
    """Describe independent `marginals`, for a result's `attrs["distribution"]`."""
    descriptions = [f"{name}: {marginal}" for name, marginal in marginals.items()]
    return "; ".join(["independent", *descriptions])


def parse_samples(inputs: Any, domain: Domain) -> Any:
    """Return `inputs` as a table over (sample, input), or None if it describes distributions."""
    if isinstance(inputs, xr.DataTree) and inputs.is_leaf:
        inputs = inputs.to_dataset()
    posterior = getattr(inputs, "posterior", None)
    if isinstance(posterior, xr.Dataset | xr.DataTree):
        return parse_samples(posterior, domain)
    if isinstance(inputs, xr.Dataset):
        # Other variables are dropped first, since their dimensions would multiply the rows.
        names = [name for name in inputs if name in (domain.names or inputs)]
        names = [name for name in names if not is_noise_parameter(inputs[name])]
        samples = inputs[names].to_dataframe()[names].reset_index(drop=True)
        samples = samples.assign(**json.loads(inputs.attrs.get(FIXED_INPUTS_ATTRIBUTE, "{}")))
        return samples[[name for name in samples if name in (domain.names or samples)]]
    if isinstance(inputs, Mapping):
        return _parse_sample_columns(inputs)
    is_bounds = isinstance(inputs, np.ndarray) and inputs.shape == (len(domain.names), 2)
    is_table = isinstance(inputs, pd.DataFrame | xr.DataArray | np.ndarray)
    return inputs if is_table and not is_bounds else None


def is_noise_parameter(variable: xr.DataArray) -> bool:
    """Return whether a posterior's `variable` belongs to the noise model, not to the inputs."""
    return variable.name == "noise_sd" or NOISE_PARAMETER_ATTRIBUTE in variable.attrs


def check_extrapolation(domain: Domain, x: Table, subject: str) -> None:
    """Warn if `x` leaves the training range more often than the runs' own distribution would.

    Args:
        domain: The model's inputs.
        x: Samples of the inputs.
        subject: What `x` represents, for the message.
    """
    if not np.isfinite(domain.low).all():
        return
    run_count = np.inf if domain.rows is None else len(domain.rows)
    # The mass beyond the range of n samples of a distribution follows Beta(2, n - 1).
    significance = FALSE_ALARM_RATE / len(domain.names)
    critical_fraction = special.betainccinv(2, min(run_count, MAX_RUN_COUNT) - 1, significance)
    max_fraction = max(MIN_EXTRAPOLATED_FRACTION, critical_fraction)

    fractions = domain.find_extrapolated_values(x.values).mean(axis=0)
    input_fractions = {}
    for index, (name, fraction) in enumerate(zip(domain.names, fractions, strict=True)):
        marginal = domain.marginals.get(name)
        tail_mass = 1.0
        if marginal and marginal.is_declared:
            tail_mass -= np.ptp(marginal.cdf(np.array([domain.low[index], domain.high[index]])))
        if fraction > min(max_fraction, 2 * tail_mass + DECLARED_TAIL_MARGIN):
            input_fractions[name] = float(fraction)
    labels = [f"{name} ({fraction:.0%})" for name, fraction in input_fractions.items()]

    combination_fraction = None
    if domain.rows is not None:
        fraction = _measure_minor_axis_extrapolation(domain.rows, x.values)
        if fraction > 2 * max_fraction:
            combination_fraction = float(fraction)
            labels.append(f"combinations of inputs that the runs hardly vary ({fraction:.0%})")
    if labels:
        warn(
            INPUTS_EXTRAPOLATED.create(
                subject=subject,
                inputs=format_list(labels, max_count=8, format_item=str),
                input_fractions=input_fractions,
                combination_fraction=combination_fraction,
            )
        )


def find_dependence(x: Array, names: Sequence[str]) -> Dependence | None:
    """Find an input that others predict better than in a random or a Sobol design of this size.

    Ranks and their squares are tested, in pairs and then jointly, so that nonlinear relations and
    constraints on sums are found too.

    Args:
        x: The design, over (row, input).
        names: The inputs' names.

    Returns:
        The first conclusive dependence, else the first significant one, else None.
    """
    input_count = x.shape[1]
    if input_count < 2:
        return None
    if len(x) > MAX_TESTED_ROWS:
        x = x[create_rng(0).choice(len(x), MAX_TESTED_ROWS, replace=False)]
    row_count = _count_effective_rows(x)
    if row_count < MIN_TESTED_ROWS:
        return None
    has_reused_values = 2 * row_count < len(x)

    dependences = []
    sobol_r_squared = None  # costly, so computed on first use
    for family, regression in enumerate(_regress_ranks(x, row_count)):
        r_squared, input_index, source_index, predictor_count, test_count = regression
        dof = row_count - 1 - predictor_count
        p_value = test_count * special.betainc(dof / 2, predictor_count / 2, max(1 - r_squared, 0))
        adjusted_r_squared = 1 - (1 - r_squared) * (row_count - 1) / dof
        can_warn = family == 0 and not has_reused_values
        significance = WARNING_P_VALUE if can_warn else REJECTION_P_VALUE
        if p_value > significance or adjusted_r_squared < MIN_R_SQUARED:
            continue
        if sobol_r_squared is None:
            sobol_r_squared = _simulate_sobol_r_squared(row_count, input_count, has_reused_values)
        baseline = sobol_r_squared[family]
        if r_squared > min(SOBOL_MARGIN * baseline, (1 + baseline) / 2):
            source = None if source_index is None else names[source_index]
            is_conclusive = p_value < REJECTION_P_VALUE
            dependences.append(
                Dependence(names[input_index], source, float(r_squared), is_conclusive)
            )
    return max(dependences, key=lambda dependence: dependence.is_conclusive, default=None)


def _parse_sample_columns(inputs: Mapping[Any, Any]) -> pd.DataFrame | None:
    """Convert a dict of arrays, and of numbers that fix inputs, to a table. Else return None."""
    numbers = {name: value for name, value in inputs.items() if is_number(value)}
    columns = [value for name, value in inputs.items() if name not in numbers]
    if not all(isinstance(column, np.ndarray | pd.Series) for column in columns):
        return None
    if all(len(column) <= 2 for column in columns):  # two values are bounds
        return None
    constants = {name: parse_number(number, str(name)) for name, number in numbers.items()}
    return pd.DataFrame({**inputs, **constants})


def _list_input_names(inputs: Inputs) -> tuple[str, ...]:
    if isinstance(inputs, Mapping):
        return tuple(map(str, inputs))
    if isinstance(inputs, Sized):
        return tuple(f"x{index}" for index in range(len(inputs)))
    return ()


def _encode_marginal(domain: Domain, name: str, marginal: Marginal) -> Marginal:
    fitted = domain.marginals.get(name)
    if marginal is fitted or not domain.names:
        return marginal
    if isinstance(fitted, Categories) and isinstance(marginal, Categories):
        codes = encode_categories(pd.Series(marginal.levels), fitted, name)
        return Discrete("", np.sort(codes), np.array(marginal.probabilities)[codes.argsort()])
    require(
        not any(
            isinstance(item, Categories) and item.has_text_levels for item in (fitted, marginal)
        ),
        f"Input {name!r} was fitted as {fitted or 'a number'}, so it cannot follow {marginal}.",
    )
    return marginal


def _measure_minor_axis_extrapolation(x_train: Array, x: Array) -> float:
    """Return the largest fraction of `x` beyond `x_train` on a principal axis of low variance."""
    is_varying = np.ptp(x_train, axis=0) > 0
    input_count = is_varying.sum()
    if input_count < 2 or len(x_train) < MIN_RUNS_PER_INPUT * input_count:
        return 0.0
    x_train = x_train[:, is_varying]
    variances, axes = np.linalg.eigh(np.corrcoef(x_train.T))
    minor_axes = axes[:, variances < MAX_MINOR_VARIANCE] / x_train.std(axis=0)[:, None]
    training_scores = x_train @ minor_axes
    lower = training_scores.min(axis=0) - MINOR_AXIS_TOLERANCE
    upper = training_scores.max(axis=0) + MINOR_AXIS_TOLERANCE
    scores = x[:, is_varying] @ minor_axes
    return ((scores < lower) | (scores > upper)).mean(axis=0).max(initial=0)


def _check_independence(x: Array, names: list[str]) -> None:
    """Raise for a conclusive dependence among the columns of `x`, and warn of a significant one."""
    dependence = find_dependence(x, names)
    if dependence is None:
        return
    finding_type = JOINT_DEPENDENCE if dependence.source is None else PAIRWISE_DEPENDENCE
    finding = finding_type.create(
        input=dependence.input, source=dependence.source, r_squared=dependence.r_squared
    )
    require(not dependence.is_conclusive, str(finding))
    warn(finding)


def _check_prior_independence(columns: Mapping[str, Array]) -> None:
    """Raise if a box around the training `columns` would be a prior that they contradict."""
    names = [name for name, column in columns.items() if np.ptp(column)]
    if len(names) < 2:
        return
    dependence = find_dependence(np.column_stack([columns[name] for name in names]), names)
    if dependence and dependence.is_conclusive:
        source = "the set of other inputs" if dependence.source is None else repr(dependence.source)
        raise BayesCardioError(
            "The default prior takes the inputs as independent, but in the training rows "
            f"{source} explains {dependence.r_squared:.0%} of the variation in "
            f"{dependence.input!r}. Pass the priors in inputs= (--bounds and --distribution)."
        )


def _count_effective_rows(x: Array) -> int:
    """Compute Kish's effective size, since replicates and Saltelli designs reuse their values."""
    levels = Levels(x)
    index = int(levels.counts.argmax())
    min_level_count = MIN_SALTELLI_LEVEL_FRACTION * levels.design_point_count / (x.shape[1] + 1)
    if levels.counts[index] < max(MIN_CONTINUOUS_LEVELS, min_level_count):
        return len(x)  # the values repeat because every input is discrete
    return round(len(x) ** 2 / np.square(np.bincount(levels.get_level_indices(index))).sum())


def _regress_ranks(x: Array, effective_row_count: int) -> Iterator[_RankRegression]:
    """Yield the strongest regression of each family of tests.

    The families are pairs of ranks, pairs of ranks or their squares, and, given enough rows, each
    input's rank on the ranks and squares of all the others.
    """
    input_count = x.shape[1]
    ranks = pd.DataFrame(x).rank().to_numpy() - (len(x) + 1) / 2
    features = np.hstack([ranks, ranks**2 - (ranks**2).mean(axis=0)])
    norms = np.linalg.norm(features, axis=0)
    features /= np.where(norms > 0, norms, 1)
    correlation = features.T @ features
    feature_inputs = np.tile(np.arange(input_count), 2)

    pairwise = np.where(feature_inputs[:, None] != feature_inputs, correlation**2, 0)
    for r_squared in (pairwise[:input_count, :input_count], pairwise):
        source, target = feature_inputs[[*np.unravel_index(r_squared.argmax(), r_squared.shape)]]
        pair_count = len(r_squared) * (len(r_squared) - 1) // 2
        yield _RankRegression(r_squared.max(), target, source, 1, pair_count)

    if effective_row_count > 2 * input_count + 5:
        precision = np.linalg.inv(correlation + RIDGE * np.eye(2 * input_count))
        # The inverse of an input's 2 × 2 block is its covariance given all the other inputs.
        indices = np.column_stack([np.arange(input_count), input_count + np.arange(input_count)])
        blocks = precision[indices[:, :, None], indices[:, None, :]]
        joint = 1 - np.linalg.inv(blocks)[:, 0, 0]
        joint[norms[:input_count] == 0] = 0
        predictor_count = 2 * input_count - 2
        yield _RankRegression(joint.max(), int(joint.argmax()), None, predictor_count, input_count)


def _simulate_sobol_r_squared(row_count: int, input_count: int, has_reused_values: bool) -> Array:
    """Return each family's largest R² in Sobol sequences, which correlate some inputs if short."""
    from scipy.stats import qmc

    if has_reused_values:
        # A Saltelli design comes from a sequence with twice the inputs and a power of two rows.
        row_count = 2 ** (row_count.bit_length() - 1)
        input_count *= 2
    max_r_squared = np.zeros(TEST_FAMILY_COUNT)
    for scramble in range(SCRAMBLE_COUNT):
        engine = qmc.Sobol(input_count, rng=create_rng(scramble))
        sequence = engine.random_base2((row_count - 1).bit_length())[:row_count]
        for family, regression in enumerate(_regress_ranks(sequence, row_count)):
            max_r_squared[family] = max(max_r_squared[family], regression.r_squared)
    return max_r_squared


def compute_stretch(marginals: Sequence[Marginal]) -> Array:
    """Compute the factor on each input's normal score, which is 1 for a bounded input."""
    is_unbounded = np.array([np.isinf(marginal.support).any() for marginal in marginals])
    return 1 + is_unbounded * TAIL_STRETCH / np.sqrt(max(is_unbounded.sum(), 1))


def sample_tails(
    marginals: Sequence[Marginal], row_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return a sample with stretched tails, (row, input), and its normalised importance weights."""
    stretch = compute_stretch(marginals)
    scores = special.ndtri(sample_sobol_rows([Interval(0, 1)] * len(marginals), row_count, rng))
    scores *= stretch
    probabilities = special.ndtr(np.clip(scores, -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE))
    weights = special.softmax(-_compute_log_density_ratio(scores, stretch))
    return apply_quantile_functions(marginals, probabilities), weights


def compute_pooled_weights(marginals: Sequence[Marginal], x: Array, tail_fraction: float) -> Array:
    """Weight the rows `x`, of which `tail_fraction` are from `sample_tails` and the rest plain.

    Each weight is the density of the `marginals` over that of the mixture of the two samples.
    """
    stretch = compute_stretch(marginals)
    columns = np.flatnonzero(stretch > 1).tolist()
    scores = special.ndtri([marginals[column].cdf(x[:, column]) for column in columns]).T
    scores = np.clip(scores, -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
    ratio = np.exp(_compute_log_density_ratio(scores, stretch[columns]))
    return 1 / (1 - tail_fraction + tail_fraction * ratio)


def _compute_log_density_ratio(scores: Array, stretch: Array) -> Array:
    """Compute the log of the stretched density over the plain one, at normal `scores`."""
    return scores**2 @ (1 - stretch**-2) / 2 - np.log(stretch).sum()
