"""Converts dataclasses to and from JSON and Parquet, with their fields as the only schema."""

import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeAliasType, Union, cast, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from tramlab import TramlabError
from tramlab.toolkit import write_atomically


class CorruptFileError(TramlabError):
    """A stored file cannot be read. The arguments are the file and the cause."""

    def __str__(self) -> str:
        source, cause = self.args
        return (
            f"{source} is damaged, or is not tramlab's ({cause}). "
            "Restore it, or use another directory."
        )


def validate_format_version(version: int, max_version: int, source: object) -> None:
    """Raise `TramlabError` if the file `source` has a format `version` above `max_version`."""
    if version > max_version:
        raise TramlabError(
            f"{source} was written by a newer tramlab: its format version is {version}, "
            f"and the latest known is {max_version}. Upgrade to read it."
        )


def _list_stored_fields(record: Any) -> Iterator[Field[Any]]:
    return (field for field in fields(record) if field.metadata.get("stored", True))


def to_jsonable(value: Any) -> Any:
    """Convert `value` recursively to JSON's types. NaN and infinity become None."""
    if is_dataclass(value):
        names = (field.name for field in _list_stored_fields(value))
        return {name: to_jsonable(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


@cache
def _get_adapter(cls: Any) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def validate_as[T](cls: type[T], content: object, source: object) -> T:
    """Convert JSON `content` to `cls`, or raise `CorruptFileError` for the file `source`."""
    try:
        return _get_adapter(cast(Hashable, cls)).validate_python(content)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise CorruptFileError(source, f"{key}: {error['msg']}" if key else error["msg"]) from None


@dataclass(frozen=True)
class _VersionHeader:
    format_version: int


def read_json[T](cls: type[T], path: Path, max_version: int | None = None) -> T:
    """Read the JSON file at `path` as a `cls`. With `max_version`, check its format version."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(path, error) from None
    if max_version is not None:
        version = validate_as(_VersionHeader, content, path).format_version
        validate_format_version(version, max_version, path)
    return validate_as(cls, content, path)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_atomically(path, (json.dumps(to_jsonable(value), indent=1) + "\n").encode())


@cache
def derive_arrow_schema(cls: type) -> pa.Schema:
    """Return a schema with one nullable column for each stored field of the dataclass `cls`."""
    return pa.schema({field.name: _to_arrow_type(field.type) for field in _list_stored_fields(cls)})


def _to_arrow_type(hint: Any) -> pa.DataType:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType):
        return _to_arrow_type(hint.__value__)
    if origin is Union:
        return _to_arrow_type(next(member for member in arguments if member is not NoneType))
    if origin is tuple:
        return pa.list_(_to_arrow_type(arguments[0]))
    if is_dataclass(hint):
        return pa.struct(derive_arrow_schema(cast(Hashable, hint)))
    if origin is Literal or issubclass(hint, str):
        return pa.string()
    return {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}[hint]


def to_arrow_table[T](cls: type[T], records: Iterable[T]) -> pa.Table:
    """Return a table with one row for each of `records`, which are instances of `cls`."""
    schema = derive_arrow_schema(cast(Hashable, cls))
    return pa.Table.from_pylist(list(map(to_jsonable, records)), schema)


def write_parquet(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` as Parquet, atomically."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes())


def read_parquet(path: Path, schema: pa.Schema) -> pa.Table:
    """Read the columns of `schema` from `path`. Any but the first may be absent, and is null."""
    content = path.read_bytes()
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        if schema.names[0] not in table.column_names:
            raise ValueError(f"it has no column {schema.names[0]!r}")
        for column in schema:
            if column.name not in table.column_names:
                table = table.append_column(column, pa.nulls(len(table), column.type))
        return table.select(schema.names).cast(schema)
    except (ValueError, OSError, pa.ArrowException) as error:
        raise CorruptFileError(path, error) from error
