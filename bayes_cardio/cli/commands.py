"""The command tree, and the top-level commands.

Typer derives each command's help from its docstring, and each option from its parameter's name.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option, Typer

import bayes_cardio as bc
from bayes_cardio.cli import ap, console, flow, options

TablePath = Annotated[Path, Argument(metavar="TABLE", help="A CSV, text or xlsx table of runs.")]

app = Typer(
    help="Uncertainty quantification for cardiovascular simulations, with checked error bars.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # importing Rich takes longer than all the rest of `--help`
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(flow.app, name="flow")
app.add_typer(ap.app, name="ap")


@app.command("demo")
def run_demo(
    context: Context,
    output_directory: options.Out = Path("bayes-cardio-demo"),
    methods: options.Methods = ["ols,rvm,nuts"],  # noqa: B006
    seed: options.Seed = 0,
) -> None:
    """Fit a synthetic aorta by three methods, and write a report."""
    from bayes_cardio.workflows import fits

    result = fits.run_demo(
        output_directory,
        methods=options.parse_names(methods),
        seed=seed,
        settings=options.format_settings(context),
        on_progress=console.print_progress,
    )
    console.present_fits(result)


@app.command("run")
def run_study(
    context: Context,
    study_path: Annotated[
        Path | None, Argument(metavar="[STUDY]", help="The study's TOML file.")
    ] = None,
    output_directory: options.Out = Path("results/study"),
    example: Annotated[
        Literal["aorta", "cells"] | None,
        Option(help="Copy an example study to --out, and run it. aorta needs svzerod."),
    ] = None,
    results_path: Annotated[
        Path | None,
        Option("--results", metavar="TABLE", help="The inputs and outputs of finished runs."),
    ] = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    allow_stale: options.AllowStale = False,
    retry: Annotated[bool, Option("--retry", help="Repeat the runs that failed before.")] = False,
    prob: options.Prob = 0.9,
) -> None:
    """Run a study: simulate, fit, propagate and report. It resumes if interrupted."""
    from bayes_cardio.workflows import study

    result = study.run_study(
        study_path,
        output_directory,
        example=example,
        results_path=results_path,
        workers=workers,
        timeout=timeout,
        retry=retry,
        allow_stale=allow_stale,
        prob=prob,
        on_progress=console.print_progress,
    )
    paths = {"Surrogates": result.directory.path / study.MODELS_DIRECTORY}
    if results_path is None:
        paths["Runs"] = result.directory.path / study.RUNS_FILE
    console.present_study(result, options.format_settings(context), paths)


@app.command("design")
def write_design(
    study_path: Annotated[Path, Argument(metavar="STUDY", help="The study's TOML file.")],
    output_path: options.OutCsv = None,
) -> None:
    """Write a study's design as CSV, for a solver that you run yourself."""
    from bayes_cardio.workflows import study

    design = study.create_study_design(study_path, output_path)
    if output_path is None:
        bc.tables.write(design, sys.stdout)
    else:
        console.print_result(
            f"Design: {output_path}",
            "Add a column for each output, and pass the table to `run --results`.",
        )


@app.command("fit")
def fit_table(
    context: Context,
    table_path: TablePath,
    *,
    output_directory: options.Out,
    outputs: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The columns to predict.  [default: other numeric columns]"),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The columns to predict from.  [default: all other columns]"),
    ] = None,
    methods: options.Methods = ["rvm,auto"],  # noqa: B006
    degree: options.Degree = "auto",
    q_norm: Annotated[
        float, Option(help="Hyperbolic truncation: below 1, it drops high-degree interactions.")
    ] = 1.0,
    interaction: Annotated[
        int | None,
        Option(metavar="N", help="The maximum number of inputs in a term.  [default: no limit]"),
    ] = None,
    bounds: options.Bounds = None,
    distributions: options.Distributions = None,
    output_bounds: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]LOW:HIGH",
            help="An output's range; an empty end is unbounded. Without NAME, all other outputs.",
        ),
    ] = None,
    failed_values: Annotated[
        list[str] | None,
        Option(
            "--failed-value",
            metavar="[NAME=]VALUE",
            help="A number that marks a failed value. Without NAME, in any output.",
        ),
    ] = None,
    categories: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Numeric inputs that are categorical.  [default: none]"),
    ] = None,
    groups: Annotated[
        str | None,
        Option(metavar="NAME", help="A column of run labels. Each run is held out whole."),
    ] = None,
    noise: Annotated[
        str | None,
        Option(
            metavar="NAME",
            callback=options.check_noise_model,
            help="The noise model, such as independent, varying, student, or ar1 for a group's "
            "consecutive steps.  [default: independent; the method auto selects one]",
        ),
    ] = None,
    folds: Annotated[
        int, Option(min=2, metavar="N", help="The number of cross-validation folds.")
    ] = 5,
    test_path: Annotated[
        Path | None,
        Option("--test", metavar="TABLE", help="Score on these rows, not by cross-validation."),
    ] = None,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Fit columns of a table, with held-out scores and Sobol indices."""
    from bayes_cardio.workflows import fits

    result = fits.fit_table(
        table_path,
        output_directory,
        outputs=partial(options.parse_names, outputs),
        inputs=partial(options.parse_names, inputs),
        categories=partial(options.parse_names, categories),
        distributions=partial(options.parse_marginals, bounds, distributions),
        output_bounds=partial(options.parse_output_bounds, output_bounds),
        failed_values=partial(options.parse_failed_values, failed_values),
        group_column=groups,
        methods=options.parse_names(methods),
        fold_count=folds,
        test_path=test_path,
        prob=prob,
        settings=options.format_settings(context),
        on_progress=console.print_progress,
        degree=options.parse_degree(degree),
        q_norm=q_norm,
        interaction=interaction,
        noise=noise,
        seed=seed,
    )
    console.present_fits(result)


@app.command("predict")
def predict_table(
    fit_path: Annotated[Path, Argument(metavar="FIT", help="A saved fit, such as results/rvm.nc.")],
    table_path: TablePath,
    output_path: options.OutCsv = None,
    prob: options.Prob = 0.9,
) -> None:
    """Predict the rows of a table with a saved fit, as CSV."""
    from bayes_cardio.workflows import fits

    table = fits.predict_table(fit_path, table_path, output_path, prob)
    if output_path is None:
        bc.tables.write(table, sys.stdout)
    else:
        console.print_result(f"Predictions: {output_path}")


@app.command("propagate")
def propagate_model(
    context: Context,
    model_path: Annotated[
        Path, Argument(metavar="MODEL", help="A saved fit, emulator or vessel model.")
    ],
    output_directory: options.Out = Path("results/propagate"),
    bounds: options.Bounds = None,
    distributions: options.Distributions = None,
    samples_path: Annotated[
        Path | None,
        Option("--samples", metavar="FILE", help="A table of inputs, or a saved calibration."),
    ] = None,
    thresholds: Annotated[
        list[str] | None,
        Option(
            "--threshold", metavar="[NAME=]VALUE", help="Report the probability of exceeding it."
        ),
    ] = None,
    quantiles: Annotated[
        str, Option(metavar="P,P", help="The probabilities of the output quantiles.")
    ] = "0.05,0.5,0.95",
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Compute a saved model's output distributions, under its own inputs or others."""
    from bayes_cardio.workflows import study

    result = study.propagate_model(
        model_path,
        output_directory,
        distributions=partial(options.parse_marginals, bounds, distributions),
        samples_path=samples_path,
        thresholds=partial(options.parse_thresholds, thresholds),
        probabilities=options.parse_names([quantiles]),
        prob=prob,
        seed=seed,
    )
    console.present_study(result, options.format_settings(context), {})


@app.command("calibrate")
def calibrate_model(
    context: Context,
    model_path: Annotated[
        Path, Argument(metavar="MODEL", help="A saved model, or a study's TOML file.")
    ],
    targets_path: options.TargetsPath,
    output_directory: options.Out = Path("results/calibrate"),
    bounds: options.Bounds = None,
    distributions: options.Distributions = None,
    noise: options.CalibrationNoise = None,
    method: options.CalibrationMethod = "surrogate",
    max_runs: options.MaxRuns = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    allow_stale: options.AllowStale = False,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Infer the posterior of a model's inputs from measurements of its outputs."""
    from bayes_cardio.workflows import calibration

    options.check_prob(prob)
    result = calibration.calibrate_model(
        model_path,
        targets_path,
        output_directory,
        priors=partial(options.parse_marginals, bounds, distributions),
        workers=workers,
        timeout=timeout,
        noise=options.parse_calibration_noise(noise),
        method=method,
        runs=max_runs,
        allow_stale=allow_stale,
        seed=seed,
    )
    console.present_calibration(result, prob, options.format_settings(context))


@app.command("report")
def write_report(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="The --out of a command, or fits saved from Python.")
    ],
    test_path: Annotated[
        Path | None, Option("--test", metavar="TABLE", help="Held-out rows to score the fits on.")
    ] = None,
) -> None:
    """Write report.html for a directory of results."""
    from bayes_cardio.io.files import REPORT_WRITER, OutputDirectory
    from bayes_cardio.report.builders import write_directory_report

    test = None if test_path is None else bc.tables.read(test_path)
    page = write_directory_report(OutputDirectory(directory, REPORT_WRITER, [test_path]), test)
    console.print_result(f"Report: {page.resolve()}")
