"""Find the rows whose labels are likely wrong: `clstune audit`, or the function `audit`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.runtime.cli import add_set_option, command_parser, run_command, say
from cls_core.runtime.errors import InputError, listing
from cls_core.runtime.terminal import format_table

if TYPE_CHECKING:
    from cls_core.screening.auditing import Audit

_ROWS_SHOWN, _LISTS_SHOWN, _TEXT_CHARACTERS = 20, 10, 70


def audit(data: Any, *, overrides: Mapping[str, Any] | None = None) -> Audit:
    """Rank every labelled row of every split, the most doubtful first.

    Args:
        data: A path, a DataFrame, a Dataset, or a dict of the last two by split.
        overrides: Settings such as `data.label` or `model.name`, by dotted or nested key.
    """
    from cls_core.config.files import flatten, load_config
    from cls_core.config.schema import TextConfig
    from cls_core.data.frames import as_path

    with as_path(data) as path:
        config = load_config(None, overrides, path)
        if not isinstance(config, TextConfig):
            raise InputError("An audit needs a pretrained encoder's view of the rows, and a graph has none.")

        from cls_core.screening.auditing import audit_rows

        return audit_rows(config, set(flatten(overrides or {})))


def format_audit(found: Audit) -> str:
    rows = [
        [f"{row['doubt']:.2f}", Path(place).name, label, row["suggested"], text[:_TEXT_CHARACTERS]]
        for row, (place, text, label) in zip(found.rows[:_ROWS_SHOWN], found.labelled, strict=False)
    ]
    sections = [f"The most doubtful labels:\n{format_table(['doubt', 'where', 'label', 'suggested', 'text'], rows)}"]
    if found.conflicts:
        rows = [
            [text[:_TEXT_CHARACTERS], listing([f"{label} ({Path(place).name})" for label, place in labels], 4)]
            for text, labels in found.conflicts[:_LISTS_SHOWN]
        ]
        sections.append(
            f"{len(found.conflicts):,} text(s) have several labels:\n{format_table(['text', 'labels'], rows)}"
        )
    if found.confused:
        table = format_table(["class", "and class", "rows"], found.confused[:_LISTS_SHOWN])
        sections.append(f"The classes that are most often taken for each other:\n{table}")
    return "\n\n".join(sections)


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments
    from cls_core.data.formats.writing import check_csv_file, write_csv

    out = Path(arguments.out) if arguments.out else None
    if out:
        check_csv_file(out, "--out", arguments.data)
    found = audit(arguments.data, overrides=parse_assignments(arguments.set))
    if out:
        write_csv(out, "--out", list(dict.fromkeys(name for row in found.rows for name in row)), found.rows)
        say(f"Wrote {out}.")
    print(format_audit(found))


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.audit",
        "Rank the labelled rows by how doubtful their labels are.",
        "--data tickets.csv --out doubts.csv",
    )
    parser.add_argument("--data", required=True, metavar="PATH", help="one file, or a folder of splits")
    parser.add_argument("--out", metavar="FILE", help="write every row to this CSV file, the most doubtful first")
    add_set_option(parser)
    run_command(parser, _main)
