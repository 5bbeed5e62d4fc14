"""Held-out accuracy of ``bc.flow.study``: ``python -m benchmarks.flow_study [RUN ...]``.

The 3D and the synthetic aorta are always studied. Each RUN is a file of pressures and flows.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xarray as xr

import bayes_cardio as bc
from benchmarks.markdown import print_records
from benchmarks.measurement import is_covered

CLOSED_FORM_METHODS = ("ols", "rvm")
NOISE_MODELS = ("independent", "varying", "ar1")
AORTA_PERIOD = 100  # steps
SCORE_HEADINGS = {"rmse": "Error", "coverage": "90% coverage", "width": "Width"}


def report_methods(study: bc.flow.Study) -> None:
    x_test = study.x.iloc[study.test]
    y_test = study.y.values[study.test]
    ols_errors = study.comparison["rmse"].sel(fit="ols")
    records = []
    for method, fit in study.fits.items():
        scores = study.comparison.sel(fit=method)
        means = scores.mean("output")
        quarters = np.array_split(is_covered(y_test, fit.predict(x_test)), 4)
        records.append(
            {
                "Method": method,
                "Error": f"{means['rmse']:.2%}",
                "Largest ratio to OLS's error": f"{(scores['rmse'] / ols_errors).max():.2f}",
                "90% coverage": f"{means['coverage']:.1%}",
                "By quarter": ", ".join(f"{quarter.mean():.1%}" for quarter in quarters),
            }
        )
    print_records("Methods", records)
    print()
    for method, fit in study.fits.items():
        print(f"{method}: {fit.convergence}")


def report_noise_models(runs: Mapping[str, xr.Dataset]) -> None:
    records = []
    for name, run in runs.items():
        for noise in NOISE_MODELS:
            study = bc.flow.study(run, methods=CLOSED_FORM_METHODS, noise=noise)
            record = {"Run": name, "Noise": noise}
            for score, heading in SCORE_HEADINGS.items():
                ols_mean, rvm_mean = study.comparison[score].mean("output").values
                record[f"{heading}, OLS / RVM"] = f"{ols_mean:.1%} / {rvm_mean:.1%}"
            records.append(record)
    print_records("Noise", records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--no-nuts", action="store_true", help="fit by OLS and the RVM only")
    arguments = parser.parse_args()
    aorta = bc.flow.read(*bc.datasets.aorta())
    methods = CLOSED_FORM_METHODS if arguments.no_nuts else (*CLOSED_FORM_METHODS, "nuts")
    report_methods(bc.flow.study(aorta, methods=methods))
    runs = {
        "aorta": aorta,
        "synthetic aorta": bc.flow.read(*bc.datasets.synthetic_aorta()),
        "aorta, last cycle alone": aorta.isel(step=slice(-AORTA_PERIOD, None)),
    }
    report_noise_models(runs | {path.name: bc.flow.read(path) for path in arguments.runs})


if __name__ == "__main__":
    main()
