"""Run nutpie's No-U-Turn Sampler (NUTS) on a compiled log density, without PyTensor.

The log density is a C callback with `CALLBACK_SIGNATURE`. It receives the model's data as one
vector, which `pack_arrays` builds and `create_unpacker` reads, so one compilation serves all sizes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import carray, cfunc, njit
from numba.np.unsafe.ndarray import to_fixed_tuple

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.lapack import NO_WRAPPER_OPTIONS
from bayes_cardio._utils.parallel import map_threads
from bayes_cardio.sampling.diagnostics import Draws, compute_diagnostics, has_converged

# (dimension, point, gradient, value, packed data) -> status
CALLBACK_SIGNATURE = "i8(u8, CPointer(f8), CPointer(f8), CPointer(f8), CPointer(f8))"
# (dimension, expanded dimension, point, expanded point, data) -> status
EXPAND_SIGNATURE = "i8(u8, u8, CPointer(f8), CPointer(f8), voidptr)"
RECOVERABLE_ERROR = 3  # the status that makes nutpie reject a point

NUMERIC_STATISTICS = ("energy", "depth", "n_steps", "step_size", "logp", "mean_tree_accept")
# ArviZ's name: nutpie's name.
BOOLEAN_STATISTICS = {"diverging": "diverging", "reached_max_treedepth": "maxdepth_reached"}

# The retry policy. These are heuristics that were not fitted.
MAX_THINNING = 8
MAX_TUNE_FACTOR = 2  # bounds the growth of the warm-up with the chain length
REJECTION_RATE_DIVISOR = 3  # applied to 1 - target_accept after divergences
MAX_EXTENSIBLE_R_HAT = 1.05  # up to this, chains are only too short, so a retry extends them

POLL_INTERVAL = 0.2  # seconds between checks for progress and for Ctrl-C

type Trace = dict[str, Array]  # over (chain, draw, ...)
type ProgressCallback = Callable[[float], None]  # takes the completed fraction; may raise to cancel

# LLVM optimises a function's callees again, so each call level that is not inlined costs seconds.
compile_inline = njit(inline="always")


class Chains(NamedTuple):
    """The result of `sample_density`."""

    draws: Array  # (chain, draw, parameter)
    diverging: Array  # (chain, draw)
    energy: Array  # (chain, draw)


class SamplerSettings(Protocol):
    """The settings of `sample_with_retries`. `bc.NUTS` documents them."""

    @property
    def draws(self) -> int: ...
    @property
    def tune(self) -> int: ...
    @property
    def chains(self) -> int: ...
    @property
    def target_accept(self) -> float: ...
    @property
    def min_ess(self) -> float: ...
    @property
    def retries(self) -> int: ...


def sample_with_retries[Result: Draws](
    model: Any,
    settings: SamplerSettings,
    convert_draws: Callable[[Array, Trace], Sequence[Result]],
    rng: np.random.Generator,
    core_count: int,
    report_progress: ProgressCallback,
    **options: Any,
) -> list[tuple[Result, dict[str, Any]]]:
    """Sample until the diagnostics pass, or no retry is left.

    A retry takes smaller steps after divergences. After slow mixing it runs longer chains, and
    thins them to `settings.draws`.

    Args:
        model: The result of `create_nutpie_model`.
        settings: The chain lengths, the convergence criterion and the retry count.
        convert_draws: Maps the points, (chain, draw, coordinate), and the sampler's statistics to
            the results that must converge.
        rng: Seeds each run.
        core_count: The maximum number of chains that run at once.
        report_progress: Receives the completed fraction of the current run.
        options: Further arguments of `nutpie.sample`.

    Returns:
        Each result of the last run, with its `compute_diagnostics`.
    """
    target_accept = settings.target_accept
    thinning = 1
    is_ess_attainable = settings.min_ess <= settings.chains * settings.draws
    traces: list[Trace] = []
    for _ in range(1 + settings.retries):
        existing_count = sum(trace["point"].shape[1] for trace in traces)
        trace = run_nutpie(
            model,
            rng,
            report_progress,
            target_accept=target_accept,
            draws=settings.draws * thinning - existing_count,
            tune=settings.tune * min(thinning, MAX_TUNE_FACTOR),
            chains=settings.chains,
            cores=min(core_count, settings.chains),
            **options,
        )
        traces.append(trace)
        results = convert_draws(*_concatenate_traces(traces, thinning))
        diagnostics = [compute_diagnostics(result) for result in results]
        if all(has_converged(values, settings.min_ess) for values in diagnostics):
            break

        if any(values["divergences"] for values in diagnostics):
            target_accept = 1 - (1 - target_accept) / REJECTION_RATE_DIVISOR
            traces.clear()
        elif thinning < MAX_THINNING and is_ess_attainable:
            thinning *= 2
            if any(values["r_hat"] > MAX_EXTENSIBLE_R_HAT for values in diagnostics):
                traces.clear()
        else:
            break
    return list(zip(results, diagnostics, strict=True))


def sample_density(
    callback: Any,
    data: Array,
    starts: Array,
    draws: int,
    tune: int,
    target_accept: float,
    rng: np.random.Generator,
) -> Chains:
    """Run one chain from each starting point, on all cores, with a low-rank mass matrix.

    Args:
        callback: The log density, a Numba `cfunc` with `CALLBACK_SIGNATURE`.
        data: The result of `pack_arrays`.
        starts: The starting points, (chain, parameter). They are not jittered.
        draws: The draw count of each chain.
        tune: The warm-up step count of each chain.
        target_accept: The acceptance rate that the step size is tuned to.
        rng: Spawns each chain's generator.

    Returns:
        The draws after the warm-up, with their statistics.
    """

    def run_chain(model: Any, chain_rng: np.random.Generator) -> Trace:
        return run_nutpie(
            model,
            chain_rng,
            lambda _: None,
            adaptation="low_rank",
            draws=draws,
            tune=tune,
            chains=1,
            cores=1,
            target_accept=target_accept,
        )

    tasks = [
        partial(run_chain, create_nutpie_model(callback, data, start, jitter=0), chain_rng)
        for start, chain_rng in zip(starts, rng.spawn(len(starts)), strict=True)
    ]
    traces = list(map_threads(tasks))
    names = ("point", "diverging", "energy")
    return Chains._make(np.array([trace[name][0] for trace in traces]) for name in names)


def create_nutpie_model(callback: Any, data: Array, start: Array, jitter: float = 1) -> Any:
    """Create a model that nutpie samples without the interpreter. Its one variable is ``point``.

    Args:
        callback: The log density, a Numba `cfunc` with `CALLBACK_SIGNATURE`.
        data: The result of `pack_arrays`, which `callback` receives by address.
        start: The centre of the chains' starting points, (coordinate,).
        jitter: The half-width of the uniform noise that is added to `start`.
    """
    from nutpie.compile_pymc import CompiledPyMCModel

    size = len(start)

    def draw_initial_point(seed: int) -> Array:
        return start + np.random.default_rng(seed).uniform(-jitter, jitter, size)

    return CompiledPyMCModel(
        compiled_logp_func=callback,
        compiled_expand_func=_compile_expand_callback(),
        initial_point_func=draw_initial_point,
        user_data=data,
        n_expanded=size,
        shape_info=(["point"], [slice(size)], [(size,)]),
        shared_data={},
        shared_var_keys={},
        logp_func=None,
        expand_func=None,
        dims={},
        _n_dim=size,
        _shapes={"point": (size,)},
        _coords={},
    )


def run_nutpie(
    model: Any, rng: np.random.Generator, report_progress: ProgressCallback, **settings: Any
) -> Trace:
    """Run nutpie once, so that Ctrl-C interrupts it.

    Args:
        model: The result of `create_nutpie_model`.
        rng: Seeds the run.
        report_progress: Receives the completed fraction.
        settings: Arguments of `nutpie.sample`, with `draws`.

    Returns:
        ``point``, (chain, draw, coordinate), and the statistics by nutpie's names, (chain, draw).
    """
    import nutpie

    completed_fraction = 0.0

    def record_progress(chains: list[Any]) -> None:
        nonlocal completed_fraction
        fractions = [chain.finished_draws / chain.total_draws for chain in chains]
        completed_fraction = sum(fractions) / len(fractions)

    # A blocking call would suppress Ctrl-C, and return the draws so far as if they were complete.
    sampler = nutpie.sample(
        model,
        seed=int(rng.integers(2**63)),
        save_warmup=False,
        progress_bar=False,
        progress_callback=record_progress,
        blocking=False,
        return_raw_trace=True,
        **settings,
    )
    raw_trace = None
    try:
        while raw_trace is None:
            try:
                raw_trace = sampler.wait(timeout=POLL_INTERVAL)
            except TimeoutError:
                report_progress(completed_fraction)
    finally:
        if raw_trace is None:
            sampler.cancel()
    return _read_trace(raw_trace, settings["draws"])


def pack_arrays(data: Mapping[str, Array]) -> Array:
    """Flatten `data` to one vector: the length of the rest, then each array's shape and values."""
    segments: list[Any] = []
    for array in data.values():
        segments += [array.shape, array.ravel()]
    return np.concatenate([[sum(map(len, segments))], *segments], dtype=float)


@compile_inline
def view_packed_data(address: Any) -> Array:
    """Return ``pack_arrays(data)[1:]``, given the `address` of ``pack_arrays(data)``."""
    return carray(address, int(address[0]) + 1)[1:]


def create_unpacker(ranks: list[int]) -> Any:
    """Create a Numba function from `view_packed_data` to a tuple of views with these `ranks`."""
    if not ranks:
        return compile_inline(lambda packed: ())
    read_first_array = _create_array_reader(ranks[0])
    unpack_remainder = create_unpacker(ranks[1:])

    @compile_inline
    def unpack_arrays(packed: Array) -> Any:
        array, remainder = read_first_array(packed)
        return (array, *unpack_remainder(remainder))

    return unpack_arrays


@compile_inline
def write_density_result(result: tuple[float, Array], value: Any, gradient: Any) -> int:
    """Copy a log density and its gradient to a callback's pointers, and return its status."""
    value[0] = result[0]
    for i in range(len(result[1])):
        gradient[i] = result[1][i]
    return 0 if np.isfinite(result[0] + result[1].sum()) else RECOVERABLE_ERROR


def _read_trace(raw_trace: Any, draw_count: int) -> Trace:
    """Convert nutpie's Arrow tables, one for each chain, and drop the warm-up."""
    from arro3.core import list_flatten

    def stack_chains(chains: Iterable[Array]) -> Array:
        return np.array([chain[-draw_count:] for chain in chains])

    point_tables, statistic_tables = raw_trace.get_arrow_trace()
    trace = {
        name: stack_chains(np.asarray(table[name]) for table in statistic_tables)
        for name in (*NUMERIC_STATISTICS, *BOOLEAN_STATISTICS.values())
    }
    trace["point"] = stack_chains(
        np.asarray(list_flatten(table["point"])).reshape(table.num_rows, -1)
        for table in point_tables
    )
    return trace


def _concatenate_traces(traces: list[Trace], thinning: int) -> tuple[Array, Trace]:
    """Concatenate and thin the chains. Return the points, and the statistics by ArviZ's names."""
    combined = {name: np.hstack([trace[name] for trace in traces]) for name in traces[0]}
    statistics = {name: combined[name][:, ::thinning] for name in NUMERIC_STATISTICS}
    for name, nutpie_name in BOOLEAN_STATISTICS.items():  # thinning must not hide a divergence
        flags = combined[nutpie_name]
        statistics[name] = flags.reshape(len(flags), -1, thinning).any(axis=-1)
    return combined["point"][:, ::thinning], statistics


@cache
def _create_array_reader(rank: int) -> Any:
    """Create a Numba function from packed data to its first array and the remaining data."""

    @njit(**NO_WRAPPER_OPTIONS)
    def read_array(packed: Array) -> tuple[Array, Array]:
        shape: Any = to_fixed_tuple(packed[:rank].astype(np.int64), rank)  # type: ignore[call-arg]
        stop = rank + int(packed[:rank].prod())
        return packed[rank:stop].reshape(shape), packed[stop:]

    return read_array


@cache
def _compile_expand_callback() -> Any:
    return cfunc(EXPAND_SIGNATURE, cache=True)(_copy_point)


def _copy_point(size: int, expanded_size: int, point: Any, expanded: Any, data: Any) -> int:
    source = carray(point, size)
    destination = carray(expanded, size)
    for i in range(len(source)):
        destination[i] = source[i]
    return 0
