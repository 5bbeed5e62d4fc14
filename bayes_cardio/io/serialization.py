"""Explicit storage keys for dataclasses, so that files do not depend on Python identifiers.

    @declare_keys(lower_bound="low", upper_bound="high", cache=None)
    @dataclass(frozen=True)
    class Range:
        stored_kind = "Range"  # only if a reader must choose between several classes
        ...

Fields and classes may be renamed and reordered freely. The strings, and their order in the
declaration, are the file format: changing them requires a migration in `io.migrations`.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

_declared_keys: dict[type, dict[str, str | None]] = {}


def declare_keys[Class: type](**keys: str | None) -> Callable[[Class], Class]:
    """Declare the storage key of each field of a dataclass. Subclasses inherit the keys.

    A field whose key is None is left out by `encode_record`, and passed to `decode_record`.
    """

    def register_class(record_class: Class) -> Class:
        _declared_keys[record_class] = keys
        get_keys(record_class)  # validate at import time
        return record_class

    return register_class


def get_keys(record_class: type) -> Mapping[str, str]:
    """Return the key of each stored field by field name, in the order of declaration."""
    declared: dict[str, str | None] = {}
    for base in reversed(record_class.__mro__):
        declared |= _declared_keys.get(base, {})
    field_names = [field.name for field in fields(record_class)]
    if set(declared) != set(field_names):
        raise TypeError(
            f"{record_class.__name__} has the fields {field_names}, but declares keys for "
            f"{list(declared)}. List every field in @declare_keys."
        )
    keys = {name: key for name, key in declared.items() if key is not None}
    if len(set(keys.values())) < len(keys):
        raise TypeError(f"{record_class.__name__} declares duplicate keys: {keys}.")
    return keys


def encode_record(record: object) -> dict[str, Any]:
    """Return the values of the stored fields by key. Nested records are not converted."""
    return {key: getattr(record, name) for name, key in get_keys(record.__class__).items()}


def decode_record[Record](
    record_class: type[Record], values: Mapping[str, Any], /, **other_fields: Any
) -> Record:
    """Invert `encode_record`. `other_fields` supplies or overrides fields by name."""
    keys = get_keys(record_class)
    if unknown_keys := values.keys() - keys.values():
        raise ValueError(f"unknown keys {sorted(unknown_keys)}")
    stored_fields = {name: values[key] for name, key in keys.items() if key in values}
    return record_class(**stored_fields | other_fields)
