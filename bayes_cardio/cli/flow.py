"""The ``flow`` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Context, Option, Typer

from bayes_cardio.cli import console, options
from bayes_cardio.errors import BayesCardioError

VesselPath = Annotated[
    Path, Argument(metavar="VESSEL", help="The file or directory from `flow condense`.")
]

app = Typer(help="Pressure and flow at the faces of a vessel.", no_args_is_help=True)


def _check_method(name: str) -> str:
    """Validate ``--method`` as Typer's callback. An unregistered name is a usage error."""
    from bayes_cardio.surrogates.methods import resolve_method

    try:
        resolve_method(name)
    except BayesCardioError as error:
        raise BadParameter(str(error)) from error
    return name


@app.command("fit")
def fit_flow(
    context: Context,
    pressure_path: Annotated[
        Path, Argument(metavar="PRESSURE", help="The pressure file, or one file that holds both.")
    ],
    flow_path: Annotated[Path | None, Argument(metavar="FLOW", help="The flow file.")] = None,
    *,
    output_directory: options.Out,
    methods: options.Methods = ["ols,rvm,nuts"],  # noqa: B006
    degree: options.Degree = "1",
    period: Annotated[
        int | None, Option(metavar="STEPS", help="The cardiac period.  [default: detected]")
    ] = None,
    transient: Annotated[
        int | None,
        Option(metavar="STEPS", help="The initial transient to exclude.  [default: detected]"),
    ] = None,
    train_share: Annotated[
        float | None,
        Option(help="Train on this random fraction of the steps.  [default: split by cycles]"),
    ] = None,
    model_path: Annotated[
        Path | None, Option("--model", metavar="JSON", help="The 0D model, which names the faces.")
    ] = None,
    inlets: Annotated[
        list[str] | None, Option(metavar="FACES", help="A table's inlets.  [default: detected]")
    ] = None,
    run_index: Annotated[
        int | None,
        Option("--run", metavar="N", help="The run in svZeroD_data, from 0.  [default: last]"),
    ] = None,
    noise: Annotated[
        str | None,
        Option(
            metavar="NAME",
            callback=options.check_noise_model,
            help="The noise model, such as independent, ar1, varying or student.  "
            "[default: ar1 for a single cycle, otherwise selected]",
        ),
    ] = None,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Fit each face's flow to the pressures of one run.

    The surrogate describes that run's boundary conditions. For a vessel that runs under new ones,
    use `flow condense`.
    """
    from bayes_cardio.workflows import fits

    result = fits.fit_flow(
        pressure_path,
        flow_path,
        output_directory,
        model_path=model_path,
        inlets=options.parse_names(inlets),
        run_index=run_index,
        methods=options.parse_names(methods),
        degree=options.parse_degree(degree),
        period=period,
        transient=transient,
        train_share=train_share,
        noise=noise,
        prob=prob,
        seed=seed,
        settings=options.format_settings(context),
        on_progress=console.print_progress,
    )
    console.present_fits(result)


@app.command("condense")
def condense_runs(
    run_paths: Annotated[
        list[Path],
        Argument(
            metavar="RUNS...",
            help="For each run, its file, or its pressure file and then its flow file.",
        ),
    ],
    output_directory: options.Out,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            callback=_check_method,
            help="The inference method, such as rvm, ols or nuts.",
        ),
    ] = "rvm",
    inlets: Annotated[
        list[str] | None,
        Option("--inlet", metavar="FACES", help="The inlet, or several.  [default: detected]"),
    ] = None,
    time_step: Annotated[
        float | None,
        Option(help="The time between saved steps, for files without times or with step numbers."),
    ] = None,
    model_path: Annotated[
        Path | None,
        Option(
            "--model",
            help="An svZeroDSolver JSON file. It names the faces, and the proposed next run starts "
            "from it.",
        ),
    ] = None,
    noise: Annotated[
        Literal["auto", "independent", "ar1"],
        Option(help="The noise model. auto selects ar1 where that suits the runs."),
    ] = "auto",
    seed: options.Seed = 0,
) -> None:
    """Fit a reduced-order vessel that can run under new boundary conditions."""
    from bayes_cardio.flow.schema import is_whole_model
    from bayes_cardio.report.builders.models import build_vessel_report
    from bayes_cardio.workflows import vessel

    result = vessel.condense_runs(
        run_paths,
        output_directory,
        model_path=model_path,
        inlets=options.parse_names(inlets),
        seed=seed,
        method=method,
        time_step=time_step,
        noise=noise,
    )
    paths = {"Vessel": result.directory.path / vessel.VESSEL_FILE}
    if result.next_run_path is not None:
        label = "Its conditions (for a whole model, pass --model)"
        if is_whole_model(result.plan.conditions.model):
            label = "The model to run"
        paths[label] = result.next_run_path
    settings = {
        "runs": ", ".join(map(str, run_paths)),
        "method": method,
        "noise": result.vessel.validation.attrs["noise"],
        "seed": seed,
    }
    tables = {"For the next run, multiply the outlets' elements by": result.plan.factors}
    report = build_vessel_report(result.vessel, result.plan)
    console.present_report(report, result.directory, settings, paths, tables)


@app.command("simulate")
def simulate_vessel(
    vessel_path: VesselPath,
    model_path: Annotated[
        Path,
        Argument(metavar="MODEL", help="An svZeroDSolver JSON file, for its boundary_conditions."),
    ],
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="The directory for the cycle, its draws and figures."),
    ] = None,
    step_count: Annotated[
        int | None,
        Option("--steps", help="Time steps in the cycle.  [default: the runs', and at least 100]"),
    ] = None,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Run a condensed vessel to its periodic state under new boundary conditions."""
    from bayes_cardio.report.builders.models import build_cycle_summary, write_waveform_figures
    from bayes_cardio.workflows import vessel

    result = vessel.simulate_vessel(
        vessel_path, model_path, output_directory, step_count=step_count, prob=prob, seed=seed
    )
    console.print_bullets(result.vessel.findings)
    title = f"One periodic cycle, with the mean width of the {prob:.0%} credible bands"
    console.print_table(build_cycle_summary(result.cycle), title)
    if result.directory is None:
        console.print_result("Pass --out DIR to save the waveforms.")
        return
    write_waveform_figures(result.cycle, result.directory)
    console.print_result(
        f"Cycle: {result.directory.path / vessel.CYCLE_FILE}",
        f"Draws: {result.directory.path / vessel.DRAWS_FILE}",
    )


@app.command("export")
def export_vessel(
    vessel_path: VesselPath,
    model_path: Annotated[
        Path | None,
        Argument(
            metavar="[MODEL]",
            help="A JSON file with boundary_conditions.  [default: the first run's]",
        ),
    ] = None,
    output_path: Annotated[
        Path, Option("--out", metavar="JSON", help="The network file to write.")
    ] = Path("network.json"),
) -> None:
    """Write a condensed vessel as an svZeroDSolver network."""
    from bayes_cardio.workflows import vessel

    result = vessel.export_vessel(vessel_path, output_path, model_path)
    if result.vessel.warning:
        console.print_bullets([result.vessel.warning])
    console.print_bullets(result.export.findings)
    console.print_result(f"Network: {output_path}")


@app.command("calibrate")
def calibrate_outlets(
    context: Context,
    model_path: Annotated[
        Path, Argument(metavar="MODEL", help="An svZeroDSolver JSON file, or a condensed vessel.")
    ],
    targets_path: options.TargetsPath,
    units: Annotated[Literal["cgs", "SI", "mmHg"], Option(help="The model's unit system.")],
    output_directory: options.Out = Path("results/flow-calibrate"),
    conditions_path: Annotated[
        Path | None,
        Option(
            "--model",
            help="For a vessel, the JSON of its inflow and outlets.  [default: its first run's]",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERNS",
            help="The parameters to calibrate.  [default: each outlet's R and C]",
        ),
    ] = None,
    sigma: options.Sigma = 0.5,
    noise: options.CalibrationNoise = None,
    method: options.CalibrationMethod = "surrogate",
    max_runs: options.MaxRuns = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    allow_stale: options.AllowStale = False,
    prob: options.Prob = 0.9,
    seed: options.Seed = 0,
) -> None:
    """Calibrate outlets to clinical targets: pressures, flows and flow shares."""
    from bayes_cardio.workflows import calibration

    options.check_prob(prob)
    result = calibration.calibrate_outlets(
        model_path,
        targets_path,
        output_directory,
        units,
        conditions_path=conditions_path,
        patterns=options.parse_names(inputs),
        sigma=sigma,
        workers=workers,
        noise=options.parse_calibration_noise(noise),
        method=method,
        runs=max_runs,
        timeout=timeout,
        allow_stale=allow_stale,
        seed=seed,
    )
    console.present_calibration(result, prob, options.format_settings(context))
