"""Tables as columns, Parquet files, and CSV files in which users' text stays text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy import ndarray as Array
from pyarrow import compute, csv

# What a spreadsheet would run. A sign in front of a plain number is harmless.
_FORMULA = r"(?s)^([=@\t\r]|[+-].*[^0-9.])"
_ROWS_PER_GROUP = 200_000
_PARTS_PER_GROUP = 2_000


class Coded(NamedTuple):
    """A column of few different values."""

    values: Array
    codes: Array

    def take(self, rows: Array) -> Coded:
        return Coded(self.values, self.codes.take(rows))

    def decoded(self) -> Array:
        return self.values.take(self.codes)


type Columns = Mapping[str, Any]  # of arrays, or of `Coded`


def decoded(columns: Columns) -> dict[str, Array]:
    return {name: column.decoded() if isinstance(column, Coded) else column for name, column in columns.items()}


def stacked(parts: Sequence[Columns]) -> dict[str, Array]:
    """One below the other, decoded."""
    return decoded(
        parts[0] if len(parts) == 1 else {name: _stacked([part[name] for part in parts]) for name in parts[0]}
    )


def _stacked(columns: list[Any]) -> Any:
    if not isinstance(columns[0], Coded):
        return np.concatenate(columns)
    if all(column.values is columns[0].values for column in columns):
        return Coded(columns[0].values, np.concatenate([column.codes for column in columns]))
    firsts = accumulate((len(column.values) for column in columns), initial=0)
    codes = [column.codes + first for column, first in zip(columns, firsts, strict=False)]
    return Coded(np.concatenate([column.values for column in columns]), np.concatenate(codes))


def frame(columns: Columns, rows: Array | None = None) -> pd.DataFrame:
    chosen = columns if rows is None else {name: column.take(rows) for name, column in columns.items()}
    return pd.DataFrame(decoded(chosen), copy=False)


class CsvText(NamedTuple):
    header: bytes
    rows: pa.Buffer

    @classmethod
    def of(cls, table: Columns | pd.DataFrame) -> CsvText:
        """Formatting releases the GIL."""
        columns = {name: _as_arrow(table[name], _as_text_or_number) for name in table}
        sink = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns), sink, csv.WriteOptions(include_header=False, batch_size=4096))
        return cls(f"{','.join(columns)}\n".encode(), sink.getvalue())


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[CsvText], None]]:
    """A function that appends rows to the file, with the header in front of the first."""
    with path.open("wb") as file:

        def append(text: CsvText) -> None:
            file.write(b"" if file.tell() else text.header)
            file.write(text.rows)

        yield append


def write_csv(path: Path, table: Columns | pd.DataFrame) -> None:
    with csv_writer(path) as append:
        append(CsvText.of(table))


def arrow_table(table: Columns) -> pa.Table:
    return pa.table({name: _as_arrow(column, partial(pa.array, from_pandas=True)) for name, column in table.items()})


@contextmanager
def parquet_writer(path: Path) -> Iterator[Callable[[pa.Table], None]]:
    """A function that appends rows to the file. They wait until they fill a row group."""
    from pyarrow import parquet

    waiting: list[pa.Table] = []
    writer: Any = None
    count = 0

    def write_group() -> None:
        nonlocal count
        writer.write_table(pa.concat_tables(waiting).combine_chunks())
        waiting.clear()
        count = 0

    def append(table: pa.Table) -> None:
        nonlocal writer, count
        writer = writer or stack.enter_context(parquet.ParquetWriter(path, table.schema, compression="zstd"))
        waiting.extend([table] * bool(len(table)))
        count += len(table)
        if count >= _ROWS_PER_GROUP or len(waiting) >= _PARTS_PER_GROUP:
            write_group()

    with ExitStack() as stack:
        yield append
        if waiting:
            write_group()


def _as_arrow(column: Any, convert: Callable[[Any], pa.Array]) -> pa.Array:
    """Converts no more values than it must, and at least one, which tells their type."""
    if not isinstance(column, Coded):
        return convert(column)
    if len(column.codes) < len(column.values):
        return convert(column.values.take(np.r_[column.codes, 0]))[:-1]
    return convert(column.values).take(column.codes)


def _as_text_or_number(column: Any) -> pa.Array:
    values = pa.array(column, from_pandas=True)
    if pa.types.is_timestamp(values.type):
        with suppress(pa.ArrowInvalid):  # it has fractions of a second
            return values.cast(pa.timestamp("s", values.type.tz))
    if not (pa.types.is_string(values.type) or pa.types.is_large_string(values.type)):
        return values
    coded = values.dictionary_encode()
    return compute.replace_substring_regex(coded.dictionary, _FORMULA, r"'\1").take(coded.indices)
