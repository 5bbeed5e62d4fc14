"""Draw the figures of the README and the manual: ``python docs/make_figure.py``."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import bayes_cardio as bc
from bayes_cardio.report import style
from bayes_cardio.report.plots.analysis import draw_bands, draw_indices
from bayes_cardio.workflows.study_file import StudyFile

OUTPUT_DIRECTORY = Path(__file__).parent
FACE = "6"  # the outlet whose waveform is drawn


@style.apply_style
def draw_comparison(study: bc.flow.Study) -> Figure:
    """Draw one outlet's flow, and each outlet's closed-form SDs relative to those of NUTS."""
    figure, (waveform, predictions, coefficients) = style.new_figure(1, 3, height=3.5, width=11)
    x = study.x.iloc[study.test]
    y = study.y.iloc[study.test]
    exact = study.fits["nuts"].predict(x).sel(output=FACE)
    steps = np.arange(len(x))
    colour = style.METHOD_COLOURS["nuts"]
    waveform.fill_between(
        steps, exact.lower, exact.upper, color=colour, alpha=0.5, lw=0, label="NUTS, 90% interval"
    )
    waveform.plot(steps, y[FACE], **style.get_observation_style(1))
    waveform.set(title="One outlet in a held-out cycle", xlabel="Step", ylabel="Flow, mL/s")
    waveform.legend()

    predictions.sharey(coefficients)
    outlets = np.arange(1, y.shape[1] + 1)
    panels = {
        predictions: ("prediction_sd_ratio", "Closed-form predictions"),
        coefficients: ("coefficient_sd_ratio", "Closed-form coefficients"),
    }
    for panel, (ratio, title) in panels.items():
        for name, point_style in style.get_point_styles(["ols", "rvm"]).items():
            panel.plot(outlets, study.comparison[ratio].sel(fit=name), ms=6, **point_style)
        panel.axhline(1, color=colour, lw=1.2, zorder=0, label="NUTS (exact)")
        panel.set(title=title, xlabel="Outlet", ylabel="Error bar / exact error bar")
        panel.set(yscale="log", xticks=outlets[::3])
        style.format_log_ticks(panel.yaxis)
    predictions.legend(loc="lower left")
    return figure


@style.apply_style
def draw_study() -> Figure:
    """Run the example study of the aorta, and draw its pressure intervals and Sobol indices."""
    study = StudyFile.read(Path(str(files("bayes_cardio.data"))) / "aorta.toml")
    x = study.create_design()
    y = bc.run(study.simulator, x, workers=-1)
    emulator = bc.emulate(x, y["pressure"], inputs=study.inputs)
    units = {name: study.get_unit(name) or "" for name in ("pressure", "time")}
    figure, (bands, indices) = style.new_figure(1, 2, height=3.5, width=11)
    draw_bands(bands, bc.propagate(emulator), "pressure", units)
    draw_indices(indices, bc.sobol(emulator), units, max_count=4)
    bands.set(title="Inlet pressure, from 128 runs", xlabel="Time, s")
    indices.set(title="Sensitivity to each outlet")
    bands.legend(loc="upper right")
    indices.legend(loc="center right")
    return figure


def draw_ranks() -> Figure:
    x = bc.design(dict.fromkeys("abc", (0, 1)), 40)
    results = {method: bc.sbc(x, method, 2, simulations=200) for method in ("rvm", "nuts")}
    return bc.report.plot_sbc(results)


def main() -> None:
    study = bc.flow.study(bc.flow.read(*bc.datasets.synthetic_aorta()))
    (OUTPUT_DIRECTORY / "figure.png").write_bytes(style.encode_png(draw_comparison(study)))
    (OUTPUT_DIRECTORY / "study.png").write_bytes(style.encode_png(draw_study()))
    (OUTPUT_DIRECTORY / "ranks.png").write_bytes(style.encode_png(draw_ranks(), dpi=90))


if __name__ == "__main__":
    main()
