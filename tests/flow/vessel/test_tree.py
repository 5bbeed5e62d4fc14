import numpy as np
import pytest

from bayes_cardio.flow.vessel.equations import GeneralisedAlpha
from bayes_cardio.flow.vessel.runs import join_runs
from bayes_cardio.flow.vessel.tree import cluster_ends, fit_elements, refine_tree, search_tree
from benchmarks import vessel_networks as networks


def build_samples(run):
    compliance = np.zeros(run.sizes["face"])
    return join_runs([run], None, None).build_samples([GeneralisedAlpha()], compliance)


def list_branches(tree):
    """Represent each branch by the set of the outlets that it feeds."""
    return [frozenset(np.flatnonzero(column).tolist()) for column in tree.incidence.T]


def get_true_elements(model):
    """Return each vessel's elements, by the set of the outlets that it feeds."""
    vessels = model["vessels"]
    children = {j["inlet_vessels"][0]: j["outlet_vessels"] for j in model["junctions"]}

    def collect_outlets(vessel):
        if vessel["vessel_id"] in children:
            subsets = (collect_outlets(vessels[i]) for i in children[vessel["vessel_id"]])
            return frozenset().union(*subsets)
        return frozenset([int(vessel["boundary_conditions"]["outlet"].removeprefix("RCR_"))])

    return {collect_outlets(vessel): vessel["zero_d_element_values"] for vessel in vessels}


@pytest.mark.parametrize("outlet_count", [1, 2, 3, 9, 80])
def test_cluster_ends_recovers_branches_and_elements(outlet_count):
    model = networks.create_random_tree(outlet_count, seed=outlet_count)
    run = networks.solve_network(networks.vary_outlets(model, np.random.default_rng(0)), cycles=2)
    samples = build_samples(run)
    tree = cluster_ends(samples)
    elements = dict(zip(list_branches(tree), fit_elements(tree, samples, 1.0, 0.0), strict=True))
    for branch, values in get_true_elements(model).items():
        expected = [values[name] for name in ("R_poiseuille", "stenosis_coefficient", "L")]
        np.testing.assert_allclose(elements[branch], expected, rtol=0.02, atol=1e-3)


def test_refine_tree_undoes_wrong_joins():
    model = networks.create_random_tree(7, seed=1)
    run = networks.solve_network(networks.vary_outlets(model, np.random.default_rng(0)), cycles=2)
    samples = build_samples(run)
    true_branches = set(get_true_elements(model))
    tree = cluster_ends(samples)
    neighbours = [tree.apply_interchanges([swap]) for swap in tree.list_interchanges()]
    incorrect_trees = [
        other for other in neighbours if not true_branches <= set(list_branches(other))
    ]
    assert len(incorrect_trees) > 4
    for incorrect_tree in incorrect_trees:
        assert true_branches <= set(list_branches(refine_tree(incorrect_tree, samples, 1.0, 0.0)))


def test_search_tree_handles_rounded_and_nearly_proportional_flows():
    model = networks.create_random_tree(20, seed=7)  # all of its outlets share one time constant
    samples = build_samples(networks.round_run(networks.solve_network(model)))
    missing_branches = set(get_true_elements(model)) - set(list_branches(search_tree(samples, 1.0)))
    assert len(missing_branches) <= 1
