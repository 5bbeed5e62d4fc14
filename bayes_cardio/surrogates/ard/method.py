"""The base of the hierarchical methods, which schedules a fit's outputs and checkpoints them.

A checkpoint holds one completed joint model, and is named by a hash of its data, options and seed.
The string keys in this module are the stored format: they must not follow a renaming in the code.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import (
    count_available_cores,
    count_configured_workers,
    has_workers,
    limit_blas_threads,
    map_workers,
    show_progress,
)
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.labels import CHAIN_COUNT
from bayes_cardio.errors import BayesCardioError, check_integer, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.io.files import FilePath, check_writable_directory, expand_path, write_atomically
from bayes_cardio.io.serialization import declare_keys, decode_record, encode_record
from bayes_cardio.sampling.nuts import POLL_INTERVAL, ProgressCallback
from bayes_cardio.surrogates.ard.priors import PRIORS, Horseshoe, Prior
from bayes_cardio.surrogates.linear import Method, format_method_name
from bayes_cardio.surrogates.linear.compression import CompressedRegression, split_outputs
from bayes_cardio.surrogates.linear.posterior import (
    ClosedFormPosterior,
    Posterior,
    SampledPosterior,
)

# Size limits, and the model of the run time. These are heuristics that were not fitted.
MAX_TERMS = 5000
MAX_AUTO_TERMS = 500
MAX_COEFFICIENT_DRAWS = 1e9  # in memory: 8 GB, and as much again for the scales
# Sampling the noise parameters takes a pass over the rows for each gradient.
MAX_SAMPLED_NOISE_ROWS = 1000
MAX_SAMPLED_NOISE_COST = 2e6  # rows × terms²
OPERATIONS_PER_SECOND = 2.5e10  # of one core, in the factorisations
GRADIENT_OVERHEAD_SECONDS = 1e-5
LONG_RUNTIME_SECONDS = 1800

# Part of each checkpoint's hash. Change it only if existing checkpoints must not be resumed.
CHECKPOINT_VERSION = "0.1.0"

_SIZE_REMEDY = 'Try a lower degree, q_norm=0.5, fewer outputs, or method="rvm".'
LONG_RUNTIME = FindingType(
    "long_sampling_time",
    Severity.WARNING,
    "{method} on {term_count:,} terms and {output_count} output(s) will take about "
    f"{{hours:,.1f}} hours on {{core_count}} core(s). {_SIZE_REMEDY} "
    "bc.NUTS(checkpoint=directory) lets an interrupted fit resume.",
)
WRITE_FAILED = FindingType(
    "nuts_checkpoint_write_failed",
    Severity.WARNING,
    "Cannot write checkpoints to {directory}: {cause}. The fit continues, but could not resume "
    "after an interruption. Free disk space before you save it.",
)


@declare_keys(prior="prior", draws="draws")
@dataclass(frozen=True)
class HierarchicalMethod(Method):
    """A method that draws the scales and the noise, and then the coefficients exactly."""

    prior: Prior = field(default_factory=Horseshoe)
    draws: int = 1000

    is_sampled = True

    def __post_init__(self) -> None:
        if type(self.prior) not in PRIORS.values():
            choices = ", ".join(f"bc.{kind}()" for kind in PRIORS)
            raise BayesCardioError(
                f"prior must be one of {choices}, or of a subclass that defines stored_kind; got "
                f"{self.prior!r}."
            )
        check_integer("draws", self.draws, 10)

    @abstractmethod
    def sample_model(
        self,
        outputs: list[CompressedRegression],
        rng: np.random.Generator,
        core_count: int,
        report_progress: ProgressCallback,
    ) -> list[SampledPosterior]:
        """Sample one joint model.

        Args:
            outputs: One triangular regression for each of its outputs.
            rng: The only source of randomness.
            core_count: The maximum thread count. The draws must not depend on it.
            report_progress: Receives the completed fraction, and raises to cancel.

        Returns:
            Each standardised output's posterior.
        """

    @property
    def draw_shape(self) -> tuple[int, int]:
        """The chain count, and the draw count of each chain."""
        return CHAIN_COUNT, self.draws

    @property
    def gradient_count(self) -> int:
        """The approximate number of gradient evaluations for one output."""
        return 2 * CHAIN_COUNT * self.draws

    @property
    def checkpoint_directory(self) -> FilePath | None:
        """The directory that stores completed outputs, if any."""
        return None

    @property
    def closed_form(self) -> Method:
        return self.prior.closed_form

    @property
    def is_joint(self) -> bool:
        return self.prior.is_joint

    @property
    def has_flat_prior(self) -> bool:
        return self.closed_form.has_flat_prior

    @property
    def max_auto_terms(self) -> int:
        return self.closed_form.max_auto_terms if self.has_flat_prior else MAX_AUTO_TERMS

    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        return self.closed_form.solve(data)

    def check_size(
        self, row_count: int, term_count: int, output_count: int, row_noun: str = "rows", /
    ) -> None:
        """Reject a fit that exceeds the limits, and warn of a long one."""
        super().check_size(row_count, term_count, output_count, row_noun)
        title = format_method_name(self.name)
        require(
            term_count <= MAX_TERMS,
            f"{title} takes at most {MAX_TERMS:,} terms; got {term_count:,}. {_SIZE_REMEDY}",
        )
        chain_count, draw_count = self.draw_shape
        value_count = output_count * term_count * chain_count * draw_count
        require(
            value_count <= MAX_COEFFICIENT_DRAWS,
            f"The draws would hold {value_count:,} coefficients, and the limit is "
            f"{MAX_COEFFICIENT_DRAWS:,.0f}. {_SIZE_REMEDY}",
        )
        thread_count = min(count_available_cores(), output_count * chain_count)
        core_count = max(count_configured_workers(), thread_count)
        gradient_seconds = _estimate_gradient_seconds(row_count, term_count)
        seconds = output_count * self.gradient_count * gradient_seconds / core_count
        if seconds > LONG_RUNTIME_SECONDS:
            finding = LONG_RUNTIME.create(
                method=title,
                hours=seconds / 3600,
                term_count=term_count,
                output_count=output_count,
                core_count=core_count,
            )
            warn(finding)

    def can_sample_noise(self, row_count: int, term_count: int) -> bool:
        return (
            self.prior.has_random_scales
            and not self.prior.is_joint
            and 1 < term_count < row_count <= MAX_SAMPLED_NOISE_ROWS
            and row_count * term_count**2 <= MAX_SAMPLED_NOISE_COST
        )

    def compute_posteriors(
        self, parts: list[CompressedRegression], seed: int, progress: bool | None
    ) -> list[SampledPosterior]:
        return sample_outputs(parts, self, seed, progress)

    def convert_posterior(
        self, fitted: Sequence[Posterior], posterior: ClosedFormPosterior, seed: int
    ) -> SampledPosterior:
        draws = posterior.sample(create_rng(seed), self.draw_shape)
        if fitted and isinstance(fitted[0], SampledPosterior):
            return draws.pad_variables(fitted[0])
        return draws

    def to_settings(self) -> dict[str, Any]:
        prior_settings = encode_record(self.prior) | {"kind": self.prior.stored_kind}
        return super().to_settings() | {"prior": prior_settings}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        prior_settings = dict(settings["prior"])
        prior_class = PRIORS[prior_settings.pop("kind")]
        prior = decode_record(prior_class, prior_settings)
        return super().from_settings(settings | {"prior": prior})


@dataclass(frozen=True)
class Job:
    """The sampling of one joint model. Its draws depend on these fields, not on where it runs."""

    outputs: list[CompressedRegression]
    method: HierarchicalMethod
    seed: int
    index: int  # among the jobs of the fit

    def run(
        self, core_count: int = 1, report_progress: ProgressCallback = lambda _: None
    ) -> list[SampledPosterior]:
        """Return each output's posterior."""
        rng = create_rng(self.seed, self.index, Stream.SAMPLER)
        return self.method.sample_model(self.outputs, rng, core_count, report_progress)

    def compute_checkpoint_path(self) -> Path | None:
        """Return the path of this job's checkpoint, or None if the method stores none."""
        directory = self.method.checkpoint_directory
        if directory is None:
            return None
        from bayes_cardio.io.migrations import hash_with_stand_ins  # imports joblib

        # A prior's repr holds only released names.
        options = ", ".join(f"{key}={value!r}" for key, value in encode_record(self.method).items())
        method = f"{type(self.method).__qualname__}({options})"
        settings = method, self.seed, self.index, CHECKPOINT_VERSION
        digest = hash_with_stand_ins((_describe_outputs(self.outputs), settings))
        return expand_path(directory) / f"{digest}.npz"


def sample_outputs(
    parts: list[CompressedRegression], method: HierarchicalMethod, seed: int, progress: bool | None
) -> list[SampledPosterior]:
    """Sample every output of `parts`, or read its checkpoint. See `Method.compute_posteriors`."""
    with limit_blas_threads():
        outputs = split_outputs(parts)
        if method.is_joint and outputs:
            jobs = [Job(outputs, method, seed, 0)]
        else:
            jobs = [Job([output], method, seed, index) for index, output in enumerate(outputs)]
        paths = [job.compute_checkpoint_path() for job in jobs]
        results = [read_checkpoint(path) for path in paths]
        pending_jobs = [job for job in jobs if not results[job.index]]
        if pending_jobs and method.checkpoint_directory is not None:
            check_writable_directory(expand_path(method.checkpoint_directory))
        with (
            show_progress("Sampling", len(pending_jobs), progress) as advance_progress,
            closing(_run_jobs(pending_jobs, advance_progress)) as completed_jobs,
        ):
            for job, posteriors in completed_jobs:
                results[job.index] = posteriors
                write_checkpoint(paths[job.index], posteriors)
    return [posterior for posteriors in results for posterior in posteriors]


def write_checkpoint(path: Path | None, posteriors: list[SampledPosterior]) -> None:
    """Store one job's `posteriors`. A failure only warns, since the draws are in memory."""
    if path is None:
        return
    outputs = [_pack_posterior(posterior) for posterior in posteriors]
    arrays: dict[str, Any] = {}
    for name in outputs[0]:
        arrays[name] = [members[name] for members in outputs]
    try:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, names=list(arrays), **arrays)
    except BayesCardioError as error:
        cause = str(error.__cause__ or error)
        warn(WRITE_FAILED.create(directory=str(path.parent), cause=cause))


def read_checkpoint(path: Path | None) -> list[SampledPosterior]:
    """Invert `write_checkpoint`. Return [] if the file is missing, or corrupt and now deleted."""
    if path is None or not path.exists():
        return []
    try:
        return _read_archive(path)
    except MemoryError:
        raise
    except Exception:  # a corrupt archive can raise almost any type of exception
        with suppress(OSError):
            path.unlink()
        return []


def _estimate_gradient_seconds(row_count: int, term_count: int) -> float:
    primal_operations = 2 * term_count**3 / 3
    dual_operations = 2 * row_count**2 * term_count + 2 * row_count**3 / 3
    operation_count = min(primal_operations, dual_operations)
    return GRADIENT_OVERHEAD_SECONDS + operation_count / OPERATIONS_PER_SECOND


def _run_jobs(
    jobs: list[Job], advance_progress: Callable[[float], None]
) -> Generator[tuple[Job, list[SampledPosterior]]]:
    """Yield each job with its result as it completes: on workers, in sequence, or on threads."""
    if not jobs:
        return
    if len(jobs) > 1 and has_workers():
        for index, posteriors in map_workers([job.run for job in jobs]):
            advance_progress(1)
            yield jobs[index], posteriors
        return

    cancellation = threading.Event()
    reported_fractions = np.zeros(len(jobs))

    def report_progress(index: int, fraction: float) -> None:
        if cancellation.is_set():
            raise CancelledError
        advance_progress(fraction - reported_fractions[index])
        reported_fractions[index] = fraction

    core_count = count_available_cores()
    chain_count, _ = jobs[0].method.draw_shape
    # With at least two threads, one job samples while another's diagnostics hold the GIL.
    thread_count = min(len(jobs), core_count, max(2, core_count // chain_count))
    if thread_count == 1:
        for index, job in enumerate(jobs):
            yield job, job.run(core_count, partial(report_progress, index))
            report_progress(index, 1)
        return

    executor = ThreadPoolExecutor(thread_count)
    try:
        futures = {
            executor.submit(job.run, core_count, partial(report_progress, index)): job
            for index, job in enumerate(jobs)
        }
        while futures:  # poll, since Ctrl-C does not interrupt a blocking wait on every platform
            completed = wait(futures, timeout=POLL_INTERVAL, return_when=FIRST_COMPLETED).done
            # Failures come last, so that the other results are checkpointed first.
            for future in sorted(completed, key=lambda future: future.exception() is not None):
                yield futures.pop(future), future.result()
    finally:
        cancellation.set()
        executor.shutdown(wait=False, cancel_futures=True)


def _describe_outputs(outputs: list[CompressedRegression]) -> list[Any]:
    """Return stand-ins that hash as the regressions of release 0.1.0 did."""
    from bayes_cardio.io.migrations import create_stand_in, create_tuple_stand_in

    module = "linear.compression"
    # Pickle writes a repeated object as a back-reference, so shared tuples must stay shared.
    tuples: dict[int, Any] = {id(None): None}
    descriptions = []
    for output in outputs:
        if factors := output.term_factors:
            items: list[Any] = [factors.terms, factors.input_count]
            tuples.setdefault(id(factors), create_tuple_stand_in(module, "Products", items))
        if noise_rows := output.noise_rows:
            items = [noise_rows.model.name, noise_rows.columns, noise_rows.sampler_data]
            tuples.setdefault(id(noise_rows), create_tuple_stand_in(module, "NoiseRows", items))
        state = {
            "rows": output.row_count,
            "root": output.root,
            "target": output.target,
            "unexplained": output.residual_sum_of_squares,
            "column_mean": output.column_mean,
            "output_mean": output.output_mean,
            "mean_variance": output.mean_variance,
            "column_scale": output.column_scale,
            "squared_norms": output.squared_norms,
            "family": output.family,
            "products": tuples[id(factors)],
            "noise_rows": tuples[id(noise_rows)],
        }
        descriptions.append(create_stand_in(module, "Compressed", state))
    return descriptions


def _read_archive(path: Path) -> list[SampledPosterior]:
    with path.open("rb") as stream, np.load(stream) as archive:
        require(archive.zip.testzip() is None, f"A member of {path} fails its checksum.")
        arrays = dict(archive)
    # A corrupt zip directory omits members without an error.
    require(set(arrays.pop("names", arrays)) == arrays.keys(), f"A member of {path} is missing.")
    posteriors = []
    for output in range(len(arrays["coefficient"])):
        members = {name: values[output] for name, values in arrays.items()}
        posteriors.append(_unpack_posterior(members))
    return posteriors


def _pack_posterior(posterior: SampledPosterior) -> dict[str, Array]:
    """Return one output's arrays by archive member name."""
    members = {"coefficient": posterior.coefficient, "noise": posterior.noise}
    groups = {
        "scales": posterior.scales,
        "statistics": posterior.statistics,
        "diagnostics": posterior.diagnostics,
    }
    for prefix, group in groups.items():
        members |= {f"{prefix}.{name}": values for name, values in group.items()}
    return members


def _unpack_posterior(members: dict[str, Array]) -> SampledPosterior:
    """Invert `_pack_posterior`."""

    def get_group(prefix: str) -> dict[str, Array]:
        names = [name for name in members if name.startswith(prefix)]
        return {name.removeprefix(prefix): members[name] for name in names}

    return SampledPosterior(
        coefficient=members["coefficient"],
        noise=members["noise"],
        scales=get_group("scales."),
        statistics=get_group("statistics."),
        diagnostics=get_group("diagnostics."),
    )
