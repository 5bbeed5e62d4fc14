"""Hash everything that a simulator can reach: the user's code at any depth, its values and files.

The traversal starts at the simulator, and follows the global names in each function's bytecode,
closures, defaults, classes and object state. Code that the simulator cannot reach, line numbers,
comments and docstrings are left out. A library's functions and classes count by name only.

Python's audit events (PEP 578) show the files that a run opens. A compiled library or another
program opens files without such events, so a file that the simulator's code or a command line
names counts too, unless the run modifies it.
"""

import ast
import copyreg
import ctypes
import dis
import hashlib
import importlib.machinery
import importlib.util
import inspect
import io
import json
import os
import random
import shlex
import shutil
import site
import stat
import sys
import sysconfig
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from importlib.metadata import PathDistribution
from itertools import chain, islice, product, takewhile
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from bayes_cardio.simulators.outputs import is_loaded_instance

PACKAGE_DIRECTORY = Path(__file__).parents[1]
VIRTUAL_DIRECTORIES = ("/dev", "/proc", "/sys")
ROOT = "the simulator"  # a key in stored checkpoints
MAX_PATH_LENGTH = 1024  # a longer string is not considered as a file name; a heuristic
# With these built-ins, a function can reach any global name.
DYNAMIC_LOOKUPS = {"eval", "exec", "globals"}
# Entries of a class or module that Python maintains, or that change with the layout of the file.
IGNORED_ATTRIBUTES = {
    *("__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__"),
    *("__builtins__", "__cached__", "__dataclass_fields__", "__dataclass_params__", "__dict__"),
    *("__doc__", "__file__", "__firstlineno__", "__loader__", "__module__", "__name__"),
    *("__package__", "__path__", "__slotnames__", "__spec__", "__static_attributes__"),
    *("__warningregistry__", "__weakref__", "_abc_impl"),
}
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)

MAX_NAME_CANDIDATES = 20_000  # each costs a system call; a heuristic that was not fitted
TIMESTAMP_LAG_NS = 20_000_000  # a file's timestamps come from a clock that ticks every 1 to 16 ms
MISSING = "missing"  # the digest of a file that does not exist
AUDIT_EVENTS = {"open", "subprocess.Popen", "os.system", "ctypes.dlopen", "sqlite3.connect"}

type Signature = tuple[int, int, int, int]  # size, inode, and modification and change times

_recordings: list[Recording] = []
_is_hashing = ContextVar("is_hashing", default=False)


@dataclass(frozen=True)
class Fingerprint:
    """The state of a simulator.

    Attributes:
        components: The digest of each reachable function, class and global variable, by name.
        strings: The reachable strings and paths, some of which may name files that it reads.
        caches: The reachable functions that `functools` caches.
    """

    components: Mapping[str, str]
    strings: frozenset[str]
    caches: tuple[Any, ...]


def compute_fingerprint(simulator: Any) -> Fingerprint:
    """Hash each function, class and global variable that `simulator` can reach."""
    traversal = _Traversal()
    traversal.add_component(ROOT, simulator)
    components = {}
    while traversal.pending:
        name, value = traversal.pending.popleft()
        components[name] = traversal.hash_component(name, value)
    return Fingerprint(components, frozenset(traversal.strings), tuple(traversal.caches))


def hash_description(description: Any) -> str:
    """Hash a value that consists of dicts, lists, strings and numbers."""
    return _Traversal().compute_digest(description)


def is_imported(component: str) -> bool:
    """Whether a worker process imports this component, instead of receiving a copy of it."""
    return component != ROOT and not component.startswith("__main__.")


@lru_cache(maxsize=2**14)
def is_library_file(path: str) -> bool:
    """Whether `path` belongs to Python, the system, this package or a package from an index.

    A package that was installed from a directory or a repository is the user's own code.
    """
    if path.startswith("<"):  # generated code has no file
        return path.startswith("<frozen ")
    if os.path.abspath(path).startswith(_get_prefixes(*VIRTUAL_DIRECTORIES)):  # noqa: PTH100
        return True
    resolved = os.path.realpath(path)
    return resolved.startswith(_get_library_prefixes()) and resolved not in _list_local_installs()


def is_user_module(module: ModuleType | None) -> bool:
    """Whether `module` is the main module, is unknown (None), or is from the user's files."""
    if module is None or module.__name__ == "__main__":
        return True
    namespace = vars(module)  # a lazy module's `__getattr__` would import
    locations = [namespace["__file__"]] if namespace.get("__file__") else namespace.get("__path__")
    return any(not is_library_file(str(location)) for location in locations or ())


def _import_user_modules(
    name: str, members: tuple[str, ...] | None, namespace: dict[str, Any]
) -> list[Any]:
    """Return what an import statement inside a function gets from the user's modules."""
    try:
        name = importlib.util.resolve_name(name, namespace.get("__package__"))
        specification = importlib.util.find_spec(name.partition(".")[0])
        if specification is None or not is_user_module(_create_placeholder(specification)):
            return []
        top_level = __import__(name, fromlist=members or ())
    except Exception:  # the run itself reports it, if it reaches the statement
        return []
    return [getattr(top_level, member, None) for member in members] if members else [top_level]


def _create_placeholder(specification: importlib.machinery.ModuleSpec) -> ModuleType:
    """Create a module with only the location that an import would give it."""
    module = ModuleType(specification.name)
    module.__file__ = specification.origin if specification.has_location else None
    module.__path__ = list(specification.submodule_search_locations or ())
    return module


def _find_defining_statements(path: str | None, variable: str) -> list[ast.stmt]:
    """Return a file's statements outside functions that assign `variable`, or call its methods."""
    try:
        stack: list[ast.AST] = [ast.parse(Path(str(path)).read_bytes())]
    except OSError, SyntaxError, ValueError:  # a notebook has no file
        return []
    statements = []
    while stack:
        node = stack.pop()
        targets: list[Any] = []
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                continue
            case ast.Assign():
                targets = node.targets
            case ast.AnnAssign() | ast.AugAssign():
                targets = [node.target]
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                targets = [method]
        descendants = chain.from_iterable(map(ast.walk, targets))
        names = {item.id for item in descendants if isinstance(item, ast.Name)}
        if isinstance(node, ast.stmt) and variable in names:
            statements.append(node)
        stack += ast.iter_child_nodes(node)
    return statements


class _Traversal:
    """The state of one fingerprint. Hashing a component adds its references to `pending`."""

    def __init__(self) -> None:
        self.pending: deque[tuple[str, Any]] = deque()
        self.strings: set[str] = set()
        self.caches: list[Any] = []
        self._names: dict[object, tuple[str, Any]] = {}  # holds each object, so its id stays unique
        self._name_counts: Counter[str] = Counter()
        self._variables: dict[str, tuple[dict[str, Any], str]] = {}  # by component
        self._has_opaque_object = False

    def add_component(self, name: str, value: Any) -> str:
        """Queue `value` for hashing, and return its unique name."""
        self._name_counts[name] += 1
        if (count := self._name_counts[name]) > 1:
            name = f"{name} ({count})"
        self.pending.append((name, value))
        return name

    def hash_component(self, name: str, value: Any) -> str:
        """Hash a component. A global variable with opaque state includes its defining code."""
        self._has_opaque_object = False
        digest = self.compute_digest(value)
        if not (self._has_opaque_object and name in self._variables):
            return digest
        namespace, variable = self._variables[name]
        parts: list[Any] = [digest]
        for statement in _find_defining_statements(namespace.get("__file__"), variable):
            parts.append(ast.unparse(statement))
            for node in ast.walk(statement):
                if isinstance(node, ast.Constant):
                    parts.append(node.value)
                elif isinstance(node, ast.Name) and node.id in namespace:
                    parts.append(self._register_global(namespace, node.id, []))
        return self.compute_digest(parts)

    def compute_digest(self, root: Any) -> str:
        digest = hashlib.sha256()
        visited: dict[int, tuple[int, Any]] = {}
        stack = [root]  # not recursion, which a long linked structure would exhaust
        while stack:
            value = stack.pop()
            if type(value) in _SCALARS:
                if isinstance(value, str) and len(value) < MAX_PATH_LENGTH:
                    self.strings.add(value)
                digest.update(_encode_scalar(value))
            elif id(value) in visited:
                digest.update(b"@%d," % visited[id(value)][0])
            else:
                if not isinstance(value, tuple | frozenset | np.generic | np.dtype):
                    visited[id(value)] = len(visited), value
                parts = self._decompose_value(value)
                digest.update(b"(%d," % len(parts))
                stack += reversed(parts)
        return digest.hexdigest()[:20]

    def _decompose_value(self, value: Any) -> list[Any]:
        """List the parts that determine `value`, in the same order in every process."""
        value_type = type(value)
        if value_type in (list, tuple):
            return [value_type.__name__, *value]
        if value_type in (dict, MappingProxyType):
            return ["dict", *(part for item in value.items() for part in item)]
        if value_type in (set, frozenset):
            # Each is first hashed separately, so that components are numbered in a fixed order.
            return ["set", *sorted(value, key=hash_description)]
        match value:
            case CodeType():
                return _decompose_code(value)
            case FunctionType() if not is_library_file(value.__code__.co_filename):
                return [self._register_definition(value, self._decompose_function)]
            case FunctionType():  # a library's decorator or factory may hold the user's objects
                is_nested = "<locals>" in value.__code__.co_qualname
                return [_get_library_name(value), value.__closure__ if is_nested else None]
            case type() if is_user_module(sys.modules.get(value.__module__)):
                return [self._register_definition(value, _decompose_class)]
            case type():
                return [_get_library_name(value)]
            case ModuleType() if is_user_module(value):
                return [self._register_namespace(vars(value))]
            case ModuleType():
                return [value.__name__]
        return self._decompose_instance(value)

    def _decompose_instance(self, value: Any) -> list[Any]:
        value_type = type(value)
        match value:
            case CellType():
                with suppress(ValueError):  # the variable has no value yet
                    return [value.cell_contents]
                return []
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value_type, value.__func__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
            case np.ndarray() if value_type in (np.ndarray, np.memmap):
                if value.dtype.hasobject:
                    return [value.shape, value.tolist()]
                content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
                return [str(value.dtype), value.shape, hashlib.sha256(content.data).digest()]
            case _ if is_loaded_instance(value, "pandas", "DataFrame"):
                # Its internal blocks are rearranged by reading it.
                columns = [column.to_numpy() for _, column in value.items()]
                return [value.columns, value.index, *columns]
            case _ if _is_xarray_object(value):  # a lazily opened object holds random tokens
                return [value.to_dict(data="array")]
            case os.PathLike() if not is_user_module(sys.modules.get(value_type.__module__)):
                return [os.fspath(value)]
            case np.random.Generator():  # its state changes with each draw, so only a seed counts
                seed = getattr(value.bit_generator.seed_seq, "entropy", None)
                return [value_type, seed if isinstance(seed, int) and seed < 2**64 else None]
            case np.random.RandomState() | random.Random() | os._Environ():
                return [value_type]
            case io.IOBase():
                return [value_type, getattr(value, "name", None)]
            case ctypes.CDLL():
                return [value._name]
        if hasattr(value_type, "get_checkpoint_identity"):
            return [value.get_checkpoint_identity()]
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            # Caches and JIT compilers: the wrapper's own state differs between processes.
            if hasattr(value, "cache_clear"):
                self.caches.append(value)
            if not is_user_module(sys.modules.get(value_type.__module__)):
                return [value_type, value.__wrapped__]
        try:
            return _reduce_instance(value)
        except Exception:  # pickling can raise any type, as for a lock or a solver's handle
            self._has_opaque_object = True
            return [value_type, getattr(value, "__dict__", None)]

    def _decompose_function(self, function: FunctionType) -> list[Any]:
        namespace = function.__globals__
        references: list[Any] = []
        for code in _walk_code(function.__code__):
            instructions = [
                item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"
            ]
            for index, instruction in enumerate(instructions):
                name = instruction.argval
                if instruction.opname == "IMPORT_NAME":
                    level, members = (item.argval for item in instructions[index - 2 : index])
                    references += _import_user_modules("." * level + name, members, namespace)
                elif instruction.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
                    continue
                elif name in namespace:
                    following = islice(instructions, index + 1, None)
                    lookups = takewhile(lambda item: item.opname == "LOAD_ATTR", following)
                    attributes = [item.argval for item in lookups]
                    references.append(self._register_global(namespace, name, attributes))
                elif name in DYNAMIC_LOOKUPS:
                    references.append(self._register_namespace(namespace))
            if "import_module" in code.co_names:
                for constant in code.co_consts:
                    if isinstance(constant, str) and constant.replace(".", "").isidentifier():
                        references += _import_user_modules(constant, None, namespace)
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, function.__closure__, vars(function), references]

    def _register_definition(
        self, value: FunctionType | type, decompose: Callable[[Any], Any]
    ) -> str:
        """Make a function or class a component, and return its name."""
        if id(value) not in self._names:
            label = f"{value.__module__}.{value.__qualname__}"
            name = self.add_component(label, _Deferred(decompose, value))
            self._names[id(value)] = name, value
        return self._names[id(value)][0]

    def _register_global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> Any:
        """Make a global variable a component. Of ``module.name``, only that name is followed."""
        value = namespace[name]
        is_user_import = isinstance(value, ModuleType) and is_user_module(value)
        if is_user_import and attributes and attributes[0] in vars(value):
            return self._register_global(vars(value), attributes[0], attributes[1:])
        if isinstance(value, FunctionType | type):
            return value
        key = id(namespace), name
        if key not in self._names:
            label = self.add_component(f"{namespace.get('__name__')}.{name}", value)
            self._names[key] = label, namespace
            self._variables[label] = namespace, name
        return self._names[key][0]

    def _register_namespace(self, namespace: dict[str, Any]) -> list[Any]:
        names = sorted(namespace.keys() - IGNORED_ATTRIBUTES)
        return [(name, self._register_global(namespace, name, [])) for name in names]


@dataclass(frozen=True)
class _Deferred:
    """A component that is decomposed when it is dequeued, so that cycles end at its name."""

    decompose: Callable[[Any], Any]
    value: Any

    def get_checkpoint_identity(self) -> Any:
        return self.decompose(self.value)


def _is_xarray_object(value: Any) -> bool:
    return any(is_loaded_instance(value, "xarray", name) for name in ("DataArray", "Dataset"))


def _encode_scalar(value: Any) -> bytes:
    if isinstance(value, bytes):
        return b"b%d:%b" % (len(value), value)
    return f"{hex(value) if type(value) is int else ascii(value)},".encode()


def _get_library_name(value: FunctionType | type) -> str:
    """Return the name without the submodule, which a library may move between releases."""
    return f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _decompose_code(code: CodeType) -> list[Any]:
    """List the instructions with their constants inlined, as a docstring shifts their indices."""
    instructions = [
        (item.opname, item.argval if item.opcode in dis.hasconst else item.arg)
        for item in dis.get_instructions(code)
    ]
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    signature = code.co_argcount, code.co_kwonlyargcount, flags
    return [signature, code.co_names, code.co_varnames, code.co_exceptiontable, *instructions]


def _decompose_class(value_type: type) -> list[Any]:
    members = sorted(item for item in vars(value_type).items() if item[0] not in IGNORED_ATTRIBUTES)
    return [value_type.__bases__, *members]


def _reduce_instance(value: Any) -> list[Any]:
    """Return the state that pickle would store."""
    value_type = type(value)
    reducer = copyreg.dispatch_table.get(value_type)
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        library = sys.modules.get(getattr(value, "__module__", None) or "builtins")
        # A compiled function of the user's own: its file is a dependency.
        file = getattr(library, "__file__", None) if is_user_module(library) else None
        return [reduced, file]
    return [value_type, *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


@cache
def _get_prefixes(*directories: str | Path) -> tuple[str, ...]:
    return tuple(os.path.realpath(directory) + os.sep for directory in directories)


@cache
def _get_site_directories() -> tuple[str, ...]:
    return *site.getsitepackages(), site.getusersitepackages()


@cache
def _get_library_prefixes() -> tuple[str, ...]:
    standard = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    return _get_prefixes(*standard, *_get_site_directories(), PACKAGE_DIRECTORY)


@cache
def _list_local_installs() -> frozenset[str]:
    """List the files of packages that pip did not install from an index (PEP 610)."""
    paths: set[str] = set()
    for directory in _get_site_directories():
        for record in Path(directory).glob("*.dist-info/direct_url.json"):
            distribution = PathDistribution(record.parent)
            # Conda builds its packages from local archives and directories too.
            is_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
            is_source = json.loads(record.read_bytes()).keys() & {"dir_info", "vcs_info"}
            if is_source and not is_conda:
                paths |= {os.path.realpath(file.locate()) for file in distribution.files or ()}
    package_prefix = _get_prefixes(PACKAGE_DIRECTORY)
    return frozenset(path for path in paths if not path.startswith(package_prefix))


@dataclass
class FileAccess:
    """The files of one run, or of one batch. A relative path starts at the working directory.

    Attributes:
        read: The digest of each file that Python opened for reading.
        named: The digest of each file that was named, and stayed unchanged.
        written: The files that Python opened for writing, and that remain.
    """

    read: dict[str, str] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


class FileTracker:
    """Hashes files, and starts the recording of each run.

    Args:
        named_files: The files that the simulator's code names.
        ignored_directory: The checkpoint's own directory.
    """

    def __init__(self, named_files: Collection[str], ignored_directory: Path) -> None:
        self.named_files = named_files
        self.ignored_prefix = f"{ignored_directory.absolute()}{os.sep}"
        self._digests: dict[tuple[str, Signature], str] = {}

    def start_recording(self) -> Recording:
        _install_audit_hook()
        recording = Recording(self)
        _recordings.append(recording)
        return recording

    def compute_digest(self, path: str) -> str:
        """Hash a file's content. It is read again only when its metadata changes."""
        if (signature := _get_signature(path)) is None:
            return MISSING
        if (path, signature) not in self._digests:
            try:
                with _is_hashing.set(True), Path(path).open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()[:20]
            except OSError:
                return MISSING
            self._digests[path, signature] = digest
        return self._digests[path, signature]


class Recording:
    """The file accesses of all threads, from its creation until `stop_recording`."""

    def __init__(self, tracker: FileTracker) -> None:
        self._tracker = tracker
        self._access = FileAccess()
        self._directory = os.getcwd()  # noqa: PTH109  (this runs for every row)
        self._signatures = {path: _get_signature(path) for path in tracker.named_files}
        self._start_ns = time.time_ns()

    def stop_recording(self, *, has_succeeded: bool) -> FileAccess:
        """Stop the recording, and return the files that the run accessed."""
        _recordings.remove(self)
        access = self._access
        # A failed run may have left its old output files unchanged, so those are not inputs.
        if has_succeeded:
            for path, signature in self._signatures.items():
                if signature and signature == _get_signature(self._resolve_path(path)):
                    access.named[path] = self._tracker.compute_digest(self._resolve_path(path))
        # A file that the run deleted was temporary.
        access.written = {
            path for path in access.written if _get_signature(self._resolve_path(path))
        }
        access.read = {
            path: digest
            for path, digest in access.read.items()
            if (digest == MISSING) == (_get_signature(self._resolve_path(path)) is None)
        }
        return access

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if isinstance(arguments[0], int):  # a descriptor that is open already
            return
        if event == "open":
            self._handle_open(os.fsdecode(arguments[0]), arguments[2])
        elif event == "subprocess.Popen":
            self._handle_command(arguments[1], arguments[2])
        elif event == "os.system":
            self._handle_command(arguments[0], None)
        else:
            self._add_named_file(os.fsdecode(arguments[0]))

    def _handle_open(self, name: str, flags: int) -> None:
        if "__pycache__" in name:  # an import reads the bytecode in place of the source
            if not name.endswith(".pyc"):
                return
            name = importlib.util.source_from_cache(name)
        if (path := self._get_path(name)) is None or Path(name).is_dir():
            return
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
            self._access.written.add(path)
        elif flags & os.O_RDWR:
            self._add_named_file(name)
        elif path not in self._access.read and not self._is_produced(path):
            self._access.read[path] = self._tracker.compute_digest(self._resolve_path(path))

    def _handle_command(self, command: Any, directory: Any) -> None:
        self._start_ns = min(self._start_ns, time.time_ns() - TIMESTAMP_LAG_NS)
        arguments = [command] if isinstance(command, str | bytes | os.PathLike) else command
        tokens = [os.fsdecode(argument) for argument in arguments]
        for argument in list(tokens):
            with suppress(ValueError):  # a shell's command line, or an option's value
                tokens += [token.rpartition("=")[2] for token in shlex.split(argument)]
        for token in tokens:
            self._add_named_file(str(Path(os.fsdecode(directory or ""), token)))
        program = shutil.which(tokens[0]) if tokens else None
        if program and Path(program).parent != Path(sys.executable).parent:
            self._add_named_file(program)

    def _add_named_file(self, name: str) -> None:
        signature = _get_signature(name)
        if signature and (path := self._get_path(name)) and path not in self._access.written:
            self._signatures.setdefault(path, signature)

    def _is_produced(self, path: str) -> bool:
        """Whether this run made the file's content, as when it reads back a solver's output."""
        signature = _get_signature(self._resolve_path(path))
        if path in self._access.written:
            return True
        if path in self._signatures:
            return signature != self._signatures[path]
        now = time.time_ns()
        return signature is not None and any(self._start_ns < ns <= now for ns in signature[2:])

    def _get_path(self, name: str) -> str | None:
        """Return the path by which a file is recorded, or None if it is ignored."""
        absolute = os.path.abspath(name)  # noqa: PTH100  (links stay, as they may be redirected)
        if is_library_file(absolute) or absolute.startswith(self._tracker.ignored_prefix):
            return None
        return absolute if Path(name).is_absolute() else os.path.relpath(absolute, self._directory)

    def _resolve_path(self, path: str) -> str:
        return os.path.join(self._directory, path)  # noqa: PTH118  (this runs for every row)


def find_named_files(strings: Iterable[str]) -> list[str]:
    """Return the user's files that `strings` name, alone or as a directory and a file name."""
    names = sorted((name for name in strings if name.strip(" ./\\")), key=_rank_name)
    names = names[:MAX_NAME_CANDIDATES]
    directories = [name for name in names if os.path.isdir(name)]  # noqa: PTH112  (never raises)
    if scripts := [name for name in names if name.endswith(".py") and _get_signature(name)]:
        directories += [str(Path(script).parent) for script in scripts]  # `Path(__file__).parent`
    joined = (str(Path(directory, name)) for name, directory in product(names, directories))
    candidates = {*names, *islice(joined, MAX_NAME_CANDIDATES)}
    # Python source counts by its reachable code, or as an argument of a command.
    files = {
        os.path.normpath(name)
        for name in candidates
        if not name.endswith(".py") and _get_signature(name)
    }
    return sorted(path for path in files if not is_library_file(str(Path(path).absolute())))


def _rank_name(name: str) -> tuple[bool, str]:
    """Return a sort key that puts names with a suffix or a separator first."""
    return not any(mark in name for mark in "./\\"), name


def _get_signature(path: str) -> Signature | None:
    """Return a file's metadata, or None unless `path` is a regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116  (this runs for every row)
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


@cache
def _install_audit_hook() -> None:
    """Install the hook once per process, since it cannot be removed."""
    # The first call opens files to fill its caches. Inside the hook, it would be re-entered.
    is_library_file(__file__)

    def dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _recordings and event in AUDIT_EVENTS and not _is_hashing.get():
            for recording in tuple(_recordings):
                with suppress(OSError, TypeError, ValueError):  # it would fail the user's call
                    recording.handle_event(event, arguments)

    sys.addaudithook(dispatch_event)
