import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_cardio.flow.vessel.equations import GeneralisedAlpha, Smooth
from bayes_cardio.flow.vessel.solver import Circuit, PeriodicSolver
from bayes_cardio.flow.vessel.tree import Tree


def draw_tree(outlet_count, rng):
    roots = list(range(outlet_count))
    children = []
    for parent in range(outlet_count, 2 * outlet_count - 1):
        rng.shuffle(roots)
        children.append([roots.pop(), roots.pop()])
        roots.append(parent)
    return Tree(np.array(children, dtype=np.int64).reshape(-1, 2))


def compute_inflow(step_count):
    return 10 + 30 * np.sin(2 * np.pi * np.arange(step_count) / step_count)


def solve_circuit(tree, elements, outlets, compliance, step_count, scheme):
    """Solve under a sinusoidal inflow of period 1, with `outlets` as Rp, C and Rd, (3, outlet)."""
    derivative = scheme.compute_transfer_functions(step_count).derivative * step_count
    proximal, capacitance, distal = outlets[..., None]
    admittance, current = np.zeros((2, tree.end_count + 1, 1, len(derivative)), complex)
    admittance[1:, 0] = 1 / (proximal + distal / (1 + derivative * capacitance * distal))
    current[0] = -np.fft.rfft(compute_inflow(step_count))
    circuit = Circuit(tree, elements, compliance, step_count, derivative, admittance, current)
    return PeriodicSolver(circuit, np.zeros((tree.end_count, 1, step_count)))


def compute_waveforms(solver):
    return np.fft.irfft(solver.solution.face_harmonics[:, :, 0], solver.circuit.step_count).mT


@pytest.mark.parametrize(
    ("scheme", "order"), [(GeneralisedAlpha(0.0), 2), (GeneralisedAlpha(0.9), 2), (Smooth(), 4)]
)
def test_solver_converges_to_exact_linear_solution(scheme, order):
    rng = np.random.default_rng(0)
    tree = draw_tree(4, rng)
    compliance = rng.uniform(0, 0.01, 5)
    elements = rng.uniform(1, 9, (7, 3)) * [1, 0, 0.1]
    outlets = rng.uniform(1, 2, (3, 4)) * [[10], [0.02], [100]]

    def compute_phasors(derivative):
        outlet_impedance = outlets[0] + 1 / (derivative * outlets[1] + 1 / outlets[2])
        load = 1 / (1 / outlet_impedance + derivative * compliance[1:])
        branch_impedance = elements[:, 0] + derivative * elements[:, 2]
        matrix = tree.incidence * branch_impedance @ tree.incidence.T
        flow = np.linalg.solve(matrix + np.diag(load), np.ones(4))  # for a unit inlet pressure
        inflow = flow.sum() + derivative * compliance[0]
        return np.append(flow * load / outlet_impedance, 1) / inflow

    def compute_error(step_count):
        solver = solve_circuit(tree, elements, outlets, compliance, step_count, scheme)
        flow, pressure = compute_waveforms(solver)
        rotation = np.exp(2j * np.pi * np.arange(step_count) / step_count)[:, None]
        expected = 10 * compute_phasors(0) + 30 * (compute_phasors(2j * np.pi) * rotation).imag
        actual = np.column_stack([flow[:, 1:], pressure[:, 0]])
        return (np.abs(actual - expected) / expected.std(axis=0)).max()

    assert compute_error(200) < 1e-3
    assert compute_error(100) / compute_error(200) == pytest.approx(2**order, rel=0.1)


@given(st.integers(1, 8), st.integers(0, 2**32), st.sampled_from([Smooth(), GeneralisedAlpha()]))
def test_solver_satisfies_equations_of_any_passive_vessel(outlet_count, seed, scheme):
    rng = np.random.default_rng(seed)
    tree = draw_tree(outlet_count, rng)
    shape = (tree.branch_count, 3)
    elements = rng.lognormal(0, 3, shape) * (rng.random(shape) < 0.7)
    outlets = rng.lognormal(0, 2, (3, outlet_count)) * [[10], [0.01], [100]]
    outlets[:2] *= rng.random((2, outlet_count)) < 0.7
    compliance = rng.lognormal(-7, 2, outlet_count + 1) * (rng.random(outlet_count + 1) < 0.5)
    solver = solve_circuit(tree, elements, outlets, compliance, 100, scheme)
    flow, pressure = compute_waveforms(solver)

    def compute_derivative(series):
        return np.fft.irfft(np.fft.rfft(series.T) * solver.circuit.derivative, 100).T

    tree_flow = flow + compliance * compute_derivative(pressure)
    np.testing.assert_allclose(tree_flow.sum(axis=1), 0, atol=1e-6)
    np.testing.assert_allclose(-flow[:, 0], compute_inflow(100), atol=1e-6)

    branch_flow = tree_flow[:, 1:] @ tree.incidence
    features = [branch_flow, branch_flow * abs(branch_flow), compute_derivative(branch_flow)]
    drop = np.einsum("esb,be->sb", features, elements) @ tree.incidence.T
    expected_drop = pressure[:, :1] - pressure[:, 1:]
    np.testing.assert_allclose(drop, expected_drop, atol=1e-5 * abs(pressure).max())
    assert (flow * pressure).sum() < 0


def test_compute_response_matches_perturbed_solution():
    rng = np.random.default_rng(1)
    tree = draw_tree(5, rng)
    elements = rng.lognormal(0, 1, (9, 3))
    outlets = rng.uniform(1, 2, (3, 5)) * [[10], [0.02], [100]]
    solver = solve_circuit(tree, elements, outlets, np.zeros(6), 50, Smooth())
    perturbations = rng.normal(0, 1e-2, (5, 3, 50))
    responses = solver.compute_response(perturbations, 1e-8)
    for index in range(3):
        perturbed = PeriodicSolver(solver.circuit, perturbations[:, [index]]).solution
        expected = perturbed.face_harmonics - solver.solution.face_harmonics
        atol = 1e-3 * abs(expected).max()
        np.testing.assert_allclose(responses[:, :, [index]], expected, atol=atol)
