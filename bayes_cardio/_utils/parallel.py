"""Parallel execution: BLAS threads, thread pools, joblib workers and progress bars."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from operator import call
from typing import Any

from threadpoolctl import ThreadpoolController

from bayes_cardio.errors import BayesCardioError, collect_warnings, warn
from bayes_cardio.findings import Finding

# The largest min(rows, terms) of a regression that runs on one BLAS thread. A heuristic.
MAX_SINGLE_THREADED_SIZE = 1000

# A task's index, its result, and the warnings that it issued.
type _Outcome[Result] = tuple[int, Result, list[Finding]]

_is_worker = ContextVar("is_worker", default=False)


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Re-raise a KeyboardInterrupt that compiled code has wrapped in a SystemError."""
    try:
        yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread within a context. More threads slow small factorisations down."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


def select_blas_threads(row_count: int, term_count: int) -> AbstractContextManager[Any]:
    """Return a context in which BLAS is multithreaded only if the regression is large enough."""
    if min(row_count, term_count) <= MAX_SINGLE_THREADED_SIZE:
        return limit_blas_threads()
    return nullcontext()


def mark_as_worker() -> None:
    """Restrict the rest of this thread's work to one core, since other workers use the others."""
    _is_worker.set(True)


def count_available_cores() -> int:
    """Count the cores that the caller may use, which is 1 inside a worker."""
    from joblib import cpu_count

    return 1 if _is_worker.get() else cpu_count()


def count_configured_workers() -> int:
    """Count the workers that `joblib.parallel_config` sets: 1 by default and inside a worker."""
    from joblib import effective_n_jobs

    return 1 if _is_worker.get() else effective_n_jobs(None)


def get_dask_client() -> Any:
    """Return the client of joblib's Dask backend, or None if that is not the active backend."""
    from joblib.parallel import get_active_backend

    if _is_worker.get():
        return None
    backend, _ = get_active_backend()
    return getattr(backend, "client", None)


def has_workers() -> bool:
    """Return whether `map_workers` runs its tasks outside the calling thread."""
    return count_configured_workers() > 1 or get_dask_client() is not None


def use_default_workers(max_workers: int) -> AbstractContextManager[Any]:
    """Return a context with up to `max_workers` processes, unless the user configured joblib."""
    from joblib.parallel import get_active_backend, parallel_config

    _, configured_jobs = get_active_backend()
    if configured_jobs is not None:
        return nullcontext()
    return parallel_config("loky", n_jobs=min(max_workers, count_available_cores()))


def map_threads[Result](
    tasks: Sequence[Callable[[], Result]], max_threads: int = 1024
) -> list[Result]:
    """Run tasks that release the GIL on a thread pool.

    Args:
        tasks: Callables without arguments.
        max_threads: A limit on the pool's size, besides the number of available cores.

    Returns:
        The results, in the order of `tasks`.
    """
    if min(len(tasks), max_threads) == 1 or count_available_cores() == 1:
        return [task() for task in tasks]
    pool = ThreadPoolExecutor(min(count_available_cores(), max_threads))
    try:
        return list(pool.map(call, tasks))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_workers[Result](tasks: Sequence[Callable[[], Result]]) -> Iterator[tuple[int, Result]]:
    """Run tasks on the configured joblib workers, and reissue their warnings in this thread.

    Args:
        tasks: Picklable callables without arguments.

    Returns:
        An iterator of (index in `tasks`, result), in order of completion.
    """
    from joblib import Parallel, delayed

    if not has_workers():
        return ((index, task()) for index, task in enumerate(tasks))
    jobs = (partial(_run_task, index, task) for index, task in enumerate(tasks))
    if count_configured_workers() == 1:
        # joblib would run the tasks of a single-threaded Dask cluster in this process.
        client = get_dask_client()
        return _relay_warnings(client.submit(job, pure=False).result() for job in jobs)
    try:
        parallel = Parallel(return_as="generator_unordered", batch_size=1)
    except ValueError as error:
        raise BayesCardioError(
            "The configured joblib backend cannot return results as they complete. Pass "
            'joblib.parallel_config backend="loky" for processes on this machine, or "dask".'
        ) from error
    return _relay_warnings(parallel(delayed(job)() for job in jobs))


@contextmanager
def show_progress(
    description: str, total: float, is_enabled: bool | None = None
) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error, and yield a function that advances it.

    Args:
        description: The label of the bar.
        total: The amount of work at completion.
        is_enabled: Whether to show the bar. By default it is shown only on a terminal.
    """
    if is_enabled is None:
        is_enabled = sys.stderr.isatty()
    if not is_enabled:
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task_id, amount)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS is detected only once it is loaded)

    return ThreadpoolController()


def _run_task[Result](index: int, task: Callable[[], Result]) -> _Outcome[Result]:
    token = _is_worker.set(True)
    try:
        with limit_blas_threads(), collect_warnings() as findings:
            return index, task(), findings
    finally:
        _is_worker.reset(token)


def _relay_warnings[Result](outcomes: Iterable[_Outcome[Result]]) -> Iterator[tuple[int, Result]]:
    for index, result, findings in outcomes:
        for finding in findings:
            warn(finding)
        yield index, result
