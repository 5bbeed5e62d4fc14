"""Missing output values: exclude the failed runs, and report where values are missing."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import Table
from bayes_cardio.errors import format_list, require
from bayes_cardio.findings import Finding, FindingType, Severity

# The probability that failures at random rows are reported as clustered, over all inputs.
CLUSTERING_SIGNIFICANCE = 2e-3
MAX_LISTED_COUNT = 8  # of the rows, outputs or clusters that the messages name

NAN_ROWS_EXCLUDED = FindingType(
    "nan_rows_excluded",
    Severity.WARNING,
    "{count:,} of {row_count:,} rows have a NaN output, and are excluded as failed runs "
    "({index_name} {labels}).",
)
FAILURES_CLUSTERED = FindingType(
    "failures_clustered",
    Severity.WARNING,
    "The failed runs cluster where {description}. The surrogate extrapolates there, to outputs "
    "that may not exist. Fix those runs, or narrow the input ranges.",
)
OUTPUTS_PARTLY_MISSING = FindingType(
    "outputs_partly_missing",
    Severity.WARNING,
    "Some of the {row_count:,} rows lack a value of {description}. Each output is fitted to the "
    "rows in which it has a value.",
)
MISSING_VALUES_CLUSTERED = FindingType(
    "missing_values_clustered",
    Severity.WARNING,
    "The missing values of {outputs} cluster where {description}. The surrogate extrapolates "
    "there, to values that may not exist, and its statistics include them.",
)
# The clauses of a cluster's description, one for each input.
IN_CATEGORY = FindingType("in_category", Severity.INFO, "{input} is {category!r}")
IN_INTERVAL = FindingType(
    "in_interval",
    Severity.INFO,
    "{input} is about {median:.3g} (mostly {lower:.3g} to {upper:.3g})",
)
IN_TAILS = FindingType("in_tails", Severity.INFO, "{input} is near either end of its range")


def drop_failed_rows(x: Table, is_failed: Array) -> tuple[Table, list[Finding]]:
    """Return the rows of `x` outside the mask `is_failed`, and findings about the others."""
    if not is_failed.any():
        return x, []
    require(
        not is_failed.all(),
        f"Each of the {len(x):,} rows has a NaN output. Omit any output that is always NaN.",
    )
    labels = pd.RangeIndex(len(x)) if x.labels is None else x.labels
    findings = [
        NAN_ROWS_EXCLUDED.create(
            count=int(is_failed.sum()),
            row_count=len(x),
            index_name=str(labels.name or "row"),
            labels=format_list(labels[is_failed], MAX_LISTED_COUNT, str),
        )
    ]
    if clauses := _locate_failures(x, is_failed):
        findings.append(_create_cluster_finding(FAILURES_CLUSTERED, clauses))
    return replace(x, labels=labels).select_rows(~is_failed), findings


def describe_missing_values(x: Table, y: Table) -> list[Finding]:
    """Return findings with each output's count of NaN, and the regions in which they cluster."""
    is_missing = np.isnan(y.values)
    if not is_missing.any():
        return []
    all_counts = zip(y.names, is_missing.sum(axis=0).tolist(), strict=True)
    counts = {name: count for name, count in all_counts if count}
    items = [f"{name!r} ({count:,} missing)" for name, count in counts.items()]
    description = format_list(items, MAX_LISTED_COUNT, str)
    findings = [
        OUTPUTS_PARTLY_MISSING.create(counts=counts, row_count=len(x), description=description)
    ]
    patterns = [item for item in group_equal_columns(is_missing) if is_missing[:, item[0]].any()]
    patterns.sort(key=lambda outputs: -is_missing[:, outputs[0]].sum())
    for outputs in patterns[:MAX_LISTED_COUNT]:
        if clauses := _locate_failures(x, is_missing[:, outputs[0]]):
            names = format_list([y.names[output] for output in outputs], MAX_LISTED_COUNT)
            finding = _create_cluster_finding(MISSING_VALUES_CLUSTERED, clauses, outputs=names)
            findings.append(finding)
    return findings


def group_equal_columns(mask: Array) -> list[Array]:
    """Return the indices of each set of equal columns of `mask`, in order of first appearance."""
    groups: dict[bytes, list[int]] = {}
    for index, column in enumerate(mask.T):
        groups.setdefault(column.tobytes(), []).append(index)
    return [np.array(indices) for indices in groups.values()]


def _create_cluster_finding(
    finding_type: FindingType, clauses: list[Finding], **values: str
) -> Finding:
    region = [{"code": clause.code, **clause.values} for clause in clauses]
    description = " and ".join(map(str, clauses))
    return finding_type.create(region=region, description=description, **values)


def _locate_failures(x: Table, is_failed: Array) -> list[Finding]:
    """Describe each input whose ranks, or distances from the middle rank, differ at failed rows."""
    from scipy import stats

    def is_significant(statistics: Array) -> Array:
        p_values = stats.ks_2samp(statistics[is_failed], statistics[~is_failed]).pvalue
        return p_values * 2 * len(x.names) < CLUSTERING_SIGNIFICANCE  # Bonferroni's correction

    ranks = stats.rankdata(x.values, axis=0)
    differs_in_location = is_significant(ranks)
    differs_in_spread = is_significant(abs(ranks - ranks.mean(axis=0)))
    clauses = []
    for index in np.flatnonzero(differs_in_location | differs_in_spread):
        name = x.names[index]
        values = x.values[is_failed, index]
        is_central = abs(ranks[is_failed, index] - len(x) / 2).mean() < len(x) / 4
        if categories := x.categories.get(name):
            mode_index = categories.positions(np.array([stats.mode(values).mode]))[0]
            clauses.append(IN_CATEGORY.create(input=name, category=categories.levels[mode_index]))
        elif differs_in_location[index] or is_central:
            lower, median, upper = np.quantile(values, [0.1, 0.5, 0.9], method="nearest").tolist()
            clauses.append(IN_INTERVAL.create(input=name, median=median, lower=lower, upper=upper))
        else:
            clauses.append(IN_TAILS.create(input=name))
    return clauses
