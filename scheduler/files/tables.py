"""CSV files of hosts and VMs, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from scheduler.files.reading import read_bytes
from scheduler.models import limits
from scheduler.models.errors import InvalidRequestError
from scheduler.models.fields import SIZE_FIELDS
from scheduler.models.specs import HostSpec, VmSpec
from scheduler.models.units import shown
from scheduler.models.validation import Lookalikes, suggestion

HEADER_WITHIN_ROWS = 50
_DELIMITERS = ",;\t|"
_PLAIN_COLUMNS = ("name", "cpu", "tenant", "priority", "arrives", "departs")
_KEYED_COLUMN = re.compile(r"(label|resource)\s*:\s*(.+)")
_VALUE_SEPARATOR = re.compile(r"[,;|]")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}(?!\d)")


class Table(NamedTuple):
    # Fields for the model, all checked against it.
    rows: list[dict[str, Any]]
    warnings: list[str]


class _Column(NamedTuple):
    position: int
    field: str
    # For a column such as label:rack, which fills one entry of a mapping.
    key: str | None = None


def read_table(path: Path, model: type[HostSpec | VmSpec]) -> Table:
    decoded = charset_normalizer.from_bytes(
        read_bytes(path), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    text = str(decoded or "")
    try:
        delimiter, header_row, header = _find_header(text)
        columns, warnings = _read_header(header, model)
        rows = islice(enumerate(_rows(text, delimiter), start=1), header_row, None)
        return Table(
            _read_rows(rows, header, columns, model, delimiter), [f"{path}: {warning}" for warning in warnings]
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error.message}") from None


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from reader
    except csv.Error as error:
        raise InvalidRequestError(f"line {reader.line_num}: {error}") from None


def _field_of(title: str) -> str:
    """'Memory (GB)' is memory_gb."""
    return "_".join(re.findall(r"[^\W_]+", title.lower()))


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The header is the first row, under any delimiter, that has most of name, cpu and memory."""
    best = 0, ",", 0, [""]
    for delimiter in _DELIMITERS:
        for number, row in enumerate(islice(_rows(text[:100_000], delimiter), HEADER_WITHIN_ROWS), start=1):
            found = len({_field_of(title).partition("_")[0] for title in row} & {"name", "cpu", "memory"})
            if found > best[0]:
                best = found, delimiter, number, row
    if not best[0]:
        raise InvalidRequestError("found no header row; it must be a CSV file with the columns name, cpu and memory")
    return best[1:]


def _read_header(header: Sequence[str], model: type[HostSpec | VmSpec]) -> tuple[list[_Column], list[str]]:
    columns: dict[tuple[str, ...], _Column] = {}
    ignored = []
    for index, title in enumerate(header):
        field = _field_of(title)
        if keyed := _KEYED_COLUMN.fullmatch(title.strip().lower()):
            labels = "labels" if model is HostSpec else "require"
            identity, column = keyed.groups(), _Column(index, labels if keyed[1] == "label" else "resources", keyed[2])
        elif field in SIZE_FIELDS:
            identity, column = (SIZE_FIELDS[field][0],), _Column(index, field)
        elif field in _PLAIN_COLUMNS and field in model.model_fields:
            identity, column = (field,), _Column(index, field)
        else:
            if field and (model is HostSpec or field not in _PLAIN_COLUMNS):
                ignored.append(title.strip())
            continue
        if identity in columns:
            raise InvalidRequestError(
                f"the columns {shown(header[columns[identity].position])} and {shown(title)} say the same"
            )
        columns[identity] = column
    for required in ("name", "cpu", "memory_mib"):
        if (required,) not in columns:
            others = f" (ignored: {', '.join(map(shown, ignored[:5]))})" if ignored else ""
            raise InvalidRequestError(f"has no column {required.removesuffix('_mib')!r}{others}")
    known = [*(field for field in _PLAIN_COLUMNS if field in model.model_fields), "disk"]
    warnings = [f"the column {shown(title)} is ignored{suggestion(title, known)}" for title in ignored]
    return list(columns.values()), warnings


def _read_rows(
    rows: Iterator[tuple[int, list[str]]],
    header: list[str],
    columns: list[_Column],
    model: type[HostSpec | VmSpec],
    delimiter: str,
) -> list[dict[str, Any]]:
    checked: list[dict[str, Any]] = []
    check = Lookalikes(model, lambda spec: None)
    row_of: dict[tuple[str, str], int] = {}
    width = max(index for index, title in enumerate(header) if title.strip()) + 1
    for number, cells in rows:
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InvalidRequestError(
                f"row {number}: has more cells than the header; quote a cell that holds {delimiter!r}"
            )
        fields = _read_cells(cells, columns)
        # Files that were joined end to end repeat their header.
        if not fields or cells == header:
            continue
        if delimiter == ";":
            _refuse_dotted_thousands(fields, number)
        try:
            name, _ = check(fields)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"row {number}: {error.message}") from None
        if _TOTAL.fullmatch(name):
            raise InvalidRequestError(f"row {number}: name: {name!r} looks like a row of totals; remove it")
        first = row_of.setdefault((fields.get("tenant", "default"), name), number)
        if first != number:
            raise InvalidRequestError(f"row {number}: name: {name!r} is also in row {first}")
        if len(checked) == limits.BATCH:
            raise InvalidRequestError(f"has more than {limits.BATCH:,} rows")
        checked.append(fields)
    return checked


def _read_cells(cells: Sequence[str], columns: Sequence[_Column]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for index, field, key in columns:
        cell = cells[index].strip() if index < len(cells) else ""
        if not cell:
            continue
        if key is None:
            fields[field] = cell
        elif field != "resources":
            values = [value for value in _VALUE_SEPARATOR.split(cell) if value.strip()]
            fields.setdefault(field, {})[key] = values if len(values) > 1 else cell
        # In a table, 0 is how a row says that it has none of what other rows have.
        elif cell != "0":
            fields.setdefault(field, {})[key] = cell
    return fields


def _refuse_dotted_thousands(fields: dict[str, Any], row: int) -> None:
    """Spreadsheets that separate cells with semicolons write a thousand as 1.000."""
    for field, cell in fields.items():
        if (field in SIZE_FIELDS or field in ("arrives", "departs")) and _DOTTED_THOUSANDS.match(cell):
            raise InvalidRequestError(
                f"row {row}: {field}: {cell!r} could be thousands or a fraction; write 1024 or 1,5"
            )
