"""Run batches in this process, in a pool of worker processes, or on joblib's backend.

joblib and `concurrent.futures` abandon every pending task when one process dies, and cannot stop
a single task. So each worker here is a separate subprocess, driven by one thread, and a crash or
a timeout fails only the run that caused it.

Each worker imports this module. Neither it nor its imports load pandas, xarray or joblib at the
top level, as those would take most of a worker's start-up time.
"""

import atexit
import functools
import importlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from bayes_cardio._utils.parallel import (
    count_available_cores,
    count_configured_workers,
    get_dask_client,
    has_workers,
    map_workers,
    mark_as_worker,
)
from bayes_cardio.errors import BayesCardioError
from bayes_cardio.simulators.fingerprint import compute_fingerprint, is_user_module
from bayes_cardio.simulators.job import Batch, BatchResult, Job, RunRecord, bisect_batch

WORKER_PROGRAM = "from bayes_cardio.simulators.pool import serve_requests; serve_requests()"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
EXIT_TIMEOUT = 5  # seconds for a process that closed its pipe to exit; a heuristic

type Results = Generator[tuple[int, BatchResult]]  # each with the index of its batch

# Workers that a later pool may reuse, which saves their start-up time.
_spare_workers: list[Worker] = []


class Executor:
    """Runs the batches of one `job`. Set the job's tracker before the first other call."""

    def __init__(self, function: Callable[[Any], Any], timeout: float | None) -> None:
        self.job = Job(function)
        self.timeout = timeout
        self._pool: WorkerPool | None = None

    def map_batches(self, batches: Sequence[Batch], mark_started: Callable[[int], None]) -> Results:
        """Yield results as they finish. `mark_started` precedes each batch in this process."""
        if pool := self._get_pool():
            yield from pool.map_batches(batches)
        elif has_workers():
            yield from self._map_on_backend(batches)
        else:
            for index, batch in enumerate(batches):
                mark_started(index)
                yield index, self.job.evaluate_batch(batch)

    def isolate_runs(self) -> bool:
        """Move all further runs out of this process. Return whether that is possible."""
        if self._get_pool() or has_workers():
            return True
        try:
            self._pool = WorkerPool(self.job, 1, self.timeout)
            self._pool.start_worker()
        except BayesCardioError:
            self._pool = None
        return self._pool is not None

    def compute_worker_components(self) -> Mapping[str, str] | None:
        """Fingerprint the simulator as local workers import it; None if there are none."""
        pool = self._get_pool()
        return pool.compute_components() if pool else None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _get_pool(self) -> WorkerPool | None:
        """Return the pool for local processes and timeouts. Threads and clusters use joblib."""
        from joblib.parallel import LokyBackend, get_active_backend

        if has_workers():
            needs_pool = isinstance(get_active_backend()[0], LokyBackend)
        else:
            needs_pool = self.timeout is not None
        if needs_pool and self._pool is None:
            self._pool = WorkerPool(self.job, count_configured_workers(), self.timeout)
        return self._pool

    def _map_on_backend(self, batches: Sequence[Batch]) -> Results:
        """Run on joblib's backend; in child processes with a timeout, or after a worker died."""
        remaining = dict(enumerate(batches))
        worker_errors: tuple[type[Exception], ...] = ()
        if get_dask_client():
            from distributed import KilledWorker

            serialise_job(self.job)  # names the cause if it cannot be sent
            worker_errors = (KilledWorker,)
        if self.timeout is None:
            with suppress(*worker_errors):
                tasks = [functools.partial(self.job.evaluate_batch, batch) for batch in batches]
                for index, result in map_workers(tasks):
                    del remaining[index]
                    yield index, result
        if not remaining:
            return
        indices = list(remaining)
        tasks = [
            functools.partial(evaluate_isolated, self.job, batch, self.timeout)
            for batch in remaining.values()
        ]
        for task_index, result in map_workers(tasks):
            yield indices[task_index], result


class WorkerPool:
    """Up to `size` workers that hold one `job`. They start when they are first needed."""

    def __init__(self, job: Job, size: int, timeout: float | None) -> None:
        self._payload = serialise_job(job)
        self._size = size
        self._timeout = timeout
        self._environment = _create_environment(size)
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._busy):
            worker.kill_process()
        while self._idle:
            worker = self._idle.pop()
            with suppress(WorkerStoppedError):
                # A user module may be edited before the next call, so its worker is not reused.
                if worker.is_alive and not worker.call_method(Server.has_user_modules):
                    _spare_workers.append(worker)
                    continue
            worker.close()

    def map_batches(self, batches: Sequence[Batch]) -> Iterator[tuple[int, BatchResult]]:
        """Yield each batch's index and result, as it finishes."""
        executor = ThreadPoolExecutor(self._size)
        try:
            indices = {
                executor.submit(self.evaluate_batch, batch): index
                for index, batch in enumerate(batches)
            }
            for future in as_completed(indices):
                yield indices[future], future.result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def evaluate_batch(self, batch: Batch) -> BatchResult:
        """Run `batch`. If it stops its worker, bisect it until the failing rows are isolated."""
        with self._acquire_worker() as worker:
            try:
                if not isinstance(batch, dict):  # so that the import does not count as run time
                    worker.call_method(Server.import_module, "pandas")
                return worker.call_method(Server.evaluate_batch, batch, timeout=self._timeout)
            except WorkerStoppedError as error:
                exceeded_timeout = self._timeout if worker.has_timed_out else None
                record = RunRecord(str(error), exceeded_timeout=exceeded_timeout)
        if isinstance(batch, dict) or len(batch) == 1 or self._is_closed:
            return BatchResult([record])
        first, second = map(self.evaluate_batch, bisect_batch(batch))
        accesses = [*first.file_accesses, *second.file_accesses]
        return BatchResult(first.records + second.records, accesses)

    def start_worker(self) -> None:
        """Raise now if a worker cannot load the job."""
        with self._acquire_worker():
            pass

    def compute_components(self) -> Mapping[str, str]:
        """Fingerprint the simulator as the workers import it."""
        with self._acquire_worker() as worker:
            return worker.call_method(Server.compute_components)

    @contextmanager
    def _acquire_worker(self) -> Iterator[Worker]:
        try:
            worker = self._idle.pop()
            is_loaded = True
        except IndexError:
            worker = self._create_worker()
            is_loaded = False
        self._busy.add(worker)
        try:
            if self._is_closed:
                raise BayesCardioError("The runs were interrupted.")
            if not is_loaded:
                self._load_job(worker)
            yield worker
        except BaseException:
            worker.close()
            raise
        finally:
            self._busy.discard(worker)
        if worker.is_alive and not self._is_closed:
            self._idle.append(worker)
        else:
            worker.close()

    def _create_worker(self) -> Worker:
        with suppress(IndexError):
            while worker := _spare_workers.pop():
                if worker.is_alive and worker.environment == self._environment:
                    return worker
                worker.close()
        return Worker(self._environment)

    def _load_job(self, worker: Worker) -> None:
        try:
            worker.call_method(Server.load_job, self._payload, str(Path.cwd()), self._size > 1)
        except WorkerStoppedError as error:
            raise BayesCardioError(
                f"A worker process stopped while it loaded the simulator: {error}. Check that the "
                "simulator's modules can be imported in a new Python process."
            ) from error


class WorkerStoppedError(Exception):
    """The process exited before it replied. The message is the cause."""


class Worker:
    """The parent's handle to one worker process."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.has_timed_out = False
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", WORKER_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )

    @property
    def is_alive(self) -> bool:
        return not self.has_timed_out and self._process.poll() is None

    def call_method[Reply](
        self, method: Callable[..., Reply], *arguments: Any, timeout: float | None = None
    ) -> Reply:
        """Call a `method` of `Server` in the process, which is killed after `timeout` seconds."""
        request = (method.__name__, arguments)
        timer = threading.Timer(timeout, self._handle_timeout) if timeout else None
        try:
            if timer:
                timer.start()
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            with suppress(subprocess.TimeoutExpired):  # it may still be exiting with its own status
                self._process.wait(timeout=EXIT_TIMEOUT)
            self.close()
            raise WorkerStoppedError(self._describe_exit(timeout)) from error
        finally:
            if timer:
                timer.cancel()
        # A timeout kills the worker's children first, so it may reply with an unfinished result.
        if self.has_timed_out:
            self.close()
            raise WorkerStoppedError(self._describe_exit(timeout))
        if isinstance(reply, BayesCardioError):
            raise reply
        return reply

    def kill_process(self) -> None:
        kill_process_tree(self._process.pid)

    def close(self) -> None:
        self.kill_process()
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass

    def _handle_timeout(self) -> None:
        self.has_timed_out = True
        self.kill_process()

    def _describe_exit(self, timeout: float | None) -> str:
        status = self._process.returncode
        if self.has_timed_out:
            return f"TimeoutError: the run was stopped at the timeout of {timeout:g} s"
        if -status in signal.valid_signals():
            name = signal.Signals(-status).name
            return f"the run crashed its process with {name} ({signal.strsignal(-status)})"
        return f"the run ended its process with exit status {status}"


class Server:
    """The state of a worker process. Its methods are the requests that a `Worker` can send."""

    job: Job

    def load_job(self, payload: bytes, working_directory: str, shares_cores: bool) -> None:
        os.chdir(working_directory)
        if shares_cores:
            mark_as_worker()
        try:
            self.job = pickle.loads(payload)
        except (Exception, SystemExit) as error:
            raise BayesCardioError(
                f"A worker process cannot load the simulator ({type(error).__name__}: {error}). "
                "Define it in a module that can be imported, or run without workers and timeout."
            ) from None

    def import_module(self, name: str) -> None:
        importlib.import_module(name)

    def evaluate_batch(self, batch: Batch) -> BatchResult:
        return self.job.evaluate_batch(batch)

    def compute_components(self) -> Mapping[str, str]:
        return compute_fingerprint(self.job.function).components

    def has_user_modules(self) -> bool:
        modules = [module for name, module in sys.modules.items() if name != "__main__"]
        return any(hasattr(module, "__name__") and is_user_module(module) for module in modules)


def serve_requests() -> None:
    """Run the main loop of a worker process, which answers one request at a time."""
    # The pipes move to private descriptors, so that the simulator cannot read or write them.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a surviving fork would hide a crash from the parent
        os.register_at_fork(after_in_child=replies.close)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    server = Server()
    while requests.peek(1):
        method_name, arguments = pickle.load(requests)
        try:
            reply = getattr(server, method_name)(*arguments)
        except BayesCardioError as error:
            reply = error
        sys.stdout.flush()
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def kill_process_tree(pid: int) -> None:
    """Kill the process `pid`, its descendants, and the process group that it leads."""
    root = None
    descendants = []
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        descendants = root.children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    if os.name == "posix":  # only the group includes orphaned descendants
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    if root is not None:  # last, as it may be this process
        with suppress(psutil.Error):
            root.kill()


def evaluate_isolated(job: Job, batch: Batch, timeout: float | None) -> BatchResult:
    """Run one batch in a child process, as a task of another parallel backend."""
    with closing(WorkerPool(job, 1, timeout)) as pool:
        return pool.evaluate_batch(batch)


def serialise_job(job: Job) -> bytes:
    """Pickle `job`, with its lambdas, closures and functions of ``__main__`` by value."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(job)
    except Exception as error:  # pickling can raise any type
        raise BayesCardioError(
            f"The simulator cannot be sent to a worker process, since it cannot be pickled "
            f"({error}). Create locks, open files and solver handles inside the function, or run "
            "with workers=1 and without timeout."
        ) from error
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # pickle refers to a cached function by name, but a worker has another `__main__`.
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _create_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _create_environment(worker_count: int) -> dict[str, str]:
    """Copy this process's environment and import path, and divide the cores among workers."""
    thread_count = str(max(count_available_cores() // worker_count, 1))
    limits = dict.fromkeys(THREAD_VARIABLES, thread_count) if worker_count > 1 else {}
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return limits | dict(os.environ) | {"PYTHONPATH": import_path}


def _exit_with_parent() -> None:
    """Kill this worker when its parent exits. Signals to the parent's process group miss it."""
    psutil.Process(os.getppid()).wait()
    kill_process_tree(os.getpid())


@atexit.register
def _close_spare_workers() -> None:
    while _spare_workers:
        _spare_workers.pop().close()
