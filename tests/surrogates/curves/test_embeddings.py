import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.manifold import LocallyLinearEmbedding

import bayes_cardio as bc
from bayes_cardio.surrogates.curves.embeddings import EMBEDDING_KINDS, cross_validate_truncation
from tests.assertions import expect_error


@pytest.fixture
def arrays(cells):
    """The training and the test traces, in double precision."""
    return cells.traces.to_numpy().astype(float), cells.test_traces.to_numpy().astype(float)


def test_reconstruction_error_is_small_with_fifteen_components(reference_loader):
    training, test = reference_loader("train").traces, reference_loader("test").traces
    errors = bc.ap.reconstruction_error(training, test, EMBEDDING_KINDS, [2, 15])
    assert (errors["r2"].sel(components=15) > 0.99).all()
    assert (errors["r2"].sel(components=2) < 0.99).all()


@pytest.mark.parametrize("kind", ["pca", "pca-z"])
def test_pca_matches_scikit_learn(arrays, kind):
    training, test = arrays
    scale = training.std(axis=0) if kind == "pca-z" else 1
    reference = PCA(6, svd_solver="full").fit(training / scale)
    expected = reference.inverse_transform(reference.transform(test / scale)) * scale
    embedding = bc.ap.embed(training, kind, 6)
    np.testing.assert_allclose(embedding.decode(embedding.encode(test)), expected, atol=1e-5)


def test_pca_z_preserves_constant_frames(cells):
    traces = cells.traces.to_numpy().copy()
    traces[:, :3] = -80
    embedding = bc.ap.embed(traces, "pca-z", 5)
    np.testing.assert_allclose(embedding.decode(embedding.encode(traces))[:, :3], -80)


def test_lle_matches_scikit_learn(arrays):
    training, test = arrays
    reference = LocallyLinearEmbedding(n_neighbors=20, n_components=5, eigen_solver="dense")
    expected = reference.fit(training).transform(test)
    np.testing.assert_allclose(bc.ap.embed(training, "lle", 5).encode(test), expected, atol=1e-6)


def test_cross_validate_truncation_matches_refitted_pca(arrays):
    traces = arrays[0][:20]
    errors = cross_validate_truncation(bc.ap.embed(traces, "pca", 4), traces)
    for row, trace in enumerate(traces):
        reference = PCA(4, svd_solver="full").fit(np.delete(traces, row, axis=0))
        expected = trace - reference.inverse_transform(reference.transform([trace]))[0]
        np.testing.assert_allclose(errors[row], expected, atol=1e-6)


def test_lle_truncation_error_matches_held_out_error(arrays):
    training, test = arrays
    embedding = bc.ap.embed(training, "lle", 15)
    truncation_errors = cross_validate_truncation(embedding, training)
    test_errors = test - embedding.decode(embedding.encode(test))
    assert 0.5 < np.median(truncation_errors.std(axis=1)) / np.median(test_errors.std(axis=1)) < 2


@pytest.mark.parametrize(
    ("row_count", "kind", "component_count", "names"),
    [
        (50, "umap", 3, ["umap", "pca-z"]),
        (10, "pca", 10, ["components", 10, 9]),
        (15, "lle", 3, [15, 21]),
    ],
)
def test_embed_rejects_invalid_arguments(cells, row_count, kind, component_count, names):
    with expect_error(*names):
        bc.ap.embed(cells.traces[:row_count], kind, component_count)
