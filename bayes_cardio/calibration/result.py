"""The result of `calibrate`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pandas as pd
import xarray as xr

from bayes_cardio.core.labels import check_probability
from bayes_cardio.findings import Finding
from bayes_cardio.io.serialization import declare_keys, decode_record, encode_record
from bayes_cardio.io.storage import StoredResult
from bayes_cardio.surrogates.basis import Basis

SLASH = "\N{DIVISION SLASH}"  # in place of "/", which separates the groups of a tree


@declare_keys(
    groups=None,
    converged="converged",
    matches="matches",
    runs="runs",
    findings="verdict",
    most_probable="most_probable",
    effective_share="effective_share",
    pareto_k="pareto_k",
    log_evidence="log_evidence",
    method="method",
)
@dataclass(frozen=True, eq=False, repr=False)
class Calibration(StoredResult):
    """The posterior of a model's inputs. `calibrate` returns one, and `propagate` accepts one.

    Attributes:
        groups: ArviZ's groups, by name. `constant_data` holds any noise SDs that were passed.
        converged: Whether the chains mixed, and runs of the model itself validated the draws.
        matches: Whether the model can match the data within the noise and the priors, and passes
            the posterior predictive checks.
        runs: The number of simulator runs, including those for validation. 0 for a fitted model.
        findings: The verdict as `Finding` records, worst first. It holds every warning.
        most_probable: The inputs of the run with the highest posterior density. For a lognormal
            prior, that is the density of the logarithm.
        effective_share: The relative effective sample size of the validation draws' importance
            weights, from 0 to 1.
        pareto_k: The shape parameter of a generalised Pareto fit to those weights' tail. It is
            NaN for "smc", which has no surrogate to validate.
        log_evidence: The log marginal likelihood of the data. Its difference between two models of
            the same data is their log Bayes factor. It is NaN in files that did not store it.
        method: "surrogate" or "smc".
    """

    groups: Mapping[str, xr.Dataset]
    converged: bool
    matches: bool
    runs: int
    findings: list[Finding]
    most_probable: dict[str, float]
    effective_share: float
    pareto_k: float
    log_evidence: float
    method: str

    stored_kind = "calibration"

    @property
    def verdict(self) -> list[str]:
        """The messages of the `findings`."""
        return list(map(str, self.findings))

    @property
    def posterior(self) -> xr.Dataset:
        """A variable for each inferred input and noise parameter, over (chain, draw)."""
        return self.groups["posterior"]

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Summarise each input's posterior and prior.

        Args:
            prob: The probability of the equal-tailed credible intervals.

        Returns:
            A row for each input, in its units: the posterior mean `estimate`, `sd`, `lower`,
            `upper`, `most_probable`, `prior_lower` and `prior_upper`.
        """
        check_probability(prob)
        posterior = self.posterior.to_dataframe()
        prior = self.groups["prior"].to_dataframe()
        columns = {
            "estimate": posterior.mean(),
            "sd": posterior.std(),
            "lower": posterior.quantile((1 - prob) / 2),
            "upper": posterior.quantile((1 + prob) / 2),
            "most_probable": pd.Series(self.most_probable),
            "prior_lower": prior.quantile((1 - prob) / 2),
            "prior_upper": prior.quantile((1 + prob) / 2),
        }
        return pd.DataFrame(columns, posterior.columns).rename_axis("input")

    def to_datatree(self) -> xr.DataTree:
        """Convert to a tree for ArviZ.

        Returns:
            The `groups`: `posterior`, `prior`, `posterior_predictive`, `observed_data`,
            `sample_stats`, `log_likelihood`, `log_prior`, `residuals` and any `constant_data`. The
            other attributes are in `attrs`, as JSON.
        """
        groups = {name: _replace_in_names(group, "/", SLASH) for name, group in self.groups.items()}
        tree = xr.DataTree.from_dict(groups)
        summary = encode_record(self) | {"verdict": self.verdict}  # messages only
        tree.attrs = {
            "calibration": json.dumps(summary),
            "findings": json.dumps([finding.to_dict() for finding in self.findings]),
        }
        return tree

    def to_stored(self) -> xr.DataTree:
        """Return the result of `to_datatree`, so that ArviZ can open the file too."""
        return self.to_datatree()

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Basis | None = None) -> Self:
        """Rebuild a calibration from the contents of its file. Users call `bc.load`."""
        groups = {
            name: _replace_in_names(child.to_dataset(), SLASH, "/")
            for name, child in tree.children.items()
        }
        summary = json.loads(tree.attrs["calibration"])
        findings = list(map(Finding.from_dict, json.loads(tree.attrs["findings"])))
        return decode_record(cls, summary, groups=groups, findings=findings)

    def __repr__(self) -> str:
        return "\n".join([*self.verdict, self.summary().to_string(float_format="{:.4g}".format)])


def _replace_in_names(group: xr.Dataset, old: str, new: str) -> xr.Dataset:
    names = [name for name in group.variables if old in str(name)]
    return group.rename({name: str(name).replace(old, new) for name in names})
