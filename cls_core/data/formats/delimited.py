"""Reads CSV, TSV and plain lines: finds the separator, and whether quotes are syntax or text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from cls_core.data.formats.archives import Entry
from cls_core.data.formats.grid import table_from_grid
from cls_core.data.formats.labelled_lines import Splitter, find_fasttext, find_marked_label
from cls_core.data.formats.table import MAX_CELL_CHARACTERS, SAMPLE_ROWS, ReadOptions, Row, Table, column_key
from cls_core.runtime.decoding import encoding_of, open_text, remarks_on
from cls_core.runtime.errors import InputError

# Rarest in ordinary text first, which settles ties.
_SEPARATORS = ("\t", ";", ",", "|")
_ONE_COLUMN = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=([^"\s]|\t)"?\s*')
_ESCAPED = re.compile(r'\\(["\\])')


def _reader(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _record_pattern(separator: str, bare_quotes: bool) -> re.Pattern[str]:
    """One well-formed record. With `bare_quotes`, a field that is not quoted may still hold quotes."""
    mark = re.escape(separator)
    bare = rf'(?! *")[^{mark}\n]*+' if bare_quotes else rf'[^"{mark}\n]*+'
    field = rf'(?: *"(?:[^"]++|"")*+" *|{bare})'
    return re.compile(rf"{field}(?:{mark}{field})*+\n?")


def _sample_records(lines: list[str], separator: str) -> list[list[str]]:
    try:
        records = [line.split("\t") for line in lines] if separator == "\t" else list(_reader(lines, separator))
    except csv.Error:
        records = [line.split(separator) for line in lines]
    return [record for record in records if any(cell.strip() for cell in record)]


def _agreement(records: list[list[str]]) -> float:
    """The share of records that have the commonest number of fields above one."""
    widths = Counter(len(record) for record in records if len(record) > 1)
    return max(widths.values()) / len(records) if widths else 0.0


def _choose_separator(lines: list[str], suffix: str, options: ReadOptions) -> str:
    records = {separator: _sample_records(lines, separator) for separator in _SEPARATORS}
    agreement = {separator: _agreement(found) for separator, found in records.items()}
    ranked = sorted(_SEPARATORS, key=lambda separator: -agreement[separator])
    first = next((line.strip().strip('"') for line in lines if line.strip()), "")
    if options.plain_lines and column_key(first) in options.known_names:
        return _ONE_COLUMN
    for separator in ranked:
        for record in records[separator][:10]:
            names_column = any(column_key(cell) in options.known_names for cell in record)
            same_width = sum(len(other) == len(record) for other in records[separator])
            if len(record) > 1 and names_column and 2 * same_width >= len(records[separator]):
                return separator
    if agreement["\t"] >= 0.5 or (suffix == ".tsv" and agreement["\t"]):
        return "\t"
    if options.plain_lines and suffix != ".csv":
        return _ONE_COLUMN
    return ranked[0] if agreement[ranked[0]] >= 0.5 else _ONE_COLUMN


def _is_quoted(lines: Iterable[str], separator: str) -> bool:
    """Whether a spreadsheet could have written this. In a raw TSV, a quote is just a character."""
    well_formed = _record_pattern(separator, bare_quotes=False)
    record, spans_lines, line_widths = "", False, set()
    for line in lines:
        if line.strip():
            line_widths.add(line.count(separator))
        if not record and '"' not in line:
            continue
        record += line
        if record.count('"') % 2:
            spans_lines = True
            if len(record) > MAX_CELL_CHARACTERS:
                return False
        elif well_formed.fullmatch(record):
            record = ""
        else:
            return False
    # Two stray quotes can look like one field, but real line breaks in a field leave uneven lines.
    stray_pair = spans_lines and len(line_widths) == 1 and separator != _ONE_COLUMN
    return not record and not stray_pair


def _raw_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        content = line.removesuffix("\n")
        yield number, content.split(separator) if content.strip(" ") else []


def _quoted_rows(lines: Iterable[str], separator: str, source: str) -> Iterator[Row]:
    well_formed = _record_pattern(separator, bare_quotes=True)
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    number = 1
    advice = 'Close the quote, and write a quote inside a quoted text twice ("").'
    try:
        for cells in _reader(remembered(), separator):
            record = "".join(consumed)
            if '"' in record and not well_formed.fullmatch(record):
                if len(consumed) > 1 or cells[-1].endswith("\n"):
                    raise InputError(f"{source}, line {number}: a double quote is not closed. {advice}")
                # Typed by hand, as in `"Great" service,pos`: the quotes belong to the text.
                cells = record.removesuffix("\n").split(separator)
            yield number, cells if record.strip() else []
            number += len(consumed)
            consumed.clear()
    except csv.Error:
        raise InputError(
            f"{source}, line {number}: a cell passes the limit of {MAX_CELL_CHARACTERS:,} characters. "
            f"Shorten it, or look for an open quote. {advice}"
        ) from None


def _uses_backslashes(lines: Iterable[str], separator: str) -> bool:
    r"""Whether a quote inside a quoted text is written \", as databases and R do, instead of twice."""
    well_formed, balance = _record_pattern(separator, bare_quotes=False).fullmatch, 0
    for line in (line for line in lines if '\\"' in line):
        balance += bool(well_formed(_without_backslashes(line))) - bool(well_formed(line))
    return balance > 0


def _without_backslashes(line: str) -> str:
    return _ESCAPED.sub(lambda found: '""' if found[1] == '"' else found[1], line)


def _has_columns(lines: list[str], separator: str, options: ReadOptions) -> bool:
    """Whether the separator plainly divides columns, and is not just a mark that many texts have."""
    records = _sample_records(lines, separator)
    is_named = any(column_key(cell) in options.known_names for record in records[:1] for cell in record)
    return is_named or separator == "\t" or (separator != _ONE_COLUMN and _agreement(records) == 1)


def _labelled_rows(lines: Iterable[str], split: Splitter, source: str, layout: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            if (cells := split(line.strip())) is None:
                raise InputError(f"{source}, line {number} is not like the other {layout}. Mend or remove it.")
            yield number, cells


def read_delimited(entry: Entry, options: ReadOptions) -> Table:
    source, suffix = entry.source, entry.path.suffix.lower()
    encoding = options.encoding or encoding_of(entry.path)

    def lines() -> Iterator[str]:
        """Files that were joined end to end have a byte order mark each."""
        with open_text(entry.path, encoding) as text:
            yield from (line.removeprefix("\ufeff") for line in text)

    first = list(islice(lines(), SAMPLE_ROWS))
    filled = [line.strip() for line in first if line.strip()]
    hint = _EXCEL_HINT.fullmatch(first[0]) if first else None
    separator = hint[1] if hint else _choose_separator(first, suffix, options)
    layout = None if suffix == ".csv" else find_fasttext(filled)
    if not layout and (separator == _ONE_COLUMN or suffix != ".csv") and not _has_columns(first, separator, options):
        layout = find_marked_label(filled, options)
    if layout:
        rows = _labelled_rows(lines(), layout[1], source, layout[0])
        return Table(source, ["text", "label"], 2, rows, remarks=[f"as {layout[0]}", *remarks_on(encoding)])

    escapes = separator != _ONE_COLUMN and _uses_backslashes(lines(), separator)

    def records() -> Iterator[str]:
        return map(_without_backslashes, lines()) if escapes else lines()

    may_be_raw = separator == "\t" or (separator == _ONE_COLUMN and suffix == ".csv")
    if _is_quoted(records(), separator) if may_be_raw else separator != _ONE_COLUMN:
        rows = _quoted_rows(records(), separator, source)
    else:
        rows = _raw_rows(lines(), separator)
    table = table_from_grid(source, islice(rows, 1 if hint else 0, None), options)
    table.remarks += remarks_on(encoding)
    return table
