"""A summary as an HTML table whose containers fold. It needs no script."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from .._values.tree import Node
from .summary_rows import BINS, GAP, Row, heights, rows, span, totals, widths

LIMIT = 600
_UNFOLDED = 40  # In a longer table, containers start folded unless something in them is bad.

# Colours are mixed with the page's own, which suits light and dark themes alike. Notebooks style
# tables heavily, hence `all: unset`.
_STYLE = """
.tf-summary { font: 13px/1.6 ui-monospace, Menlo, Consolas, monospace; overflow-x: auto; }
div.tf-summary.tf-summary :is(table, tbody, tr, td, summary) { all: unset; }
div.tf-summary.tf-summary :is(table, tbody, summary) { display: block; }
div.tf-summary.tf-summary tr { display: flex; width: max-content; min-width: 100%; }
div.tf-summary.tf-summary td { flex: none; white-space: pre; padding-right: 2ch; }
div.tf-summary.tf-summary tr:hover { background: #8882; }
div.tf-summary.tf-summary tr.tf-bad { background: #f442; }
div.tf-summary.tf-summary summary { cursor: pointer; }
div.tf-summary.tf-summary summary:focus-visible { outline: 1px dotted; }
.tf-summary .tf-fold::before { content: ""; display: inline-block; width: 2ch; opacity: .6; }
.tf-summary summary .tf-fold::before { content: "\\25B8"; }
.tf-summary [open] > summary .tf-fold::before { content: "\\25BE"; }
.tf-summary .tf-alarm { color: color-mix(in srgb, #f22 75%, currentColor); font-weight: bold; }
.tf-summary .tf-type { color: color-mix(in srgb, #19c 70%, currentColor); }
.tf-summary .tf-dim { opacity: .65; }
.tf-summary svg { width: 10ch; height: 1em; vertical-align: middle; fill: #49d; }
"""


def page(root: Node) -> str:
    table = rows(root, LIMIT)
    size, bad = totals(root)
    body = "".join(_nested(table, widths(table), len(table) <= _UNFOLDED))
    last = _text(size + ("; " if bad else ""), "dim") + _text(bad, "alarm")
    return f'<div class="tf-summary"><style>{_STYLE}</style>{body}<div>{last}</div></div>'


def _nested(table: Sequence[Row], columns: list[int], unfolded: bool) -> Iterator[str]:
    """The rows, with each container and the deeper rows after it in a `<details>`."""
    starts = [i for i, row in enumerate(table) if row.depth == table[0].depth]
    for start, end in itertools.pairwise([*starts, len(table)]):
        head, *below = group = table[start:end]
        if head.array or not below:
            yield _table(group, columns)
            continue
        alone = len(starts) == 1
        state = ' open=""' if unfolded or alone or any(row.bad for row in below) else ""
        yield f"<details{state}><summary>{_table([head], columns)}</summary>"
        yield from _nested(below, columns, unfolded)
        yield "</details>"


def _table(table: Sequence[Row], columns: list[int]) -> str:
    return f"<table>{''.join(_row(row, columns) for row in table)}</table>"


def _row(row: Row, columns: list[int]) -> str:
    name = "\N{NO-BREAK SPACE}" * (GAP * row.depth) + '<span class="tf-fold"></span>'
    name += _text(row.name, "alarm" if row.bad else "")
    bad = _text(row.bad, "alarm")
    if not row.array:
        kind = f"<b>{escape(row.type)}</b>" if row.type else ""
        rest = "  ".join(filter(None, [kind, bad, *(_text(text, "dim") for text in row.details)]))
        cells = (
            [_cell(name, columns[0] + GAP), _cell(rest, 0)] if row.name else [_cell(name + rest, 0)]
        )
    else:
        details = [escape(text) for text in row.details]
        if len(details) == 3:
            details = list(map(_cell, details, columns[3:]))
        else:
            details = [_cell("".join(details), span(columns[3:]))]
        cells = [
            _cell(name, columns[0] + GAP),
            _cell(_text(row.type, "type"), columns[1]),
            _cell(bad, columns[2]),
            *details,
            _cell(_histogram(row), BINS),
            _cell(_text(row.device, "dim"), 0),
        ]
    return ('<tr class="tf-bad">' if row.bad else "<tr>") + "".join(cells) + "</tr>"


def _cell(content: str, width: int) -> str:
    return f'<td style="min-width:{width}ch">{content}</td>' if content or width else ""


def _text(text: str, style: str) -> str:
    return f'<span class="tf-{style}">{escape(text)}</span>' if text and style else escape(text)


def _histogram(row: Row) -> str:
    bars = heights(row.histogram) if row.histogram else []
    # The thinnest bar stays visible: it may stand for an outlier.
    path = "".join(f"M{x} 10v-{max(10 * h, 1):.1f}h.85V10z" for x, h in enumerate(bars) if h)
    box = f'viewBox="0 0 {BINS} 10" preserveAspectRatio="none" width="80" height="13"'
    return f'<svg {box} role="img" aria-label="histogram"><path d="{path}"/></svg>' if path else ""
