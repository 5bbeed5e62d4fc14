"""Save and load results, each as one netCDF-4 file that records its kind and format version.

Files are written atomically, with a checksum that is verified on reading.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.io import migrations
from bayes_cardio.io.files import FilePath, expand_path, write_atomically
from bayes_cardio.io.serialization import decode_record, encode_record, get_keys

FORMAT_VERSION = 4
PUBLIC_PACKAGES = ("bayes_cardio", "bayes_cardio.flow", "bayes_cardio.ap")
END_ADDRESS_BYTES = slice(40, 48)  # the end-of-file address in an HDF5 superblock of version 0
CHECKSUM_BYTE_COUNT = 32  # SHA-256

_result_classes: dict[str, type[StoredResult]] = {}


class StoredResult:
    """The base class of results that `save` writes and `bc.load` reads.

    A subclass sets `stored_kind`, and implements `to_stored` and `from_stored`. Defining the
    subclass registers it, so `bc.load` reads its files once its module is imported.

    Attributes:
        stored_kind: The unique name that identifies the class in its files.
    """

    stored_kind: ClassVar[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "stored_kind" not in vars(cls):  # an inherited kind is loaded by the base class
            return
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        previous = _result_classes.get(cls.stored_kind, cls)
        require(
            (previous.__module__, previous.__name__) == (cls.__module__, cls.__name__),
            f"{cls.__name__} and {previous.__module__}.{previous.__name__} both have "
            f"stored_kind={cls.stored_kind!r}. Give each class a unique stored_kind.",
        )
        _result_classes[cls.stored_kind] = cls

    def save(self, path: FilePath) -> None:
        """Write the result to one netCDF file, which `bc.load` reads.

        Args:
            path: The file to write. An existing file is replaced atomically.
        """
        if not hasattr(self, "stored_kind"):
            raise _create_missing_hook_error(type(self), "stored_kind")
        write_result(self.to_stored(), path, self.stored_kind)

    def to_stored(self) -> xr.DataTree:
        """Convert the result to the arrays and attributes that `from_stored` needs."""
        raise _create_missing_hook_error(type(self), "to_stored")

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Any = None) -> Self:
        """Rebuild a result from the contents of its file. Users call `bc.load` instead.

        Args:
            tree: The contents of the file, upgraded to the current format.
            basis: The `basis` that was passed to `bc.load`.
        """
        raise _create_missing_hook_error(cls, "from_stored")


def load(path: FilePath, basis: Any = None) -> Any:
    """Load a result that its `save` method wrote.

    Args:
        path: A netCDF file of this or an earlier release.
        basis: The custom basis of a fit that has one. Code is never stored, so it must be
            passed again.

    Returns:
        A `Fit`, `Emulator`, `Calibration`, `flow.Vessel` or `flow.VesselModel`, or an instance of
        any imported subclass of `Model` whose `stored_kind` the file records.
    """
    tree = read_result(path)
    kind = str(tree.attrs["kind"])
    result_class = find_result_class(kind)
    if result_class is None:
        raise BayesCardioError(
            f"{path} has the kind {kind!r}, which is not that of a known model or calibration. "
            "Import the class that saved it, or open it with xarray.open_datatree."
        )
    with translate_load_errors(path):
        return result_class.from_stored(tree, basis)


def find_result_class(kind: str) -> type[StoredResult] | None:
    """Return the class that loads files of this `kind`, or None.

    The package's own classes are imported lazily, so they may not be registered yet. Each is
    exported under its kind in CamelCase ("vessel model" is `flow.VesselModel`), which allows
    importing that class alone.
    """
    if kind in _result_classes:
        return _result_classes[kind]
    public_name = kind.title().replace(" ", "")
    for package in map(import_module, PUBLIC_PACKAGES):
        candidate = getattr(package, public_name, None)
        if getattr(candidate, "stored_kind", None) == kind:
            return candidate
    return None


def write_result(tree: xr.DataTree, path: FilePath, kind: str) -> None:
    """Write `tree` to `path`, with the `kind` that selects its class in `load`."""
    tree = tree.copy()
    tree.attrs |= {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "bayes_cardio_version": version("bayes_cardio"),
    }
    write_netcdf(tree, path)


def read_result(path: FilePath) -> xr.DataTree:
    """Read a stored result into memory, and upgrade it to the current format."""
    file = expand_path(path)
    require(not file.is_dir(), f"{path} is a directory. Pass one of the .nc files in it.")
    require(file.is_file(), f"There is no file {path}. Check the path.")
    invalid_file_message = (
        f"{path} is not a bayes_cardio result, or is damaged. Pass a file that `save` wrote."
    )
    tree = read_netcdf(xr.load_datatree, path, invalid_file_message)
    format_version: Any = tree.attrs.get("format_version")
    require("kind" in tree.attrs and isinstance(format_version, Integral), invalid_file_message)
    require(
        format_version <= FORMAT_VERSION,
        f"{path} has format version {format_version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade bayes_cardio.",
    )
    with translate_load_errors(path):
        migrations.upgrade_tree(tree)
    return tree


@contextmanager
def translate_load_errors(path: FilePath) -> Iterator[None]:
    """Report a missing or malformed entry of the file at `path` as a `BayesCardioError`."""
    try:
        yield
    except BayesCardioError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
        raise BayesCardioError(f"{path} {cause}. Pass a file as `save` wrote it.") from error


def write_netcdf(data: xr.DataTree | xr.Dataset | xr.DataArray, path: FilePath) -> None:
    """Write `data`, followed by a SHA-256 checksum that other netCDF readers ignore."""
    # The file is built in memory, since HDF5 crashes the process after one of its writes fails.
    # The view is released at once, since its buffer cannot be freed while a traceback holds it.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        data.to_netcdf(engine="h5netcdf") as content,
    ):
        file.write(content)
        file.write(hashlib.sha256(content).digest())


def read_netcdf[Data](load_data: Callable[..., Data], path: FilePath, error_message: str) -> Data:
    """Verify the checksum of a netCDF file, and read the file into memory.

    Args:
        load_data: One of xarray's ``load_`` functions.
        path: The file to read.
        error_message: The message of the error if `load_data` cannot parse the file.
    """
    file = expand_path(path)
    try:
        if _is_intact(memoryview(file.read_bytes())):
            return load_data(file, engine="h5netcdf")
    except PermissionError as error:
        raise BayesCardioError(
            f"Cannot read {path}: {error.strerror}. Check its permissions."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can raise almost any type of exception
        raise BayesCardioError(error_message) from error
    raise BayesCardioError(
        f"{path} is damaged: its checksum does not match. Copy it again from its source, or "
        "repeat the run that wrote it."
    )


def pack_records(*records: Any) -> xr.Dataset:
    """Combine records with declared keys, and mappings by key, into one group of arrays."""
    variables = {}
    for record in records:
        values = record if isinstance(record, Mapping) else encode_record(record)
        for key, value in values.items():
            array = np.asarray(value)
            variables[key] = ([f"{key}_{axis}" for axis in range(array.ndim)], array)
    return xr.Dataset(variables)


def unpack_record[Record](record_class: type[Record], group: Any, /, **other_fields: Any) -> Record:
    """Read one record from a group of `pack_records`. `other_fields` is as for `decode_record`."""
    arrays = {key: group[key].to_numpy() for key in get_keys(record_class).values()}
    values = {key: array if array.ndim else array.item() for key, array in arrays.items()}
    return decode_record(record_class, values, **other_fields)


def _is_intact(content: memoryview) -> bool:
    """Return whether the checksum matches, or is absent as in files from other writers."""
    end_address = int.from_bytes(content[END_ADDRESS_BYTES], "little")
    checksum = content[end_address:]
    if len(checksum) != CHECKSUM_BYTE_COUNT:
        return True
    return checksum == hashlib.sha256(content[:end_address]).digest()


def _create_missing_hook_error(result_class: type, hook_name: str) -> BayesCardioError:
    return BayesCardioError(
        f"{result_class.__name__} does not define {hook_name}. To save and load it, define "
        "stored_kind, to_stored and from_stored."
    )
