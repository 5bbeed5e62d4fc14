"""The human atrial cell model of Courtemanche, Ramirez and Nattel, Am. J. Physiol. 275, 1998.

Constants carry the extra digits of the CellML version, as given in Myokit's model collection.
Units: time in ms, voltage in mV, concentrations in mM, membrane currents in pA/pF and
conductances in nS/pF. Symbols follow the paper.
"""

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.ap.simd import LANE_COUNT, compile_float32, exp, linoid, log, sigmoid

# The published value of each parameter that a scale factor multiplies.
BASELINE = {
    "gNa": 7.8,
    "gK1": 0.09,
    "gto": 0.1652,
    "gKr": 0.029411765,
    "gKs": 0.12941176,
    "gCaL": 0.12375,
    "gbCa": 0.001131,
    "gbNa": 0.0006744375,
    "INaKmax": 0.59933874,  # pA/pF, as are the next two
    "INaCamax": 1600.0,
    "IpCamax": 0.275,
    "gKur": 0.005,  # the factor in front of the voltage-dependent conductance
}
PARAMETERS = tuple(BASELINE)
# The row of each parameter in `g`.
G_NA, G_K1, G_TO, G_KR, G_KS, G_CAL, G_BCA, G_BNA, MAX_NAK, MAX_NACA, MAX_PCA, G_KUR = range(12)

STATE_COUNT = 21
# The row of each state in `y`: the voltage and the concentrations, then the gates.
VOLTAGE, NA, K, CA, CA_UP, CA_REL = range(6)
M, H, J, OA, OI, UA, UI, XR, XS, D, F, F_CA, REL_U, REL_V, REL_W = range(6, STATE_COUNT)
INITIAL_STATE = np.array(
    [
        *(-81.18, 11.17, 139.0, 1.013e-4, 1.488, 1.488),  # V, Na, K, Ca, Ca_up, Ca_rel
        *(2.908e-3, 0.9649, 0.9775),  # m, h, j
        *(3.043e-2, 0.9992, 4.966e-3, 0.9986),  # oa, oi, ua, ui
        *(3.296e-5, 1.869e-2),  # xr, xs
        *(1.367e-4, 0.9996, 0.7755),  # d, f, fCa
        *(0.0, 1.0, 0.9992),  # u, v, w
    ]
)

FARADAY = np.float32(96.4867)  # C/mmol
RT_F = np.float32(8.3143 * 310 / 96.4867)  # mV
CAPACITANCE = np.float32(100)  # pF
NA_OUT, K_OUT, CA_OUT = np.array([140, 5.4, 1.8], np.float32)
VOLUME, VOLUME_UP, VOLUME_REL = 20100 * np.array([0.68, 0.0552, 0.0048], np.float32)  # µm³
Q10 = np.float32(3)  # the temperature factor on the gating rates of Ito and IKur
NA_PUMP_SIGMA = (np.exp(NA_OUT / 67.3) - 1) / 7

# The release signal Fn is expressed in units of its sigmoids' width, 13.67e-16 µmol/ms.
FN_PER_RELEASE = np.float32(1e-12 / 13.67e-16) * VOLUME_REL
FN_PER_CURRENT = np.float32(5e-13 / 13.67e-16) * CAPACITANCE / FARADAY
FN_THRESHOLD_U, FN_THRESHOLD_V = np.array([3.4175e-13, 6.835e-14], np.float32) / 13.67e-16

# Newton iterations for the release gate. Tests hold the root to 1% of a bracketing solver's.
NEWTON_ITERATIONS = 4

type Gate = tuple[float, float]  # the steady state, and the inverse time constant in 1/ms


@compile_float32
def _convert_rates(opening_rate: float, closing_rate: float) -> Gate:
    """Convert Hodgkin-Huxley rates α and β to a steady state and an inverse time constant."""
    return opening_rate / (opening_rate + closing_rate), opening_rate + closing_rate


@compile_float32
def _compute_sodium_gates(V: float) -> tuple[Gate, Gate, Gate]:
    """Compute the gates m, h and j of INa."""
    m = _convert_rates(3.2 * linoid(0.1 * (V + 47.13)), 0.08 * exp(-V / 11.0))
    if V < -40.0:
        h = _convert_rates(
            0.135 * exp(-(V + 80.0) / 6.8), 3.56 * exp(0.079 * V) + 3.1e5 * exp(0.35 * V)
        )
        j = _convert_rates(
            (-127140.0 * exp(0.2444 * V) - 3.474e-5 * exp(-0.04391 * V))
            * (V + 37.78)
            * sigmoid(-0.311 * (V + 79.23)),
            0.1212 * exp(-0.01052 * V) * sigmoid(0.1378 * (V + 40.14)),
        )
    else:
        h = 0.0, sigmoid((V + 10.66) / 11.1) / 0.13
        j = 0.0, 0.3 * exp(-2.535e-7 * V) * sigmoid(0.1 * (V + 32.0))
    return m, h, j


@compile_float32
def _compute_fast_potassium_gates(V: float) -> tuple[Gate, Gate, Gate, Gate]:
    """Compute the gates oa and oi of Ito, and ua and ui of IKur."""
    activation_rate = 0.65 / (exp(-(V + 10.0) / 8.5) + exp(-(V - 30.0) / 59.0))
    activation_rate += 0.65 / (2.5 + exp((V + 82.0) / 17.0))
    oi_rate = 1.0 / (18.53 + exp((V + 113.7) / 10.95)) + 1.0 / (35.56 + exp(-(V + 1.26) / 7.44))
    # The printed paper has the sign of the last exponent wrong.
    ui_rate = 1.0 / (21.0 + exp(-(V - 185.0) / 28.0)) + exp((V - 158.0) / 16.0)
    oa = sigmoid((V + 20.47) / 17.54), Q10 * activation_rate
    oi = sigmoid(-(V + 43.1) / 5.3), Q10 * oi_rate
    ua = sigmoid((V + 30.3) / 9.6), Q10 * activation_rate
    ui = sigmoid(-(V - 99.45) / 27.48), Q10 * ui_rate
    return oa, oi, ua, ui


@compile_float32
def _compute_delayed_rectifier_gates(V: float) -> tuple[Gate, Gate]:
    """Compute the gates xr of IKr and xs of IKs."""
    xr_rate = 3e-4 * 5.0 * linoid((V + 14.1) / 5.0)
    xr_rate += 7.3898e-5 * 5.1237 * linoid(-(V - 3.3328) / 5.1237)
    xs_rate = 4e-5 * 17.0 * linoid((V - 19.9) / 17.0) + 3.5e-5 * 9.0 * linoid(-(V - 19.9) / 9.0)
    xr = sigmoid((V + 14.1) / 6.5), xr_rate
    xs = np.sqrt(sigmoid((V - 19.9) / 12.7)), 2.0 * xs_rate
    return xr, xs


@compile_float32
def _compute_calcium_gates(V: float) -> tuple[Gate, Gate, Gate]:
    """Compute the gates d and f of ICaL, and the release gate w."""
    d_shift = (V + 10.0) / 6.24
    w_shift = (V - 7.9) / 5.0
    d = sigmoid((V + 10.0) / 8.0), 0.035 * 6.24 * linoid(d_shift) * (1.0 + exp(-d_shift))
    f = sigmoid(-(V + 28.0) / 6.9), (0.0197 * exp(-((0.0337 * (V + 10.0)) ** 2)) + 0.02) / 9.0
    w = sigmoid(-(V - 40.0) / 17.0), 5.0 / 6.0 * linoid(w_shift) * (1.0 + 0.3 * exp(-w_shift))
    return d, f, w


@compile_float32
def _solve_feedback_gate(drive: float, feedback: float) -> float:
    """Solve `s = sigmoid(drive - feedback * s)` for `s`."""
    # By symmetry, solve for s < ½. There the equation is convex in the logit, so Newton converges.
    is_mirrored = drive > 0.5 * feedback
    drive = feedback - drive if is_mirrored else drive
    logit = min(drive, 0.0, log((max(drive, 0.0) + 4.0) / max(feedback, 1.0)))
    s = sigmoid(logit)
    for _ in range(NEWTON_ITERATIONS):
        logit -= (logit + feedback * s - drive) / (1.0 + feedback * s * (1.0 - s))
        s = sigmoid(logit)
    return 1.0 - s if is_mirrored else s


@compile_float32
def compute_derivatives(
    y: Array, g: Array, stimulus: float, step: Array, derivative: Array, decay: Array
) -> None:
    """Evaluate the model's right-hand side in every SIMD lane.

    The release gate v inhibits its own opening within microseconds, and an explicit step would
    give spurious calcium releases. So while that feedback is strong, its derivative contains only
    the closing term. Its opening over the last `step` is solved implicitly, and added to `y`.

    Args:
        y: The state, over (state, lane). The gate v is updated in place.
        g: The values of `PARAMETERS`, over (parameter, lane).
        stimulus: The stimulus current in pA/pF.
        step: The size of each lane's last step, in ms.
        derivative: Receives each state's time derivative, over (state, lane).
        decay: Receives each stiff state's decay rate in 1/ms, over (state, lane).
    """

    def set_gate(state_index: int, lane: int, gate: Gate) -> None:
        steady_state, rate = gate
        derivative[state_index, lane] = rate * (steady_state - y[state_index, lane])
        decay[state_index, lane] = rate

    for lane in range(LANE_COUNT):
        m, h, j = _compute_sodium_gates(y[VOLTAGE, lane])
        set_gate(M, lane, m)
        set_gate(H, lane, h)
        set_gate(J, lane, j)
    for lane in range(LANE_COUNT):
        oa, oi, ua, ui = _compute_fast_potassium_gates(y[VOLTAGE, lane])
        set_gate(OA, lane, oa)
        set_gate(OI, lane, oi)
        set_gate(UA, lane, ua)
        set_gate(UI, lane, ui)
    for lane in range(LANE_COUNT):
        xr, xs = _compute_delayed_rectifier_gates(y[VOLTAGE, lane])
        d, f, w = _compute_calcium_gates(y[VOLTAGE, lane])
        set_gate(XR, lane, xr)
        set_gate(XS, lane, xs)
        set_gate(D, lane, d)
        set_gate(F, lane, f)
        set_gate(REL_W, lane, w)
        set_gate(F_CA, lane, (1.0 / (1.0 + y[CA, lane] / 0.00035), 0.5))

    for lane in range(LANE_COUNT):
        V = y[VOLTAGE, lane]
        Na = y[NA, lane]
        Ca = y[CA, lane]
        Ca_up = y[CA_UP, lane]
        Ca_rel = y[CA_REL, lane]

        # Ion channels.
        drive_Na = V - RT_F * log(NA_OUT / Na)
        drive_K = V - RT_F * log(K_OUT / y[K, lane])
        I_Na = g[G_NA, lane] * y[M, lane] ** 3 * y[H, lane] * y[J, lane] * drive_Na
        I_K1 = g[G_K1, lane] * sigmoid(-0.07 * (V + 80.0)) * drive_K
        I_to = g[G_TO, lane] * y[OA, lane] ** 3 * y[OI, lane] * drive_K
        g_Kur = g[G_KUR, lane] * (1.0 + 10.0 * sigmoid((V - 15.0) / 13.0))
        I_Kur = g_Kur * y[UA, lane] ** 3 * y[UI, lane] * drive_K
        I_Kr = g[G_KR, lane] * y[XR, lane] * sigmoid(-(V + 15.0) / 22.4) * drive_K
        I_Ks = g[G_KS, lane] * y[XS, lane] ** 2 * drive_K
        I_CaL = g[G_CAL, lane] * y[D, lane] * y[F, lane] * y[F_CA, lane] * (V - 65.0)
        I_bNa = g[G_BNA, lane] * drive_Na
        I_bCa = g[G_BCA, lane] * (V - 0.5 * RT_F * log(CA_OUT / Ca))

        # Pumps and the exchanger.
        f_NaK = 1.0 + 0.1245 * exp(-0.1 * V / RT_F) + 0.0365 * NA_PUMP_SIGMA * exp(-V / RT_F)
        I_NaK = g[MAX_NAK, lane] * K_OUT / (K_OUT + 1.5) / (f_NaK * (1.0 + np.sqrt(10.0 / Na) ** 3))
        outward_factor = exp(0.35 * V / RT_F)
        inward_factor = exp(-0.65 * V / RT_F)
        I_NaCa = g[MAX_NACA, lane] * (
            outward_factor * Na**3 * CA_OUT - inward_factor * NA_OUT**3 * Ca
        )
        I_NaCa /= (87.5**3 + NA_OUT**3) * (1.38 + CA_OUT) * (1.0 + 0.1 * inward_factor)
        I_pCa = g[MAX_PCA, lane] * Ca / (0.0005 + Ca)

        # The sarcoplasmic reticulum, with fluxes in mM/ms.
        Fn_of_currents = -FN_PER_CURRENT * (0.5 * I_CaL - 0.2 * I_NaCa)
        release_rate = 30.0 * y[REL_U, lane] ** 2 * y[REL_W, lane]
        Fn_per_v = FN_PER_RELEASE * release_rate * (Ca_rel - Ca)
        explicit_fraction = 1.0 / (1.0 + abs(Fn_per_v))  # the non-stiff part of v's opening
        implicit_weight = (1.0 - explicit_fraction) * step[lane] / 1.91 / linoid(step[lane] / 1.91)
        v_steady = _solve_feedback_gate(
            FN_THRESHOLD_V - Fn_of_currents - Fn_per_v * y[REL_V, lane],
            max(Fn_per_v, 0.0) * implicit_weight,
        )
        y[REL_V, lane] += implicit_weight * v_steady
        u_steady = sigmoid(Fn_of_currents + Fn_per_v * y[REL_V, lane] - FN_THRESHOLD_U)
        set_gate(REL_U, lane, (u_steady, 1.0 / 8.0))
        set_gate(REL_V, lane, (explicit_fraction * v_steady, 1.0 / (1.91 + 2.09 * u_steady)))
        I_rel = release_rate * y[REL_V, lane] * (Ca_rel - Ca)
        I_tr = (Ca_up - Ca_rel) / 180.0
        I_up = 0.005 * (Ca / (Ca + 0.00092) - Ca_up / 15.0)  # net of the leak

        # Charge and mass balances. The stimulus carries no ion, as in the paper.
        sodium_current = I_Na + I_bNa + 3.0 * I_NaK + 3.0 * I_NaCa
        potassium_current = I_K1 + I_to + I_Kur + I_Kr + I_Ks - 2.0 * I_NaK
        calcium_current = I_CaL + I_bCa + I_pCa - 2.0 * I_NaCa
        current_to_flux = CAPACITANCE / (VOLUME * FARADAY)
        troponin = 0.07 * 0.0005 / (Ca + 0.0005) ** 2
        calmodulin = 0.05 * 0.00238 / (Ca + 0.00238) ** 2
        calsequestrin = 10.0 * 0.8 / (Ca_rel + 0.8) ** 2
        reticulum_flux = (VOLUME_REL * I_rel - VOLUME_UP * I_up) / VOLUME
        derivative[VOLTAGE, lane] = -(
            sodium_current + potassium_current + calcium_current + stimulus
        )
        derivative[NA, lane] = -current_to_flux * sodium_current
        derivative[K, lane] = -current_to_flux * potassium_current
        derivative[CA, lane] = (reticulum_flux - 0.5 * current_to_flux * calcium_current) / (
            1.0 + troponin + calmodulin
        )
        derivative[CA_UP, lane] = I_up - I_tr * VOLUME_REL / VOLUME_UP
        derivative[CA_REL, lane] = (I_tr - I_rel) / (1.0 + calsequestrin)
        decay[CA_REL, lane] = release_rate * y[REL_V, lane] / (1.0 + calsequestrin)
