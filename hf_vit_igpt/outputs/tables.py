"""Records as a CSV, JSON Lines or Parquet file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from .files import replacing_file

TABLE_SUFFIXES = (".csv", ".jsonl", ".parquet")
_ROWS_IN_MEMORY = 4096
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _json_if(value: Any, kinds: tuple[type, ...]) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, kinds) else value


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    is_formula = isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith("="))
    return f"'{value}" if is_formula else _json_if(value, (dict, list))


def _write_rows(table: TextIO, records: Iterable[dict], columns: list[str]) -> None:
    writer = csv.DictWriter(table, columns)
    writer.writerow({name: _cell(name) for name in columns})
    writer.writerows({name: _cell(value) for name, value in record.items()} for record in records)


def format_csv(records: Iterable[dict], columns: list[str]) -> bytes:
    table = io.StringIO(newline="")
    _write_rows(table, records, columns)
    return table.getvalue().encode(errors="backslashreplace")


def _write_csv(file: Path, records: Iterator[dict], columns: list[str]) -> None:
    with file.open("w", newline="", encoding="utf-8", errors="backslashreplace") as table:
        _write_rows(table, records, columns)


def _write_parquet(file: Path, records: Iterator[dict], columns: list[str]) -> None:
    parts = []
    while chunk := list(islice(records, _ROWS_IN_MEMORY)):
        # A dict is stored as JSON text, since its keys differ from row to row.
        values = {name: [_json_if(record.get(name), (dict,)) for record in chunk] for name in columns}
        parts.append(pa.table(values))
    pq.write_table(pa.concat_tables(parts, promote_options="permissive"), file)


def write_table(records: Iterable[dict], path: Path) -> Iterator[dict]:
    """Pass the records on, and write them all at the end, when their columns are known."""
    columns: dict[str, None] = {}
    with replacing_file(path) as file, TemporaryFile("w+", dir=file.parent) as spool:
        for record in records:
            columns |= dict.fromkeys(record)
            print(json.dumps(record), file=spool)
            yield record
        spool.seek(0)
        if file.suffix == ".jsonl":
            with file.open("w") as table:
                table.writelines(spool)
        elif file.suffix == ".csv":
            _write_csv(file, map(json.loads, spool), list(columns))
        else:
            _write_parquet(file, map(json.loads, spool), list(columns))
