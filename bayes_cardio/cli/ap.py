"""The ``ap`` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from bayes_cardio.cli import console, options
from bayes_cardio.findings import FindingType, Severity

Amplitude = Annotated[float, Option(help="The stimulus current, pA/pF. Negative depolarises.")]
Start = Annotated[float, Option(help="The stimulus onset in each cycle, ms.")]
Width = Annotated[float, Option(help="The stimulus duration, ms.")]
Beats = Annotated[int, Option(help="The number of stimuli.")]
CycleLength = Annotated[float, Option(help="The time between stimuli, ms.")]

UNSURE_CELL_COUNT = FindingType(
    "unsure_cell_count", Severity.INFO, "{count:,} of {cell_count:,} cells are flagged unsure."
)

app = Typer(help="Action potentials: simulate, emulate and calibrate them.", no_args_is_help=True)


@app.command("simulate")
def simulate_population(
    scales_path: Annotated[
        Path | None,
        Argument(
            metavar="[SCALES]",
            help="Scale factors, a row for each cell.  [default: a log-normal sample]",
        ),
    ] = None,
    output_directory: options.Out = Path("results/ap-simulate"),
    cell_count: Annotated[int, Option("--cells", help="The sample size.")] = 1000,
    sd: Annotated[float, Option(help="The SD of the sampled factors, whose mean is 1.")] = 0.3,
    amplitude: Amplitude = -20,
    start: Start = 10,
    width: Width = 2,
    beats: Beats = 1,
    cycle_length: CycleLength = 1000,
    record: Annotated[int, Option(help="The number of final beats to record.")] = 1,
    duration: Annotated[
        float | None, Option(help="The trace length, ms.  [default: 500, or the recorded cycles]")
    ] = None,
    sampling: Annotated[float, Option(help="The time between frames, ms.")] = 0.5,
    use_csv: Annotated[bool, Option("--csv", help="Write the traces as CSV, not netCDF.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Simulate a population of Courtemanche-Ramirez-Nattel cells."""
    from bayes_cardio.report.builders.models import build_population_report
    from bayes_cardio.workflows import ap

    result = ap.simulate_population(
        scales_path,
        output_directory,
        cell_count=cell_count,
        sd=sd,
        seed=seed,
        use_csv=use_csv,
        amplitude=amplitude,
        start=start,
        width=width,
        beats=beats,
        cycle_length=cycle_length,
        record=record,
        duration=duration,
        sampling=sampling,
    )
    settings: dict[str, object] = {"cells": cell_count, "sd": sd, "seed": seed}
    if scales_path is not None:
        settings = {"scales": str(scales_path)}
    paths = {"Traces": result.traces_path, "Features": result.features_path}
    report = build_population_report(result.traces, result.features)
    console.present_report(report, result.directory, settings | result.protocol.settings, paths)


@app.command("emulate")
def fit_emulators(
    parameters_path: Annotated[
        Path | None,
        Argument(
            metavar="[PARAMETERS]",
            help="A table with a row for each cell.  [default: simulate cells]",
        ),
    ] = None,
    traces_path: Annotated[
        Path | None, Argument(metavar="[TRACES]", help="Their traces: a table, or netCDF.")
    ] = None,
    output_directory: options.Out = Path("results/ap-emulate"),
    variants: Annotated[
        list[str] | None,
        Option("--variant", help="learned (the default) or M1 to M4. Repeat to compare."),
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option("--method", help="rvm (the default), ols or nuts. Repeat to compare."),
    ] = None,
    embedding: Annotated[str | None, Option(help="pca, pca-z, pca-weighted or lle.")] = None,
    components: Annotated[int | None, Option(help="The dimension of the embedding.")] = None,
    degree: Annotated[int | None, Option(help="The degree of the Legendre terms.")] = None,
    members: Annotated[int, Option(help="The number of neural networks to average.")] = 8,
    cell_count: Annotated[
        int, Option("--cells", help="The number of cells to simulate, without tables.")
    ] = 1250,
    test_fraction: Annotated[
        float, Option("--test", help="The fraction of the cells to hold out for scoring.")
    ] = 0.2,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Fit an emulator, and score it on held-out cells."""
    from bayes_cardio.report.builders.models import build_emulation_report
    from bayes_cardio.workflows import ap

    result = ap.fit_emulators(
        parameters_path,
        traces_path,
        output_directory,
        variants=variants or ["learned"],
        methods=methods or ["rvm"],
        cell_count=cell_count,
        test_fraction=test_fraction,
        prob=prob,
        seed=seed,
        on_progress=console.print_progress,
        embedding=embedding,
        components=components,
        degree=degree,
        members=members,
    )
    settings: dict[str, object] = {}
    if traces_path is not None:
        settings = {"parameters": str(parameters_path), "traces": str(traces_path)}
    settings |= {"test": test_fraction, "prob": prob}
    paths = {"Emulator": ", ".join(map(str, result.paths))}
    console.present_report(build_emulation_report(result, prob), result.directory, settings, paths)


@app.command("predict")
def predict_traces(
    emulator_path: Annotated[
        Path, Argument(metavar="EMULATOR", help="A file that `ap emulate` wrote.")
    ],
    parameters_path: Annotated[
        Path, Argument(metavar="PARAMETERS", help="A table with a row for each cell.")
    ],
    output_directory: options.Out = Path("results/ap-predict"),
    prob: options.Prob = 0.9,
) -> None:
    """Predict traces and their credible bands with a saved emulator."""
    from bayes_cardio.workflows import ap

    predicted = ap.predict_traces(emulator_path, parameters_path, output_directory, prob)
    is_unsure = predicted["unsure"]
    console.print_result(
        UNSURE_CELL_COUNT.create(count=int(is_unsure.sum()), cell_count=len(is_unsure)),
        f"Predictions: {output_directory}",
    )


@app.command("calibrate")
def calibrate_cell(
    context: Context,
    data_path: Annotated[
        Path,
        Argument(
            metavar="DATA", help="A trace in ms and mV; or features, as output, value and sd."
        ),
    ],
    output_directory: options.Out = Path("results/ap-calibrate"),
    noise_sd: Annotated[
        float | None, Option(help="The noise SD of a trace, mV.  [default: inferred]")
    ] = None,
    inputs: Annotated[
        list[str] | None, Option(metavar="NAMES", help="The factors to calibrate.  [default: all]")
    ] = None,
    sigma: options.Sigma = 0.3,
    amplitude: Amplitude = -20,
    start: Start = 10,
    width: Width = 2,
    beats: Beats = 1,
    cycle_length: CycleLength = 1000,
    noise: options.CalibrationNoise = None,
    method: options.CalibrationMethod = "surrogate",
    max_runs: options.MaxRuns = None,
    timeout: options.Timeout = None,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Infer an atrial cell's conductances from its action potential or its features."""
    from bayes_cardio.workflows import calibration

    options.check_prob(prob)
    protocol = {
        "amplitude": amplitude,
        "start": start,
        "width": width,
        "beats": beats,
        "cycle_length": cycle_length,
    }
    result = calibration.calibrate_cell(
        data_path,
        output_directory,
        protocol=protocol,
        noise_sd=noise_sd,
        patterns=options.parse_names(inputs),
        sigma=sigma,
        noise=options.parse_calibration_noise(noise),
        method=method,
        runs=max_runs,
        timeout=timeout,
        seed=seed,
    )
    console.present_calibration(result, prob, options.format_settings(context))
