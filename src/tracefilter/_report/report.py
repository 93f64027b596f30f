"""The record of a failed check, and its plain text."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from .._values import leaf as leaves
from .._values.leaf import LeafSummary
from .._values.text import Number, one_line, plural, subscript
from .origin import Origin

SHOWN_LEAVES = 10
SHOWN_ELEMENTS = 3
_PATH_WIDTH = 100


@dataclass(frozen=True)
class Offender:
    """A leaf that failed a check, with the first few of its offending elements."""

    path: str
    count: int
    indices: tuple[tuple[int, ...], ...]
    values: tuple[Number, ...] = field(compare=False)  # NaN equals nothing, so `_texts` stands in
    summary: LeafSummary
    _texts: tuple[str, ...] = field(default=(), repr=False)  # `values`, as printed
    _whole: bool = field(default=False, repr=False)  # marked as a leaf, not by element


@dataclass(frozen=True)
class Report:
    """What a failed check found. `str()` gives the whole text, and `message` its headline."""

    message: str
    leaves: tuple[Offender, ...]
    filename: str
    lineno: int
    batch_index: tuple[int, ...] = ()
    step: tuple[int, ...] = ()
    origin: Origin | None = None
    _place: str = field(default="", repr=False, compare=False)  # the step, row and shard in words
    _notes: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return "\n".join([headline(self), *table(self), *footer(self)])

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data: NaN, infinities and complex numbers become strings."""
        return {"version": 1, **_plain(self), "text": str(self)}


def headline(report: Report) -> str:
    """The message, with the place of the failure on its first line."""
    first, newline, rest = report.message.partition("\n")
    return ", ".join(filter(None, [first, report._place])) + newline + rest


def rows(report: Report) -> list[tuple[str, str, str, str, str]]:
    """The cells of the table: path, type, count, first elements and finite range."""
    return [_cells(leaf) for leaf in report.leaves[:SHOWN_LEAVES]]


def rest(report: Report) -> str:
    """A count of the leaves that the table leaves out, or nothing."""
    count = len(report.leaves) - SHOWN_LEAVES
    return f"... and {plural(count, 'more leaf', 'more leaves')}" if count > 0 else ""


def table(report: Report) -> list[str]:
    cells = rows(report)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        for row in cells
    ]
    return [f"  {line}".rstrip() for line in [*lines, rest(report)] if line]


def footer(report: Report) -> list[str]:
    """The lines after the table: the origin, then any notes."""
    return [*str(report.origin or "").splitlines(), *report._notes]


def _cells(leaf: Offender) -> tuple[str, str, str, str, str]:
    summary = leaf.summary
    path = one_line(leaf.path)
    if len(path) > _PATH_WIDTH:
        path = f"{path[: _PATH_WIDTH // 2]}...{path[-_PATH_WIDTH // 2 :]}"
    if not summary.shape:
        return path, leaves.type_text(summary), "", f"= {leaf._texts[0]}", ""
    elements = [
        f"{subscript(i)} = {text}" for i, text in zip(leaf.indices, leaf._texts, strict=True)
    ]
    count = f"{leaf.count:,} of {leaves.size(summary):,}"
    if leaf._whole:
        count = leaves.bad_text(summary) or "whole leaf"
    first = ("first " if leaf.count > len(elements) else "") + ", ".join(elements)
    span = leaves.range_text(summary)
    return path, leaves.type_text(summary), count, first, span and f"finite {span}"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
