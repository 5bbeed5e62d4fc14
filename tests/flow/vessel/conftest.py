import numpy as np
import pytest

import bayes_cardio as bc
from benchmarks import vessel_networks as networks


@pytest.fixture(scope="session")
def model():
    """An svZeroDSolver model of a rigid tree with four outlets."""
    return networks.create_random_tree(4, seed=11)


@pytest.fixture(scope="session")
def run(model):
    """A run of `model` with perturbed outlets."""
    return networks.solve_network(networks.vary_outlets(model, np.random.default_rng(0)), steps=100)


@pytest.fixture(scope="session")
def vessel(run):
    return bc.flow.condense(run)


@pytest.fixture(scope="session")
def held_out_model(model):
    """`model` with outlets that differ from those of `run`."""
    return networks.vary_outlets(model, np.random.default_rng(1))


@pytest.fixture(scope="session")
def held_out_cycle(held_out_model):
    """svZeroDSolver's periodic state of `held_out_model`."""
    return networks.solve_periodic_cycle(held_out_model, steps=100)
