"""Parquet files, and the nulls with which Arrow pads the objects of a column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reinforge.core.errors import UserError
from reinforge.data import limits

_BATCH = 256
_LONG_VALUE = 10_000  # bytes
_LARGEST_COLUMN = 4  # times the longest row, for a column that packs unusually well
_REMEDY = "Remove its oversized cell, or save the file with a lower row_group_size."
# Each tool has keys of its own, and a chat template writes out whatever keys it finds.
_FREE_FORM = frozenset(
    {"tools", "functions", "tool_calls", "function_call", "arguments", "parameters"}
    | {"chat_template_kwargs"}
)


def read_parquet(path: Path, unpad: bool) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            _check_row_groups(file.metadata, path)
            _check_repeated_texts(file.metadata, path)
            has_objects = any(pyarrow.types.is_nested(kind) for kind in file.schema_arrow.types)
            done = 0
            for batch in file.iter_batches(_BATCH):
                for index in range(len(batch) if batch.nbytes > limits.LONGEST_ROW else 0):
                    if batch.slice(index, 1).nbytes > limits.LONGEST_ROW:
                        raise limits.too_large(f"{path}, row {done + index + 1}")
                rows = batch.to_pylist()
                rows = without_padding(rows) if unpad and has_objects else rows
                yield from ((f"row {n}", row) for n, row in enumerate(rows, done + 1))
                done += len(batch)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None


def _check_row_groups(metadata: Any, path: Path) -> None:
    """The footer has no cell's size, only each column's, packed and unpacked, in a row group."""
    done = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        where = f"{path}, rows {done + 1} to {done + group.num_rows}"
        if group.total_byte_size > max(group.num_rows, 1) * limits.LONGEST_ROW:
            raise limits.too_large(where)
        columns = list(map(group.column, range(group.num_columns)))
        packed = sum(column.total_compressed_size for column in columns)
        for column in columns:
            problem = f"{where}: the column {column.path_in_schema!r} unpacks to"
            # A run of equal values takes a few bytes, however long it is.
            if column.num_values > max(10 * packed, group.num_rows, limits.LONGEST_ROW // 2):
                raise UserError(f"{problem} {column.num_values:,} values. {_REMEDY}")
            # Images and prose pack less than tenfold, and short values come in small pages.
            usual = max(10 * column.total_compressed_size, _LONG_VALUE * column.num_values)
            if column.total_uncompressed_size > max(usual, _LARGEST_COLUMN * limits.LONGEST_ROW):
                raise UserError(f"{problem} {column.total_uncompressed_size:,} bytes. {_REMEDY}")
        done += group.num_rows


def _check_repeated_texts(metadata: Any, path: Path) -> None:
    """A text that repeats is stored once, so it is measured here before it is written out."""
    from pyarrow.parquet import ParquetFile

    done, most = 0, _LARGEST_COLUMN * limits.LONGEST_ROW
    for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
        for column in map(group.column, range(group.num_columns)):
            size, names = column.total_uncompressed_size, [column.path_in_schema]
            is_text = column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page
            if not (is_text and size <= most < size * column.num_values):
                continue
            with ParquetFile(path, metadata=metadata, read_dictionary=names) as file:
                cells = file.read_row_group(index, names).columns
            for row, length in enumerate(_text_lengths(cells[0]) if cells else (), done + 1):
                if length > limits.LONGEST_ROW:
                    raise limits.too_large(f"{path}, row {row}")
        done += group.num_rows


def _text_lengths(cells: Any) -> Iterator[float]:
    """The bytes of text in each cell, of a column with one leaf that is read as a dictionary."""
    import numpy as np
    import pyarrow.compute

    for chunk in cells.chunks:
        values, rows = chunk, np.arange(len(chunk))
        while pyarrow.types.is_nested(values.type):
            if pyarrow.types.is_struct(values.type):
                values = values.field(0)
            else:
                counts = pyarrow.compute.list_value_length(values).fill_null(0).to_numpy()
                values, rows = values.flatten(), np.repeat(rows, counts)
        if pyarrow.types.is_dictionary(values.type):
            lengths = pyarrow.compute.binary_length(values.dictionary).take(values.indices)
            yield from np.bincount(rows, lengths.fill_null(0).to_numpy(), len(chunk))


def without_padding(value: Any, is_free_form: bool = False) -> Any:
    """Arrow gives each object of a column the keys of all. In tools and calls, they are taken out.

    Elsewhere a null stays, since it may be meant, as in an answer with an optional field.
    """
    if isinstance(value, dict):
        return {
            key: without_padding(item, is_free_form or key in _FREE_FORM)
            for key, item in value.items()
            if item is not None or not is_free_form
        }
    if isinstance(value, list) or getattr(value, "dtype", None) == "object":  # pandas has arrays
        return [without_padding(item, is_free_form) for item in value]
    return value
