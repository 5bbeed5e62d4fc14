import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.sampling import nuts

CONVERGED = {"r_hat": 1.0, "ess": 1000, "divergences": 0}
NEARLY_MIXED = CONVERGED | {"r_hat": 1.02}
UNMIXED = CONVERGED | {"r_hat": 1.2}
DIVERGED = NEARLY_MIXED | {"divergences": 1}


@pytest.mark.parametrize(
    ("failures", "expected_lengths", "retained_count"),
    [
        ([], [100], 1),
        ([NEARLY_MIXED], [100, 100], 2),
        ([NEARLY_MIXED, NEARLY_MIXED], [100, 100, 200], 3),
        ([UNMIXED], [100, 200], 1),
        ([DIVERGED], [100, 100], 1),
        ([NEARLY_MIXED, DIVERGED], [100, 100, 200], 1),
    ],
)
def test_sample_with_retries_extends_only_nearly_mixed_chains(
    monkeypatch, failures, expected_lengths, retained_count
):
    run_nutpie = nuts.run_nutpie
    traces = []
    diagnostics = iter([*failures, CONVERGED])

    def record_trace(*arguments, **settings):
        traces.append(run_nutpie(*arguments, **settings))
        return traces[-1]

    monkeypatch.setattr(nuts, "run_nutpie", record_trace)
    monkeypatch.setattr(nuts, "compute_diagnostics", lambda _: next(diagnostics))
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    fit = bc.fit(x[:, None], x + noise, bc.NUTS(draws=100), 2)

    assert [trace["energy"].shape[1] for trace in traces] == expected_lengths
    energy = np.hstack([trace["energy"] for trace in traces[-retained_count:]])
    stored_energy = fit.to_datatree()["sample_stats"]["energy"].squeeze()
    np.testing.assert_allclose(stored_energy, energy[:, :: energy.shape[1] // 100])
