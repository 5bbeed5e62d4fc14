"""A small GP, and its kernel written out from the definitions."""

import numpy as np
from scipy import special, stats

import bayes_cardio as bc
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.kernel import create_vector, name_hyperparameters
from bayes_cardio.surrogates.gp.process import GaussianProcess

INPUTS = [(0, 2), stats.norm(1, 2), bc.Categories([0, 1, 2], [1, 2, 3])]
ROW_COUNT = 25


def create_process(seed):
    """Return a process with weights and groups, outputs at its rows, and new rows in its range."""
    rng = np.random.default_rng(seed)
    x = bc.design(INPUTS, ROW_COUNT, seed=seed).to_numpy()
    x_new = np.column_stack([(x[:10, :2] + x[10:20, :2]) / 2, x[:10, 2]])
    vector = create_vector(3, [-1, -3, 0, -2, -2], [0.3, 0.5, -2, -2.5, 0, 1, 0])
    vector += rng.normal(0, 0.3, len(vector))
    space = FeatureSpace(bc.Legendre.learn(x, "abc", 1, inputs=INPUTS), x)
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    process = GaussianProcess(space, vector, x, weights, rng.integers(18, size=ROW_COUNT))
    return process, rng.normal(size=ROW_COUNT), x_new


def compute_matern(distance, order):
    distance = np.maximum(distance, 1e-12)
    return 2 ** (1 - order) / special.gamma(order) * distance**order * special.kv(order, distance)


def compute_covariance(process, x):
    """Return the prior covariance at `x`, from the basis's polynomials and Bessel functions."""
    values = name_hyperparameters(process.vector)
    twice = special.expit(values["logit_twice_differentiable"])
    thrice = special.expit(values["logit_thrice_differentiable"])
    order_weights = {1.5: 1 - twice, 2.5: twice * (1 - thrice), 3.5: twice * thrice}
    interaction = np.exp(values["log_interaction"])
    product = 1
    for i, family in enumerate(process.space.basis.families):
        features = np.empty((min(family.size, 12), len(x)))
        if i == 2:
            family.evaluate(x[:, i], "", features)
            kernel = features.T @ features  # every contrast counts as linear
        else:
            low = process.x[:, i].min()
            width = np.ptp(process.x[:, i])
            curvature = values["curvature"][i]
            warped = np.log1p(np.expm1(curvature) * (x[:, i] - low) / width) / curvature
            family.evaluate(low + width * warped, "", features)
            degrees = np.arange(1, 13)
            decay = special.expit(values["logit_decay"][i])
            kernel = (
                features.T * decay ** (degrees - 1) * degrees ** values["decay_shape"] @ features
            )
            distance = abs(warped[:, None] - warped) / (np.exp(values["log_length"][i]) + 1 / 600)
            for order, weight in order_weights.items():
                roughness = np.exp(values["log_roughness"][i])
                kernel += roughness * weight * compute_matern(distance, order)
        product = product * (1 + interaction * np.exp(values["log_relevance"][i]) * kernel)
    return 4 + (product - 1) / interaction


def compute_noise_covariance(process):
    values = name_hyperparameters(process.vector)
    is_same_group = process.groups[:, None] == process.groups
    noise = np.diag(np.exp(2 * values["log_noise_sd"]) / process.weights)
    return noise + np.exp(2 * values["log_group_sd"]) * is_same_group
