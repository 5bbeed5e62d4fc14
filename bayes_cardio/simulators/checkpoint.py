"""Store finished runs, and decide which rows of a design must still be run.

Each run is stored with the version of the simulator that made it. Every file is an append-only log
of JSON lines, so a killed process loses at most one line.

Runs of format 3 have no version. That format identified a simulator by `joblib.hash` of a shallow
description: its own bytecode and values, and the module path of each class. What reproduces those
hashes must not change: its string literals, the attributes of `Script` that it reads, and
`format_3_code.txt`, which holds that format's description of the built-in callables' code. A
user's callable that holds an object of this package, such as a `Fit`, is not recognised: its hash
covered that object's pickle, with the private classes, fields and caches of that release.
"""

import ast
import hashlib
import inspect
import json
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from io import FileIO
from math import inf
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import joblib
import numpy as np
import pandas as pd

from bayes_cardio.errors import format_list, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.io.files import check_writable_directory
from bayes_cardio.io.migrations import create_stand_in, hash_with_stand_ins
from bayes_cardio.simulators.fingerprint import (
    MISSING,
    ROOT,
    FileAccess,
    FileTracker,
    compute_fingerprint,
    find_named_files,
    is_imported,
)
from bayes_cardio.simulators.job import BatchResult, BuiltInFunction, Job, RunRecord, Script
from bayes_cardio.simulators.outputs import Curve, get_failure, has_values
from bayes_cardio.simulators.pool import Executor

RUNS_FILE = "finished-runs.jsonl"
VERSIONS_FILE = "simulator-versions.jsonl"
STARTED_FILE = "started-runs.jsonl"  # exists only while rows run, or after the process was killed

MAX_INTERRUPTIONS = 2  # the first can be a scheduler's time limit, which the row did not cause
INTERRUPTED = "the process died while this row was running; retry=True (--retry) runs it again"

NOT_WRITABLE = FindingType(
    "checkpoint_not_writable",
    Severity.WARNING,
    "Cannot write the checkpoint in {directory}: {cause}. The runs continue, but cannot be "
    "resumed. Free disk space there before you save the results.",
)
FILE_CHANGED = FindingType(
    "file_changed_during_runs",
    Severity.ERROR,
    "{path} changed while the simulator was running, so these runs used different contents. "
    "Repeat the call to run them again.",
)
STALE_RUNS = FindingType(
    "stale_runs_used",
    Severity.WARNING,
    "Runs from {directory} are used as requested, although the simulator has changed since it "
    "made them{changes}.",
)
# Progress notices: these are printed, and belong to no verdict.
STALE_RUNS_REPEATED = FindingType(
    "stale_runs_repeated",
    Severity.INFO,
    "The simulator has changed since it made the runs in {directory}{changes}, so they are run "
    "again. To use them instead, pass allow_stale=True (--allow-stale).",
)
ROWS_INTERRUPTED = FindingType(
    "rows_interrupted",
    Severity.INFO,
    "The last attempt died while running row {labels}. If it hangs, pass timeout= (--timeout).",
)
RUNS_REUSED = FindingType("runs_reused", Severity.INFO, "Reused {count:,} runs from {directory}.")

type RowKey = tuple[str, int]  # the inputs as JSON, and how many equal rows precede this one

_encode_entry = json.JSONEncoder(default=np.ndarray.tolist).encode
_encode_inputs = json.JSONEncoder(sort_keys=True, default=str).encode

VERSION_ID = "format 3"
HASHES_FILE = "simulator-hashes.txt"


@dataclass
class Version:
    """One state of the simulator's code, values and files.

    Attributes:
        components: The accepted digests of each part of its fingerprint. There are several where
            the runs themselves change a value, such as a counter or a memo.
        read, named, written: As in `FileAccess`, over all its runs.
        presumed: The files that its code names, until a run shows which of them are outputs.
        rewritten: The files that a run read and then wrote, such as a solver's input.
        final: The digests with which the last call left those, unless it was killed.
    """

    components: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    read: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    named: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    written: set[str] = field(default_factory=set)
    presumed: Mapping[str, str] = field(default_factory=dict)
    rewritten: set[str] = field(default_factory=set)
    final: Mapping[str, str] = field(default_factory=dict)
    records: dict[RowKey, RunRecord] = field(default_factory=dict)

    def apply_entry(self, entry: Mapping[str, Any]) -> None:
        """Apply one line of `VERSIONS_FILE`."""
        digests_by_key = {"components": self.components, "read": self.read, "named": self.named}
        for key, digests in digests_by_key.items():
            for name, digest in entry.get(key, {}).items():
                digests[name].add(digest)
        self.written.update(entry.get("written", ()))
        self.presumed = entry.get("presumed", self.presumed)
        self.rewritten.update(entry.get("rewritten", ()))
        self.final = entry.get("final", self.final)

    def list_changed_components(self, components: Mapping[str, str]) -> list[str]:
        return [
            name
            for name, digest in components.items()
            if digest not in self.components.get(name, ())
        ]

    def list_changed_files(self, tracker: FileTracker) -> list[str]:
        changed = [path for path in self.final if tracker.compute_digest(path) != self.final[path]]
        for path in sorted({*self.read, *self.named, *self.presumed} - self.written):
            digest = tracker.compute_digest(path)
            recorded = self.read.get(path, set()) | self.named.get(path, set())
            # A file that was only named may be a flag or a lock, whose absence changes no result.
            is_relevant = digest != MISSING or path in self.read
            if is_relevant and (recorded or {self.presumed[path]}) != {digest}:
                changed.append(path)
        return changed


class Checkpoint:
    """The runs in `directory` that are valid for the simulator as it is now.

    Args:
        function: The simulator's callable.
        components: Its fingerprint.
        tracker: Hashes the files on which runs depend.

    Attributes:
        records: The valid runs.
        stale_records: The runs of other versions; of two for one row, the later.
        changes: What has changed since the latest other version.
        interruptions: For each row that was running when a process died, how often that happened.
    """

    def __init__(
        self, directory: Path, function: Any, components: Mapping[str, str], tracker: FileTracker
    ) -> None:
        check_writable_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.records: dict[RowKey, RunRecord] = {}
        self.stale_records: dict[RowKey, RunRecord] = {}
        self.changes: list[str] = []
        self._files: dict[str, FileIO] = {}
        self._tracker = tracker
        self._is_writable = True
        self._versions = self._read_versions()
        self._version_id = uuid.uuid4().hex[:12]

        unversioned = self._versions.get(VERSION_ID)
        is_unidentified = unversioned is not None and not unversioned.components
        if is_unidentified and is_same_simulator(directory, function):
            presumed = {path: tracker.compute_digest(path) for path in tracker.named_files}
            entry = {"components": components, "presumed": presumed}
            self._update_version(VERSION_ID, entry)

        for version_id, version in self._versions.items():
            changes = version.list_changed_components(components)
            changes = changes or version.list_changed_files(tracker)
            if not changes:
                self.records |= version.records
                self._version_id = version_id
            elif version.records:
                self.stale_records |= version.records
                self.changes = changes if version.components else []
        self.accept_components(components)
        self.interruptions = Counter(
            (entry["inputs"], entry["repeat"])
            for entry in self._read_entries(STARTED_FILE)
            if entry.get("version") == self._version_id
        )

    def accept_components(self, components: Mapping[str, str]) -> None:
        """Record a fingerprint as that of the current version."""
        names = self._versions[self._version_id].list_changed_components(components)
        if names:
            changed = {name: components[name] for name in names}
            self._update_version(self._version_id, {"components": changed})

    def clear_final_digests(self) -> None:
        """Clear `Version.final` before rows are run, as they change the files they rewrite."""
        if self._versions[self._version_id].final:
            self._update_version(self._version_id, {"final": {}})

    def mark_started(self, keys: Iterable[RowKey]) -> None:
        """Record rows that are about to run, so that the next call detects a crash in them."""
        template = '{"version": "%s", "inputs": %s, "repeat": %d}'
        lines = [
            template % (self._version_id, json.dumps(inputs), repeat) for inputs, repeat in keys
        ]
        self._append_lines(STARTED_FILE, lines)

    def add_file_access(self, access: FileAccess) -> None:
        """Record file accesses. Call it before `add_records`, so no stored run lacks them."""
        version = self._versions[self._version_id]
        entry: dict[str, Any] = {}
        for key, digests, recorded_digests in (
            ("read", access.read, version.read),
            ("named", access.named, version.named),
        ):
            for path, digest in digests.items():
                recorded = recorded_digests.get(path, ())
                if digest in recorded or path in version.written or path in access.written:
                    continue
                entry.setdefault(key, {})[path] = digest
                if key == "read" and len(recorded) == 1:
                    warn(FILE_CHANGED.create(path=path))
        if written := access.written - version.written:
            entry["written"] = sorted(written)
        inputs = {path for path, digest in access.read.items() if digest != MISSING}
        if rewritten := (inputs & access.written) - version.rewritten:
            entry["rewritten"] = sorted(rewritten)
        if version.presumed:
            entry["presumed"] = {}
        if entry:
            self._update_version(self._version_id, entry)

    def add_records(self, keys: Sequence[RowKey], records: Sequence[RunRecord]) -> None:
        self.records.update(zip(keys, records, strict=True))
        lines = []
        for (inputs, repeat), record in zip(keys, records, strict=True):
            entry: dict[str, Any] = {"repeat": repeat, "outcome": record.outcome}
            entry["version"] = self._version_id
            if record.warnings:
                entry["warnings"] = record.warnings
            if record.exceeded_timeout:
                entry["exceeded_timeout"] = record.exceeded_timeout
            # `inputs` is JSON already, so it is spliced in before the entry's other keys.
            lines.append(f'{{"inputs": {inputs}, {_encode_entry(entry).removeprefix("{")}')
        self._append_lines(RUNS_FILE, lines)

    def close(self) -> None:
        """Close the files, and delete `STARTED_FILE`, since no row terminated this process."""
        version = self._versions[self._version_id]
        if version.rewritten and not version.final:
            final = {path: self._tracker.compute_digest(path) for path in version.rewritten}
            self._update_version(self._version_id, {"final": final})
        for file in self._files.values():
            file.close()
        with suppress(OSError):
            (self.directory / STARTED_FILE).unlink()

    def _read_versions(self) -> defaultdict[str, Version]:
        """Read the versions, ordered by their latest run."""
        versions: defaultdict[str, Version] = defaultdict(Version)
        for entry in self._read_entries(VERSIONS_FILE):
            versions[entry["version"]].apply_entry(entry)
        for entry in self._read_entries(RUNS_FILE):
            version_id = entry.get("version", VERSION_ID)
            version = versions[version_id]
            versions[version_id] = versions.pop(version_id)  # moves it to the end
            version.records[_format_inputs(entry["inputs"]), entry["repeat"]] = _parse_record(entry)
        return versions

    def _update_version(self, version_id: str, entry: Mapping[str, Any]) -> None:
        self._versions[version_id].apply_entry(entry)
        self._append_lines(VERSIONS_FILE, [json.dumps({"version": version_id, **entry})])

    def _read_entries(self, name: str) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), (self.directory / name).open("rb") as file:
            for line in file:
                with suppress(ValueError):  # empty, or truncated by a kill
                    if isinstance(entry := json.loads(line), dict):
                        yield entry

    def _append_lines(self, name: str, lines: Sequence[str]) -> None:
        """Append lines. Each starts with the separator, so a truncated line damages no other."""
        if not self._is_writable:
            return
        try:
            if name not in self._files:
                self._files[name] = (self.directory / name).open("ab", buffering=0)
            content = "\n".join(["", *lines]).encode()
            while content:
                content = content[self._files[name].write(content) :]
        except OSError as error:  # the results are in memory, so the study need not be lost
            self._is_writable = False
            warn(NOT_WRITABLE.create(directory=str(self.directory), cause=error.strerror))


class Resumption:
    """The use of a checkpoint by one call. Row indices refer to the design last planned."""

    def __init__(
        self, directory: Path, executor: Executor, *, retry: bool, allow_stale: bool, is_quiet: bool
    ) -> None:
        self._executor = executor
        self._retry = retry
        self._allow_stale = allow_stale
        self._is_quiet = is_quiet
        self._keys: list[RowKey] = []
        self._interrupted_indices: list[int] = []
        self._new_keys: set[RowKey] = set()
        self._reused_count = 0
        self._has_reported_change = False
        self._has_run_in_process = False

        function = executor.job.function
        fingerprint = compute_fingerprint(function)
        self._caches = fingerprint.caches
        is_built_in = isinstance(function, BuiltInFunction)  # which reads no files
        named_files = [] if is_built_in else find_named_files(fingerprint.strings)
        tracker = FileTracker(named_files, directory)
        if not is_built_in:
            executor.job = Job(function, tracker)
        components = fingerprint.components
        # Workers import the user's modules again, and those may have been edited since this did.
        if any(map(is_imported, components)):
            components = _merge_components(components, executor.compute_worker_components())
        self._checkpoint = Checkpoint(directory, function, components, tracker)

    def plan_design(self, x: pd.DataFrame) -> tuple[dict[int, RunRecord], list[list[int]]]:
        """Return the records that need no run by row index, and the groups to run in turn."""
        self._keys = compute_row_keys(x)
        records = self._select_valid_records()
        self._reused_count += sum(self._keys[index] not in self._new_keys for index in records)
        records |= self._select_stale_records(records)
        pending = [index for index in range(len(x)) if index not in records]

        interruptions = self._checkpoint.interruptions
        self._interrupted_indices = [
            index for index in pending if self._keys[index] in interruptions
        ]
        if self._interrupted_indices:
            labels = format_list(x.index[self._interrupted_indices], 16, str)
            self._print_notice(ROWS_INTERRUPTED.create(labels=labels))
            records |= self._fail_fatal_rows()
        # A row that was interrupted runs last, so that the others finish even if it hangs.
        uninterrupted_indices = [
            index for index in pending if self._keys[index] not in interruptions
        ]
        return records, [uninterrupted_indices, self._interrupted_indices]

    def prepare_rows(self, indices: Sequence[int]) -> None:
        """Prepare the simulator and the checkpoint for one group of `plan_design`."""
        # A cached helper would hide the files that it read, and return their old contents.
        for cached_function in self._caches:
            cached_function.cache_clear()
        self._caches = ()
        self._checkpoint.clear_final_digests()
        if indices == self._interrupted_indices:
            self._checkpoint.mark_started(self._keys[index] for index in indices)

    def mark_started(self, indices: Sequence[int]) -> None:
        """Record a batch that is about to run in this process."""
        self._has_run_in_process = True
        self._checkpoint.mark_started([self._keys[index] for index in indices])

    def add_result(self, indices: Sequence[int], result: BatchResult) -> None:
        keys = [self._keys[index] for index in indices]
        for access in result.file_accesses:
            self._checkpoint.add_file_access(access)
        self._checkpoint.add_records(keys, result.records)
        self._new_keys.update(keys)

    def close(self) -> None:
        if self._has_run_in_process:  # the runs may have changed the simulator's own state
            fingerprint = compute_fingerprint(self._executor.job.function)
            self._checkpoint.accept_components(fingerprint.components)
        self._checkpoint.close()
        if self._reused_count:
            directory = str(self._checkpoint.directory)
            self._print_notice(RUNS_REUSED.create(count=self._reused_count, directory=directory))

    def _select_valid_records(self) -> dict[int, RunRecord]:
        """Select the stored runs, except failures to retry and those that had a shorter timeout."""
        stored = self._checkpoint.records
        records = {index: stored[key] for index, key in enumerate(self._keys) if key in stored}
        # If every run failed, the cause lay outside the rows.
        retry = self._retry or not any(has_values(record.outcome) for record in records.values())
        timeout = self._executor.timeout or 0
        return {
            index: record
            for index, record in records.items()
            if not (retry and get_failure(record.outcome))
            and timeout <= (record.exceeded_timeout or inf)
        }

    def _select_stale_records(self, valid: dict[int, RunRecord]) -> dict[int, RunRecord]:
        """Select the successful runs of other versions of the simulator, if `allow_stale`."""
        stored = self._checkpoint.stale_records
        records = {
            index: stored[key]
            for index, key in enumerate(self._keys)
            if index not in valid and key in stored and not get_failure(stored[key].outcome)
        }
        if records and not self._has_reported_change:
            self._has_reported_change = True
            self._report_change()
        return records if self._allow_stale else {}

    def _report_change(self) -> None:
        directory = str(self._checkpoint.directory)
        names = [
            name.removeprefix("__main__.") for name in self._checkpoint.changes if name != ROOT
        ]
        changes = f" (in {format_list(names, 5, str)})" if names else ""
        if self._allow_stale:
            warn(STALE_RUNS.create(directory=directory, changes=changes))
        else:
            self._print_notice(STALE_RUNS_REPEATED.create(directory=directory, changes=changes))

    def _fail_fatal_rows(self) -> dict[int, RunRecord]:
        """Fail the interrupted rows that cannot be isolated, or that were interrupted before."""
        interruptions = self._checkpoint.interruptions
        max_count = MAX_INTERRUPTIONS if self._executor.isolate_runs() else 1
        fatal_indices = [
            index
            for index in self._interrupted_indices
            if interruptions[self._keys[index]] >= max_count and not self._retry
        ]
        self._interrupted_indices = [
            index for index in self._interrupted_indices if index not in fatal_indices
        ]
        if fatal_indices:
            self.add_result(
                fatal_indices, BatchResult([RunRecord(INTERRUPTED)] * len(fatal_indices))
            )
        return dict.fromkeys(fatal_indices, RunRecord(INTERRUPTED))

    def _print_notice(self, notice: Finding) -> None:
        if not self._is_quiet:
            print(notice, file=sys.stderr, flush=True)


def compute_row_keys(x: pd.DataFrame) -> list[RowKey]:
    """Identify each row by its values alone. A repeated row is a run of its own."""
    counts: Counter[str] = Counter()
    keys = []
    for inputs in map(_format_inputs, x.to_dict("records")):
        keys.append((inputs, counts[inputs]))
        counts[inputs] += 1
    return keys


def find_checkpoint_directory(output_directory: Path, description: Mapping[str, Any]) -> Path:
    """Return the directory in which a command stores the runs of the described simulator."""
    runs_directory = output_directory / "runs"
    format_3_directory = runs_directory / get_directory_name(description)
    if format_3_directory.is_dir():
        return format_3_directory
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
    return runs_directory / digest[:12]


def _merge_components(
    local_components: Mapping[str, str], worker_components: Mapping[str, str] | None
) -> Mapping[str, str]:
    """Take the digests of imported components from the workers, if there are any."""
    if not worker_components:
        return local_components
    copied = {name: digest for name, digest in local_components.items() if not is_imported(name)}
    imported = {name: digest for name, digest in worker_components.items() if is_imported(name)}
    return copied | imported


def _format_inputs(inputs: Mapping[str, Any]) -> str:
    """Format a row as canonical JSON, in which 3 and 3.0 are the same input."""
    return _encode_inputs(
        {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in inputs.items()
        }
    )


def _parse_record(entry: Mapping[str, Any]) -> RunRecord:
    outcome = entry["outcome"]
    if not isinstance(outcome, str):
        outcome = {
            name: Curve(*map(np.array, value)) if isinstance(value, list) else value
            for name, value in outcome.items()
        }
    return RunRecord(outcome, entry.get("warnings", ()), entry.get("exceeded_timeout"))


def is_same_simulator(directory: Path, function: Any) -> bool:
    """Whether `function` is the one that started the checkpoint in `directory`.

    Later hashes in the file do not count: they were accepted after repeating a single run.
    """
    with suppress(OSError, IndexError, ValueError):
        return (directory / HASHES_FILE).read_text().split()[0] == _hash_simulator(function)
    return False


def get_directory_name(description: Mapping[str, Any]) -> str:
    """Return the name under ``runs/`` that a command gave this simulator's checkpoint."""
    if description["kind"] == "script":
        return joblib.hash((description["simulator"], description["outputs"]))[:12]
    return hash_with_stand_ins(_create_built_in(description))[:12]


def _hash_simulator(function: Any) -> str:
    if isinstance(function, BuiltInFunction):
        kind = function.description["kind"]
        instance = _create_built_in(function.description)
    elif isinstance(function, Script):
        kind = "script"
        state = {name: getattr(function, name) for name in ("path", "name", "source", "outputs")}
        instance = create_stand_in("study.script", "Script", state)
    else:
        return _hash_callable(function)
    code = ast.literal_eval(files(__package__).joinpath("format_3_code.txt").read_text())
    return joblib.hash([hash_with_stand_ins(instance), code[kind]])


def _create_built_in(description: Mapping[str, Any]) -> Any:
    """Create a stand-in for format 3's callable of a cell or a network."""
    if description["kind"] == "cell":
        protocol = create_stand_in("ap.protocol", "Protocol", description["protocol"])
        state = {"outputs": list(description["outputs"]), "protocol": protocol}
        return create_stand_in("ap.cell", "_Run", state)
    # Where a location now resolves to other nodes, the hash differs, and the runs are repeated.
    links = {
        location: "+".join(dict.fromkeys(nodes["flow"] + nodes["pressure"]))
        for location, nodes in description["nodes"].items()
    }
    outputs = {
        "places": {name: tuple(output) for name, output in description["outputs"].items()},
        "inlets": tuple(description["inlets"]),
        "units": description["units"],
    }
    state = {
        "model": description["model"],
        "links": links,
        "outputs": create_stand_in("flow.measures", "Outputs", outputs),
    }
    return create_stand_in("flow.network", "_Run", state)


def _hash_callable(function: Any) -> str:
    method = None
    if callable(function) and isinstance(type(function).__call__, FunctionType):
        method = type(function).__call__
    parts = [function, method]
    return joblib.hash(_describe_value(parts, getattr(function, "__module__", None), set()))


def _describe_value(value: Any, module: str | None, visited: set[int]) -> Any:
    describe_item = partial(_describe_value, module=module, visited=visited)
    match value:
        case CodeType():
            return value.co_code, value.co_names, list(map(describe_item, value.co_consts))
        case FunctionType() if value.__module__ == module and id(value) not in visited:
            visited.add(id(value))
            closure = inspect.getclosurevars(value).nonlocals
            names = _list_names(value.__code__)
            variables = {name: item for name, item in value.__globals__.items() if name in names}
            defaults = value.__defaults__, value.__kwdefaults__
            return describe_item([value.__code__, defaults, closure, variables])
        case FunctionType() | ModuleType():
            return value.__name__
        case partial():
            return _hash_callable(value.func), describe_item([value.args, value.keywords])
        case MethodType():
            return _hash_callable(value.__func__), describe_item(value.__self__)
        case dict():
            return sorted((str(key), describe_item(item)) for key, item in value.items())
        case list() | tuple():
            return list(map(describe_item, value))
        case set() | frozenset():
            return sorted(map(repr, value))
    try:
        return joblib.hash(value)
    except Exception:  # pickling can raise any type
        return type(value).__name__


def _list_names(code: CodeType) -> set[str]:
    nested = (_list_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*nested)
