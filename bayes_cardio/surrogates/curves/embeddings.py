"""Embeddings, which encode a trace as a few coordinates and decode those to a trace."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.errors import require
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.curves.traces import check_time_grid, get_times, parse_traces

EMBEDDING_KINDS = ("pca", "pca-z", "pca-balanced", "pca-weighted", "lle")

# The scale of each frame in PCA. These are heuristics that were not fitted.
MIN_RELATIVE_SD = 1e-6  # "pca-z": of the largest SD, since a constant frame has no z-score
VARIANCE_FLOOR_DIVISOR = 100  # "pca-balanced": the mean variance over this is added to each frame's
SLOPE_WEIGHT = 0.1  # "pca-weighted": the extra weight of a frame that has the mean absolute slope

# The accuracy of the randomised SVD. These are heuristics that were not fitted.
SVD_OVERSAMPLE_COUNT = 20
SVD_POWER_ITERATIONS = 5

# Cross-validation of the truncation. These are heuristics that were not fitted.
EXTRA_AXIS_COUNT = 40  # beyond the components: the directions in which a fold's axes may differ
MAX_TRUNCATION_FOLDS = 40
SPAN_TOLERANCE = 1e-6  # of the leading singular value; above the rounding error of float32

# Locally linear embedding (LLE).
MAX_LLE_TRACES = 5000  # its eigenproblem is dense
MIN_NEIGHBOURS = 20  # a heuristic that was not fitted
LLE_REGULARISATION = 1e-3  # of the Gram matrix's trace: scikit-learn's default


@declare_keys(mean="mean", scale="scale", axes="axes")
@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """A linear embedding: a trace is `mean + (coordinates @ axes) * scale`.

    Attributes:
        mean: The trace at the origin, over time.
        scale: The divisor of each frame before projection, over time.
        axes: Orthonormal principal axes, over (component, time).
    """

    mean: Array
    scale: Array
    axes: Array

    @property
    def modes(self) -> Array:
        """The change in a trace for a unit change in each coordinate, over (component, time)."""
        return self.axes * self.scale

    def encode(self, traces: Any) -> Array:
        """Map traces over (row, time) to coordinates over (row, component)."""
        return (_parse_on_grid(traces, len(self.mean)) - self.mean) / self.scale @ self.axes.T

    def decode(self, coordinates: Array) -> Array:
        """Map coordinates over (row, component) to traces over (row, time)."""
        traces = np.asarray(coordinates) @ self.modes
        traces += self.mean
        return traces


@declare_keys(traces="traces", coordinates="coordinates")
@dataclass(frozen=True, eq=False)
class LocallyLinear:
    """A locally linear embedding.

    A point in either space is a weighted mean of its nearest training points, and is mapped to
    the other space with the same weights.

    Attributes:
        traces: The training traces, over (row, time).
        coordinates: Their coordinates, over (row, component).
    """

    traces: Array
    coordinates: Array

    def encode(self, traces: Any) -> Array:
        """Map traces over (row, time) to coordinates over (row, component)."""
        points = _parse_on_grid(traces, self.traces.shape[1])
        return self._map_points(points, self.traces, self.coordinates)

    def decode(self, coordinates: Array) -> Array:
        """Map coordinates over (row, component) to traces over (row, time)."""
        return self._map_points(np.asarray(coordinates), self.coordinates, self.traces)

    def decode_leave_one_out(self) -> Array:
        """Reconstruct each training trace from the others, over (row, time)."""
        return self._map_points(None, self.coordinates, self.traces)

    def _map_points(self, points: Array | None, source: Array, target: Array) -> Array:
        """Map `points` from `source` to `target`; if None, each row of `source` by the others."""
        from sklearn.neighbors import NearestNeighbors

        neighbour_count = _count_neighbours(self.coordinates.shape[1])
        search = NearestNeighbors(n_neighbors=neighbour_count, algorithm="brute").fit(source)
        neighbours = search.kneighbors(points, return_distance=False)
        if points is None:
            points = source
        mapped = np.empty((len(points), target.shape[1]))
        for rows in iterate_row_blocks(len(points), neighbour_count * self.traces.shape[1]):
            offsets = source[neighbours[rows]] - points[rows, None]
            gram = offsets @ offsets.mT
            ridge = LLE_REGULARISATION * np.trace(gram, axis1=1, axis2=2)[:, None, None]
            gram += np.where(ridge > 0, ridge, 1) * np.eye(neighbour_count)
            weights = np.linalg.solve(gram, np.ones(neighbour_count))
            weights /= weights.sum(axis=1, keepdims=True)
            mapped[rows] = (weights[:, None] @ target[neighbours[rows]])[:, 0]
        return mapped


type Embedding = PrincipalComponents | LocallyLinear


class EmbeddedTraces(NamedTuple):
    """An embedding, with its training traces' coordinates."""

    embedding: Embedding
    coordinates: Array  # (row, component)

    def remove_centring(self) -> EmbeddedTraces:
        """Restore the means of linear coordinates, so that a fit may take their logarithms."""
        embedding = self.embedding
        if not isinstance(embedding, PrincipalComponents):
            return self
        means = embedding.mean / embedding.scale @ embedding.axes.T
        shifted = replace(embedding, mean=embedding.mean - means @ embedding.modes)
        return EmbeddedTraces(shifted, self.coordinates + means)

    def truncate_components(self, component_count: int) -> EmbeddedTraces:
        """Keep the leading principal components, and fix the others at their means."""
        embedding = self.embedding
        if not isinstance(embedding, PrincipalComponents):
            return self
        dropped_means = self.coordinates[:, component_count:].mean(axis=0)
        mean = embedding.mean + dropped_means @ embedding.modes[component_count:]
        return EmbeddedTraces(
            replace(embedding, mean=mean, axes=embedding.axes[:component_count]),
            self.coordinates[:, :component_count],
        )


def embed(traces: Any, kind: str = "pca", components: int = 15) -> Embedding:
    """Fit an embedding of traces in a few coordinates.

    Args:
        traces: The training traces, over (row, time).
        kind: "pca" (principal component analysis), "pca-z" (of each frame's z-score),
            "pca-balanced" (the same, but with little weight on nearly constant frames),
            "pca-weighted" (with more weight where the mean trace is steep, so that a brief
            transient is resolved) or "lle" (locally linear embedding).
        components: The number of coordinates.

    Returns:
        An embedding, whose `encode` maps (row, time) to (row, component), and `decode` back.
    """
    return fit_embedding(parse_traces(traces).to_numpy(), kind, components).embedding


def reconstruction_error(
    traces: Any,
    test_traces: Any,
    kinds: Iterable[str] = ("pca", "pca-z", "lle"),
    components: Iterable[int] = (1, 2, 3, 5, 10, 15, 20),
) -> xr.Dataset:
    """Measure how well embeddings reconstruct held-out traces.

    Args:
        traces: The training traces, over (row, time).
        test_traces: The traces to encode and decode, on the same time grid.
        kinds: The kinds of embedding, as for `embed`.
        components: The numbers of coordinates.

    Returns:
        `rmse` in the traces' units, and `r2` against the mean test trace, over (embedding,
        components).
    """
    training = parse_traces(traces)
    test = parse_traces(test_traces)
    check_time_grid(test, training.sizes["time"], get_times(training))
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    components = list(components)
    observed = test.to_numpy().astype(float)

    def compute_mse(kind: str, component_count: int) -> float:
        embedding = embed(training, kind, component_count)
        return np.mean((embedding.decode(embedding.encode(observed)) - observed) ** 2)

    mse = xr.DataArray(
        [[compute_mse(kind, count) for count in components] for kind in kinds],
        coords={"embedding": kinds, "components": components},
    )
    return xr.Dataset({"rmse": mse**0.5, "r2": 1 - mse / observed.var(axis=0).mean()})


def fit_embedding(traces: Array, kind: str, component_count: int) -> EmbeddedTraces:
    """Fit an embedding as `embed` does, and encode its training `traces`, over (row, time)."""
    require(
        kind in EMBEDDING_KINDS,
        f"The embedding must be one of {list(EMBEDDING_KINDS)}; got {kind!r}.",
    )
    max_count = min(len(traces) - 1, traces.shape[1])
    require(
        isinstance(component_count, Integral) and 1 <= component_count <= max_count,
        f"`components` must be an integer from 1 to {max_count} for {len(traces)} traces of "
        f"{traces.shape[1]} frames; got {component_count!r}. Reduce it, or pass more traces.",
    )
    require(np.ptp(traces, axis=0).any(), "All traces are identical. Pass traces that differ.")
    traces = np.asarray(traces, dtype=float)
    if kind == "lle":
        return _fit_locally_linear(traces, component_count)
    return _fit_principal_components(traces, kind, component_count)


def cross_validate_truncation(embedding: Embedding, traces: Array) -> Array:
    """Compute the truncation error of each training trace under axes fitted without it.

    Principal axes fit their own `traces`, over (row, time), better than new ones.
    """
    if isinstance(embedding, LocallyLinear):
        return traces - embedding.decode_leave_one_out()
    component_count = len(embedding.axes)
    scaled = (traces - traces.mean(axis=0)) / embedding.scale
    basis = compute_principal_axes(scaled, min(component_count + EXTRA_AXIS_COUNT, *scaled.shape))
    scores = scaled @ basis.T
    residuals = np.empty_like(scores)
    fold_indices = np.arange(len(traces)) % MAX_TRUNCATION_FOLDS
    for fold in np.unique(fold_indices):
        is_held_out = fold_indices == fold
        centred = scores - scores[~is_held_out].mean(axis=0)
        _, vectors = np.linalg.eigh(centred[~is_held_out].T @ centred[~is_held_out])
        truncated_axes = vectors[:, :-component_count]
        residuals[is_held_out] = centred[is_held_out] @ truncated_axes @ truncated_axes.T
    return (scaled + (residuals - scores) @ basis) * embedding.scale


def compute_span(traces: Array, component_count: int) -> Array:
    """Compute orthonormal directions, over (axis, time), in which `traces` vary."""
    centred = traces - traces.mean(axis=0)
    axes = compute_principal_axes(centred, min(component_count + EXTRA_AXIS_COUNT, *traces.shape))
    singular_values = np.linalg.norm(centred @ axes.T, axis=0)
    return axes[singular_values > SPAN_TOLERANCE * singular_values[0]]


def compute_principal_axes(matrix: Array, axis_count: int) -> Array:
    """Compute the leading right singular vectors of `matrix`, over (axis, column)."""
    from sklearn.utils.extmath import randomized_svd

    _, _, axes = randomized_svd(
        matrix,
        axis_count,
        n_oversamples=SVD_OVERSAMPLE_COUNT,
        n_iter=SVD_POWER_ITERATIONS,
        random_state=0,
    )
    return axes


def _fit_principal_components(traces: Array, kind: str, component_count: int) -> EmbeddedTraces:
    mean = traces.mean(axis=0)
    scale = _compute_frame_scale(traces, mean, kind)
    axes = compute_principal_axes((traces - mean) / scale, component_count)
    embedding = PrincipalComponents(mean, scale, axes)
    return EmbeddedTraces(embedding, embedding.encode(traces))


def _compute_frame_scale(traces: Array, mean: Array, kind: str) -> Array:
    if kind == "pca-z":
        sd = traces.std(axis=0)
        return np.maximum(sd, MIN_RELATIVE_SD * sd.max())
    if kind == "pca-balanced":
        variance = traces.var(axis=0)
        return np.sqrt(variance + variance.mean() / VARIANCE_FLOOR_DIVISOR)
    slope = np.abs(np.gradient(mean))
    if kind == "pca-weighted" and slope.any():
        return (1 + SLOPE_WEIGHT * slope / slope.mean()) ** -0.5
    return np.ones_like(mean)


def _fit_locally_linear(traces: Array, component_count: int) -> EmbeddedTraces:
    from sklearn.manifold import locally_linear_embedding

    neighbour_count = _count_neighbours(component_count)
    require(
        neighbour_count < len(traces) <= MAX_LLE_TRACES,
        f"Locally linear embedding requires {neighbour_count + 1} to {MAX_LLE_TRACES:,} traces; "
        f"got {len(traces):,}. Use PCA.",
    )
    coordinates, _ = locally_linear_embedding(
        traces, n_neighbors=neighbour_count, n_components=component_count, eigen_solver="dense"
    )
    return EmbeddedTraces(LocallyLinear(traces, coordinates), coordinates)


def _count_neighbours(component_count: int) -> int:
    return max(MIN_NEIGHBOURS, component_count)


def _parse_on_grid(traces: Any, frame_count: int) -> Array:
    traces = parse_traces(traces)
    check_time_grid(traces, frame_count, None)
    return traces.to_numpy()
