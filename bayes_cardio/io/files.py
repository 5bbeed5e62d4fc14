"""Write to user-supplied paths without losing data.

A file is written completely or not at all.

In an output directory, a command overwrites or deletes only the files that it wrote. A manifest
lists the writer and the content hash of each file. A file belongs to the user if it is not in the
manifest, has changed since, or is an input of the command. So does every file in a directory
without a manifest.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from bayes_cardio.errors import BayesCardioError, require

type FilePath = str | os.PathLike[str]

MANIFEST_NAME = ".bayes-cardio-files"
REPORT_WRITER = "report"  # owns the files of every "report of COMMAND"
FIT_WRITER = "fit"  # shared by `fit`, `flow fit` and `demo`, which replace one another's files


def expand_path(path: FilePath) -> Path:
    """Replace a leading ``~`` with the home directory. A subclass of `Path` keeps its type."""
    expanded = os.path.expanduser(path)  # noqa: PTH111  (Path.expanduser raises on "~copy.csv")
    return path.with_segments(expanded) if isinstance(path, Path) else Path(expanded)


def check_output_file(path: FilePath) -> Path:
    """Return `path` expanded, or raise if it names a directory or a device."""
    file = expand_path(path)
    require(
        not (file.is_dir() or os.fspath(path).endswith(("/", os.sep))),
        f"{file} is a directory; expected a file path, such as {file / 'NAME'}.",
    )
    require(
        file.is_file() or not file.exists(), f"{file} is not a regular file. Choose another path."
    )
    return file


def is_writable_directory(directory: Path) -> bool:
    """Return whether `directory` accepts new files, or can be created."""
    candidates = (directory, *directory.absolute().parents)
    nearest_existing = next(path for path in candidates if os.path.lexists(path))
    return os.access(nearest_existing, os.W_OK | os.X_OK) and nearest_existing.is_dir()


def check_writable_directory(directory: Path) -> None:
    """Raise unless `directory` accepts new files, or can be created."""
    require(
        is_writable_directory(directory),
        f"Cannot create the directory {directory}, or cannot write in it. Choose another.",
    )


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` when the block succeeds.

    An interruption leaves any existing file intact. The temporary files of earlier, killed writes
    to `path` are deleted.
    """
    try:
        target = check_output_file(path)
        prefix = f".unfinished-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
        temporary = target.with_name(prefix + uuid.uuid4().hex + target.suffix)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _commit_file(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise BayesCardioError(
            f"Cannot write {path}: {error.strerror or error}. Free disk space, or choose another "
            "path."
        ) from error
    for stale_path in target.parent.glob(f"{prefix}*"):
        with suppress(OSError):
            stale_path.unlink()


def write_bytes(content: bytes, path: FilePath) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def _commit_file(temporary: Path, target: Path) -> None:
    try:
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # network drives may report a full disk only here
        temporary.replace(target)
    except FileNotFoundError:
        # A concurrent write to `target` finished first, and deleted `temporary` as stale.
        if not target.exists():
            raise


class OutputDirectory:
    """A directory as one writer sees it.

    ``directory / name`` is the path to save to: an atomic write to it, or to any path below it, is
    checked against the manifest and recorded there. `path` is the plain path, for messages and
    for reading. The directory is created by the first write.

    Args:
        path: The directory.
        writer: The name that the manifest stores, which is that of the command.
        input_paths: The files that the command reads, which it never modifies. None is skipped.
    """

    def __init__(
        self, path: FilePath, writer: str, input_paths: Iterable[FilePath | None] = ()
    ) -> None:
        self.path = Path(expand_path(path))
        self.writer = writer
        self.input_paths = [expand_path(file) for file in input_paths if file is not None]

    def __truediv__(self, name: str) -> Path:
        return _ManagedPath(self.path, name, owner=self)

    def get_subdirectory(self, name: str) -> OutputDirectory:
        """Return the subdirectory `name`, with the same writer and inputs."""
        return OutputDirectory(self.path / name, self.writer, self.input_paths)

    def to_report_directory(self) -> OutputDirectory:
        """Return the same directory with the writer of this command's report."""
        return OutputDirectory(self.path, _format_report_writer(self.writer), self.input_paths)

    def check_writable(self, names: Iterable[str] = ()) -> None:
        """Raise unless the files `names` can be written. Call this before any long computation."""
        check_writable_directory(self.path)
        for name in names:
            check_output_file(self.path / name)
            self._check_available(name)

    def find_available_name(self, name: str, reserved_names: Collection[str] = ()) -> str:
        """Return the first of `name`, ``stem-2``, ``stem-3``... that is writable and unreserved."""
        candidate = name
        suffixes = count(2)
        while candidate in reserved_names or not self._is_available(candidate):
            candidate = Path(name).with_stem(f"{Path(name).stem}-{next(suffixes)}").name
        return candidate

    def is_input(self, name: str) -> bool:
        """Return whether the command reads the file `name`, under any path."""
        path = self.path / name
        return path.exists() and any(
            input_path.exists() and path.samefile(input_path) for input_path in self.input_paths
        )

    def list_owned_files(self) -> list[Path]:
        """List the files that this writer wrote, and that have not changed since."""
        entries = _read_manifest(self.path).values()
        return [self.path / entry.file for entry in entries if self._is_owned(entry)]

    def remove_owned_file(self, name: str) -> None:
        """Delete the file `name` if this writer owns it."""
        if self._is_owned(_read_manifest(self.path).get(name)):
            (self.path / name).unlink()

    def remove_owned_files(self) -> None:
        """Delete this writer's files, and the directory too if that leaves it empty."""
        owned_paths = self.list_owned_files()
        for path in owned_paths:
            path.unlink()
        if owned_paths and [path.name for path in self.path.iterdir()] == [MANIFEST_NAME]:
            (self.path / MANIFEST_NAME).unlink()
            with suppress(OSError):  # the directory may be the user's symbolic link
                self.path.rmdir()

    @contextmanager
    def _record_replacement(self, name: str, source: Path) -> Iterator[None]:
        """Check and record a block that renames `source` to the file `name`."""
        self._check_available(name)
        target = self.path / name
        new_hash = _hash_file(source)
        old_hashes = [_hash_file(target)] if target.exists() else []
        # If the process is killed in the block, either version may be on disk.
        _append_entry(self.path, _ManifestEntry(name, self.writer, [new_hash, *old_hashes]))
        yield
        _append_entry(self.path, _ManifestEntry(name, self.writer, [new_hash]))

    def _check_available(self, name: str) -> None:
        path = self.path / name
        require(
            not self.is_input(name),
            f"The results would overwrite {path}, which is an input. Choose another output path.",
        )
        require(
            self._is_available(name),
            f"The results would overwrite {path}, which this command did not write, or which has "
            "changed since. Move or delete it, or choose another output path.",
        )

    def _is_available(self, name: str) -> bool:
        is_absent = not (self.path / name).exists(follow_symlinks=False)
        return is_absent or self._is_owned(_read_manifest(self.path).get(name))

    def _is_owned(self, entry: _ManifestEntry | None) -> bool:
        if entry is None:
            return False
        path = self.path / entry.file
        return (
            self.writer in (entry.writer, entry.writer.partition(" of ")[0])
            and path.is_file(follow_symlinks=False)
            and not self.is_input(entry.file)
            and _hash_file(path) in entry.hashes
        )


class _ManagedPath(Path):
    """A path whose renames are checked and recorded as those of `owner`'s writer.

    Derived paths inherit `owner`, so this covers the temporary file of an atomic write, and the
    checkpoints that a sampler names itself. The code that saves needs no knowledge of ownership.
    """

    def __init__(self, *segments: FilePath, owner: OutputDirectory) -> None:
        super().__init__(*segments)
        self._owner = owner

    def with_segments(self, *segments: FilePath) -> Self:
        return type(self)(*segments, owner=self._owner)

    def replace(self, target: FilePath) -> Self:
        target = Path(target)
        directory = OutputDirectory(target.parent, self._owner.writer, self._owner.input_paths)
        with directory._record_replacement(target.name, self):
            return super().replace(target)

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)  # only the command's process writes the manifest

    def __repr__(self) -> str:
        return repr(Path(self))


class _ManifestEntry(NamedTuple):
    """One line of the manifest. It supersedes earlier lines about the same file."""

    file: str
    writer: str
    hashes: list[str]

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["file"], stored["writer"], stored["hashes"])

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON values. These keys are the file format."""
        return {"file": self.file, "writer": self.writer, "hashes": self.hashes}


def _read_manifest(directory: Path) -> dict[str, _ManifestEntry]:
    """Return the latest entry of each file, by file name."""
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.exists():
        return {}
    entries = []
    for line in manifest_path.read_bytes().splitlines():
        # A full disk or a kill may have truncated the line.
        with suppress(KeyError, TypeError, ValueError):
            entry = _ManifestEntry.from_dict(json.loads(line))
            if Path(entry.file).name == entry.file:  # ignore paths outside `directory`
                entries.append(entry)
    return {entry.file: entry for entry in _attribute_reports(entries)}


def _attribute_reports(entries: list[_ManifestEntry]) -> Iterator[_ManifestEntry]:
    """Assign a report of an earlier release, which names no command, to the preceding command."""
    commands = (entry.writer for entry in entries if not entry.writer.startswith(REPORT_WRITER))
    command = next(commands, REPORT_WRITER)
    for entry in entries:
        if entry.writer == REPORT_WRITER:
            entry = entry._replace(writer=_format_report_writer(command))
        elif not entry.writer.startswith(REPORT_WRITER):
            command = entry.writer
        yield entry


def _append_entry(directory: Path, entry: _ManifestEntry) -> None:
    """Append `entry`, so that several commands can write in one directory concurrently."""
    with (directory / MANIFEST_NAME).open("a", encoding="ascii") as manifest:
        manifest.write("\n" + json.dumps(entry.to_dict()))


def _format_report_writer(command: str) -> str:
    return f"{REPORT_WRITER} of {FIT_WRITER if command == REPORT_WRITER else command}"


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
