"""A summary as lines of text, plain or styled."""

import math
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import ConsoleOptions
from rich.text import Text

from .._values.tree import Node
from .summary_rows import BINS, GAP, Row, heights, rows, span, totals, widths

LIMIT = 60
_BARS = " ▁▂▃▄▅▆▇"  # A full block would merge with the row above.
_BAD = "bold red"

Cell = tuple[str, int, str]  # text, width and style


def plain(root: Node) -> str:
    lines = ("".join(text for text, _ in line).rstrip() for line in _lines(root, False, math.inf))
    return "\n".join(lines)


def styled(root: Node, options: ConsoleOptions) -> Text:
    lines = [
        Text.assemble(*line) for line in _lines(root, not options.ascii_only, options.max_width)
    ]
    for line in lines:
        line.rstrip()
    return Text("\n", overflow="fold").join(lines)


def _lines(root: Node, fancy: bool, room: float) -> Iterator[list[tuple[str, str]]]:
    """Each line as pairs of text and style. A row too long for the room goes on below."""
    table = rows(root, LIMIT)
    columns = widths(table)
    bars = [_histogram(row) if fancy else "" for row in table]
    margin = "  " if root.bad else ""
    for row, bar in zip(table, bars, strict=True):
        guide = ("│ " if fancy else "  ") * row.depth
        line = [("! " if row.bad else margin, _BAD), (guide, "dim")]
        used = len(margin + guide)
        for text, width, style in _cells(row, columns, bar, BINS * any(bars)):
            if text and used + cell_len(text) > room and not width:
                used = _trim(line)  # A cell that keeps to no column may move up to fit.
            if text and used + cell_len(text) > room and len(line) > 2:
                yield line
                hang = len(margin) + min(max(columns[0] + GAP, len(guide) + GAP), int(room) // 3)
                line = [((margin + guide).ljust(hang), "dim")]
                used = len(line[0][0])
            if text or width > 0:
                padding = " " * (max(width - cell_len(text), 0) + GAP)
                line += [(text, style), (padding, "")]
                used += cell_len(text) + len(padding)
        yield line
    size, bad = totals(root)
    yield [(size + ("; " if bad else ""), "dim"), (bad, _BAD)]


def _trim(line: list[tuple[str, str]]) -> int:
    """Give up the padding at the end of a line, and return the width that is left."""
    while len(line) > 2 and not line[-1][0].strip():
        line.pop()
    line.append((" " * GAP, ""))
    return sum(cell_len(text) for text, _ in line)


def _cells(row: Row, columns: list[int], bar: str, bar_width: int) -> list[Cell]:
    name_width = columns[0] - GAP * row.depth if row.name else 0
    name = (row.name, name_width, _BAD if row.bad else "")
    if not row.array:
        details = [(text, 0, "dim") for text in row.details]
        return [name, (row.type, 0, "bold"), (row.bad, 0, _BAD), *details]
    if len(row.details) == 3:
        details = [(text, width, "") for text, width in zip(row.details, columns[3:], strict=True)]
    else:
        details = [("".join(row.details), span(columns[3:]), "")]
    return [
        name,
        (row.type, columns[1], "cyan"),
        (row.bad, columns[2], _BAD),
        *details,
        (bar, bar_width, "bright_blue"),
        (row.device, 0, "dim"),
    ]


def _histogram(row: Row) -> str:
    bars = heights(row.histogram) if row.histogram else []
    return "".join(_BARS[math.ceil(height * (len(_BARS) - 1))] for height in bars)
