"""Plain tables for the terminal. They never wrap or cut a cell, so they can be piped and searched."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len


def show(value: Any) -> str:
    """A value in a few characters. Control characters in users' text must not reach the terminal."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def format_table(columns: Sequence[Any], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[show(value) for value in row] for row in [columns, *rows]]
    widths = [max(cell_len(row[index]) for row in cells) for index in range(len(columns))]
    return "\n".join(
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def format_metrics(metrics: Mapping[str, float], baseline: Mapping[str, float] | None = None) -> str:
    """`baseline` holds the metrics of always giving the commonest answer."""
    line = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    return f"{line} ({format_baseline(baseline)})" if baseline else line


def format_baseline(baseline: Mapping[str, float]) -> str:
    return f"always the commonest answer: {format_metrics({k: baseline[k] for k in ('accuracy', 'macro_f1')})}"


def where_defined(scores: Mapping[str, Any]) -> dict[str, Any]:
    """A class's scores for people to read. Without rows of the class, a score of 0 would look like a failure."""
    return {**scores, **({} if scores["support"] else dict.fromkeys(("precision", "recall", "f1")))}
