"""Convergence of the default NUTS on hard problems: ``python -m benchmarks.convergence``."""

import bayes_cardio as bc
from benchmarks.markdown import Record, print_records
from benchmarks.problems import (
    ISHIGAMI_BOUNDS,
    Problem,
    create_sparse_problem,
    evaluate_ishigami,
    load_aorta,
    sample_problem,
)


def list_problems() -> dict[str, Problem]:
    problems = {}
    for seed in range(3):
        problems[f"Ishigami 100 × 286, seed {seed}"] = sample_problem(
            evaluate_ishigami, ISHIGAMI_BOUNDS, row_count=100, degree=10, seed=seed
        )
    problems["sparse 1,000 × 455"] = create_sparse_problem(1000, input_count=12, degree=3, seed=0)
    problems["aorta, degree 2"] = load_aorta(degree=2, seed=0)
    return problems


def measure_convergence(name: str, problem: Problem) -> Record:
    fit = bc.fit(problem.x, problem.y, "nuts", problem.degree, inputs=problem.inputs)
    predicted = fit.predict(problem.x_test)
    diagnostics = fit.diagnostics
    assert diagnostics is not None
    return {
        "Problem": name,
        "Converged": f"{int(diagnostics.converged.sum())} of {len(fit.outputs)}",
        "Maximum R-hat": f"{float(diagnostics.r_hat.max()):.4f}",
        "Minimum ESS": float(diagnostics.ess.min()),
        "Divergences": int(diagnostics.divergences.sum()),
        "Relative MSE": problem.compute_error(predicted.estimate.values) ** 2,
        "90% coverage": problem.compute_coverage(predicted.lower.values, predicted.upper.values),
    }


def main() -> None:
    records = [measure_convergence(name, problem) for name, problem in list_problems().items()]
    print_records("NUTS with default settings", records)


if __name__ == "__main__":
    main()
