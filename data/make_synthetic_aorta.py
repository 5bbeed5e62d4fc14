"""Write the synthetic aorta beside this script. Needs ``pip install svzerod``.

No patient is behind it: the sizes are round figures of a plausible order, in cgs units.
"""

import sys
from pathlib import Path

import numpy as np
import svzerod
from scipy.signal import lfilter

PERIOD, STEPS, CYCLES, SUBSTEPS = 0.9, 80, 7, 5
DENSITY, VISCOSITY, WAVE_SPEED = 1.06, 0.04, 900.0
MEAN_FLOW, MEAN_PRESSURE, DECAY_TIME = 60.0, 92 * 1333.22, 1.0
FLOW_NOISE, PRESSURE_NOISE, NOISE_MEMORY = 0.025, 0.0005, 0.5

# name: parent, length, radius, and for an outlet its share of the flow
VESSELS = {
    "aorta_1": (None, 5, 1.05, None),
    "aorta_2": ("aorta_1", 2, 0.95, None),
    "aorta_3": ("aorta_2", 2, 0.90, None),
    "aorta_4": ("aorta_3", 7, 0.80, None),
    "aorta_5": ("aorta_4", 4, 0.75, None),
    "celiac": ("aorta_1", 2, 0.38, None),
    "gastric": ("celiac", 4, 0.14, 2),
    "hepatic": ("celiac", 4, 0.26, None),
    "hepatic_left": ("hepatic", 3, 0.17, 4),
    "hepatic_right": ("hepatic", 4, 0.19, 5),
    "splenic": ("celiac", 9, 0.24, 8),
    "mesenteric": ("aorta_2", 5, 0.34, None),
    "jejunal": ("mesenteric", 4, 0.20, 6),
    "ileocolic": ("mesenteric", 7, 0.23, 8),
    "renal_left": ("aorta_3", 3, 0.27, None),
    "renal_left_upper": ("renal_left", 2, 0.18, 7),
    "renal_left_lower": ("renal_left", 3, 0.19, 6),
    "renal_right": ("aorta_3", 5, 0.26, None),
    "renal_right_upper": ("renal_right", 2, 0.17, 6),
    "renal_right_lower": ("renal_right", 2, 0.20, 7),
    "lumbar": ("aorta_4", 3, 0.11, 1),
    "inferior_mesenteric": ("aorta_4", 5, 0.17, 4),
    "sacral": ("aorta_5", 4, 0.10, 1),
    "iliac_left": ("aorta_5", 6, 0.50, None),
    "external_iliac_left": ("iliac_left", 11, 0.38, 12),
    "internal_iliac_left": ("iliac_left", 3, 0.28, None),
    "gluteal_left": ("internal_iliac_left", 4, 0.19, 3),
    "pudendal_left": ("internal_iliac_left", 5, 0.15, 2),
    "iliac_right": ("aorta_5", 5, 0.52, None),
    "external_iliac_right": ("iliac_right", 12, 0.39, 13),
    "internal_iliac_right": ("iliac_right", 4, 0.27, None),
    "gluteal_right": ("internal_iliac_right", 3, 0.18, 3),
    "pudendal_right": ("internal_iliac_right", 6, 0.16, 2),
}
OUTLETS = {name: share for name, (*_, share) in VESSELS.items() if share}


def create_inflow() -> dict:
    """A systolic peak, a brief reversal, and a little diastolic flow."""
    time = np.linspace(0, PERIOD, STEPS * SUBSTEPS + 1)
    peak, reversal = (
        np.exp(sharpness * (np.cos(2 * np.pi * (time / PERIOD - phase)) - 1))
        for phase, sharpness in ((0.2, 4), (0.43, 9))
    )
    flow = 0.1 + peak - 0.25 * reversal
    values = {"t": time.tolist(), "Q": (MEAN_FLOW * flow / flow.mean()).tolist()}
    return {"bc_name": "inlet", "bc_type": "FLOW", "bc_values": values}


def create_windkessel(name: str) -> dict:
    resistance = MEAN_PRESSURE / (MEAN_FLOW * OUTLETS[name] / sum(OUTLETS.values()))
    proximal = 0.25 if name.startswith("renal") else 0.06 if "iliac" in name else 0.1
    distal = (1 - proximal) * resistance
    values = {"Rp": proximal * resistance, "C": DECAY_TIME / distal, "Rd": distal, "Pd": 0.0}
    return {"bc_name": f"{name}_outlet", "bc_type": "RCR", "bc_values": values}


def create_vessel(name: str) -> dict:
    parent, length, radius, share = VESSELS[name]
    area = np.pi * radius**2
    ends = {"outlet": f"{name}_outlet"} if share else {} if parent else {"inlet": "inlet"}
    return {
        "vessel_id": list(VESSELS).index(name),
        "vessel_name": name,
        "vessel_length": length,
        "zero_d_element_type": "BloodVessel",
        "zero_d_element_values": {
            "R_poiseuille": 8 * np.pi * VISCOSITY * length / area**2,
            "L": DENSITY * length / area,
            "C": area * length / (DENSITY * WAVE_SPEED**2),
            "stenosis_coefficient": 0.4 * DENSITY / area**2 if share else 0.0,
        },
        **({"boundary_conditions": ends} if ends else {}),
    }


def create_junction(name: str) -> dict:
    return {
        "junction_name": f"after_{name}",
        "junction_type": "NORMAL_JUNCTION",
        "inlet_vessels": [list(VESSELS).index(name)],
        "outlet_vessels": [i for i, (parent, *_) in enumerate(VESSELS.values()) if parent == name],
    }


def simulate_aorta() -> tuple[np.ndarray, np.ndarray]:
    """Pressure and outward flow (step, face) from rest, with the inlet first."""
    results = svzerod.simulate(
        {
            "simulation_parameters": {
                "number_of_cardiac_cycles": CYCLES,
                "number_of_time_pts_per_cardiac_cycle": STEPS * SUBSTEPS + 1,
                "output_all_cycles": True,
                "steady_initial": False,
            },
            "boundary_conditions": [create_inflow(), *map(create_windkessel, OUTLETS)],
            "vessels": [create_vessel(name) for name in VESSELS],
            "junctions": [create_junction(name) for name in VESSELS if name not in OUTLETS],
        }
    )
    wide = results.pivot(index="time", columns="name").iloc[SUBSTEPS::SUBSTEPS]
    entering = -wide["flow_in", "aorta_1"]
    # As in a coupled run with a prescribed inflow, the inlet's "pressure" is its flow.
    return (
        np.column_stack([entering, wide["pressure_out"][list(OUTLETS)]]),
        np.column_stack([entering, wide["flow_out"][list(OUTLETS)]]),
    )


def add_noise(values: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Add to the outlets an error that is smooth in time, as a 3D solver's is."""
    shocks = rng.standard_normal(values.shape) * np.sqrt(1 - NOISE_MEMORY**2)
    noise = lfilter([1], [1, -NOISE_MEMORY], shocks, axis=0)
    noise[:, 0] = 0
    return values + share * values[-STEPS:].std(axis=0) * noise


def format_fortran(value: float) -> str:
    """Fortran's E13.5, whose mantissa is below one."""
    mantissa, exponent = f"{abs(value):.4E}".split("E")
    sign = "-" if value < 0 else ""
    return f"{sign}0.{mantissa.replace('.', '')}E{int(exponent) + 1:+03d}".rjust(13)


def main(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for letter, values, share in zip(
        "PQ", simulate_aorta(), (PRESSURE_NOISE, FLOW_NOISE), strict=True
    ):
        ids = "".join(f"{face:13d}" for face in range(1, values.shape[1] + 1))
        rows = ("".join(map(format_fortran, row)) for row in add_noise(values, share, rng))
        (directory / f"synthetic_{letter}General").write_text("\n".join([ids, *rows]) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
