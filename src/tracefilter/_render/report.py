"""A check's report as styled lines. Their text is that of `str(report)`."""

from collections.abc import Callable

from rich.text import Text

from .._report import report as reports
from .._report.report import Report
from .._values.text import printable, short_path

_COLUMNS = ("bold cyan", "dim", "", "", "dim")  # path, type, count, first elements, finite range
_NONFINITE = r"(?<![\w.])[-+]?(nan|inf)\b"


def report_lines(report: Report, label: Callable[[str], str]) -> list[Text]:
    """The lines after the headline. `label` gives the name by which to call a source file."""
    lines = [Text(printable(line)) for line in reports.table(report)]
    for line, cells in zip(lines, reports.rows(report), strict=False):
        end = 0
        for cell, style in zip(cells, _COLUMNS, strict=True):
            start = line.plain.find(cell, end)
            end = start + len(cell)
            line.stylize(style, start, end)
    footer = printable("\n".join(reports.footer(report)))
    if origin := report.origin:
        for filename in {origin.filename, *(line.filename for line in origin.trail)} - {""}:
            footer = footer.replace(f"{short_path(filename)}:", f"{label(filename)}:")
    lines += map(Text, footer.splitlines())
    for line in lines:
        line.highlight_regex(_NONFINITE, "red")
    return lines
