"""From evidence to a `Report`. Every way uses this, so the text is the same.

It may run inside a callback, where JAX computations can deadlock, so it uses only NumPy.
"""

import cmath
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .._frames import stack as stacks
from .._report.report import SHOWN_ELEMENTS, Offender, Report
from .._values import template
from .._values.device import read_reduced
from .._values.host import summarize_array, widen
from .._values.leaf import LeafSummary, bad_count, size
from .._values.skeleton import fill_traced
from .._values.text import one_line, plural, printable, step_text, subscript
from .check import Check, Site
from .evidence import Evidence

FIELDS = (
    "path", "index", "value", "count", "shape", "dtype", "min", "max", "mean", "std", "tree",
)  # fmt: skip
_MAX_ELEMENTS = 100
_HINT = "To find the line that made it, call tracefilter.explain(fn)(*args) or use tracefilter.jit."


class Rows(NamedTuple):
    """The failures along the axes of some vmaps."""

    first: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    failures: int = 0


def build(site: Site, evidence: Evidence, outer: Rows | None = None) -> Report:
    """The report. `outer` tells of the vmaps around `collect`."""
    check = site.check
    found = zip(check.paths, evidence["leaves"], strict=True)
    offenders = tuple(filter(None, (_offender(path, leaf) for path, leaf in found)))
    place = [int(n) for n in evidence["place"]]
    steps, shard = tuple(place[: len(site.loops)]), place[len(site.loops) :]
    batches = [outer] if outer else []
    if "batch" in evidence:
        first, shape, failures = (x.tolist() for x in evidence["batch"])
        batches.append(Rows(tuple(first), tuple(shape), failures))

    message, notes = _generated(check, offenders), []
    if check.fmt is not None:
        try:
            message = _custom(check, evidence, offenders)
        except Exception as error:
            notes.append(f"fmt raised {brief(error)}")
    words = [
        *(
            step_text(kind, step, length)
            for (kind, length), step in zip(site.loops, steps, strict=True)
        ),
        *(
            f"at batch index {subscript(rows.first)} "
            f"({rows.failures:,} of {math.prod(rows.shape):,} failed)"
            for rows in batches
        ),
        *(f"on shard {one_line(str(axis))}={i}" for axis, i in zip(site.axes, shard, strict=True)),
    ]
    line = stacks.site(check.stack)
    return Report(
        message,
        offenders,
        line.filename,
        line.lineno,
        batch_index=tuple(i for rows in batches for i in rows.first),
        step=steps,
        _place=", ".join(words),
        _notes=tuple(notes),
    )


def bare(site: Site, why: str) -> Report:
    """The report of a failure for which there is no evidence."""
    check, line = site.check, stacks.site(site.check.stack)
    message = f"Check {'failed' if check.name is None else f'of {one_line(check.name)} failed'}"
    if isinstance(check.fmt, str) and not template.fields(check.fmt):
        message = template.render(check.fmt, {}, _MAX_ELEMENTS)
    return Report(message, (), line.filename, line.lineno, _notes=(f"No values: {why}.",))


def with_note(report: Report, note: str) -> Report:
    return dataclasses.replace(report, _notes=(*report._notes, note))


def with_hint(report: Report) -> Report:
    """`report`, pointing to `explain` if it is about non-finite values."""
    return with_note(report, _HINT) if nonfinite_elements(report) else report


def nonfinite_elements(report: Report) -> list[tuple[Offender, tuple[int, ...]]]:
    """The leaf and index of each non-finite element that the report holds."""
    return [
        (leaf, index)
        for leaf in report.leaves
        for index, value in zip(leaf.indices, leaf.values, strict=True)
        if not cmath.isfinite(value)
    ]


def shown(evidence: Evidence) -> Any:
    """A leaf as templates see it: the array, or its summary if it stayed on the device."""
    return evidence["array"] if "array" in evidence else read_reduced(evidence["reduced"])


def leaf_fields(leaf: Offender | None) -> dict[str, Any]:
    """The template fields that describe the first offending leaf."""
    leaf = leaf or Offender("", 0, (), (), LeafSummary("", (), "float32"))
    summary = leaf.summary
    # At the leaf's own precision, so that a float32 0.1 prints as 0.1.
    double = summary.dtype in ("float64", "complex128") or "int" in summary.dtype

    def number(x: Any) -> Any:
        if isinstance(x, complex):
            return x if double else np.complex64(x)
        return math.nan if x is None else x if double or isinstance(x, int) else np.float32(x)

    statistics = {name: number(getattr(summary, name)) for name in ("min", "max", "mean", "std")}
    return statistics | {
        "path": one_line(leaf.path),
        "index": leaf.indices[0] if leaf.indices else (),
        "value": number(leaf.values[0] if leaf.values else None),
        "count": leaf.count,
        "shape": summary.shape,
        "dtype": summary.dtype,
    }


def _offender(path: str, evidence: Evidence) -> Offender | None:
    mask = evidence.get("mask")
    if mask is not None and not mask.any():
        return None
    if "count" in evidence:
        count, summary = int(evidence["count"]), read_reduced(evidence["reduced"], path)
        indices, values = (evidence[key][: count or None] for key in ("indices", "shown"))
    elif mask is not None or "nonfinite" in evidence:
        array = evidence["array"]
        by_element = mask is not None and mask.shape == array.shape
        marked = np.flatnonzero(mask if by_element else ~np.isfinite(widen(array)))
        if mask is None and not marked.size:
            return None
        count, summary = marked.size, summarize_array(array, path)
        first = (marked if count else np.arange(array.size))[:SHOWN_ELEMENTS]
        indices = [np.unravel_index(position, array.shape) for position in first]
        values = array.ravel()[first]
    else:
        return None
    whole = mask is not None and mask.shape != summary.shape
    if not (count or whole):
        return None
    return Offender(
        path,
        size(summary) if whole else count,
        tuple(tuple(map(int, index)) for index in indices),
        tuple(widen(values).tolist()),
        summary,
        tuple(map(str, widen(values))),
        whole,
    )


def _generated(check: Check, offenders: tuple[Offender, ...]) -> str:
    what = _kind(offenders)
    name = check.name and one_line(check.name)
    if not offenders or check.paths == ("",):
        return f"{what} in {name}" if name else f"{what} in the array" if offenders else what
    leaves = f"{len(offenders):,} of {plural(check.checked, 'leaf', 'leaves')}"
    return f"{what} in {leaves}" + (f" of {name}" if name else "")


def _kind(offenders: tuple[Offender, ...]) -> str:
    """What the offending elements are, as far as the counts prove it."""
    kinds = set()
    for leaf in offenders:
        if leaf._whole or np.isfinite(leaf.values).any():
            return "Check failed"
        kinds |= {"NaN" if np.isnan(value) else "infinity" for value in leaf.values}
        summary = leaf.summary
        if leaf.count == bad_count(summary) and 0 < summary.nan < leaf.count:
            kinds |= {"NaN", "infinity"}
        elif leaf.count > bad_count(summary):
            return "Check failed"
    text = " and ".join(sorted(kinds)) or "Check failed"
    return text[0].upper() + text[1:]


def _custom(check: Check, evidence: Evidence, offenders: tuple[Offender, ...]) -> str:
    tree = check.tree.fill(map(shown, evidence["leaves"])) if check.needs.tree else None
    values = fill_traced(check.values, map(shown, evidence["values"]))
    if callable(check.fmt):
        return printable(str(check.fmt(tree, **values)))
    fields = leaf_fields(offenders[0] if offenders else None) | {"tree": tree} | values
    return template.render(check.fmt or "", fields, _MAX_ELEMENTS)


def brief(error: Exception) -> str:
    """An error in one short line."""
    try:
        text = str(error).strip().partition("\n")[0][:200]
    except Exception:
        text = "(unprintable)"
    return one_line(f"{type(error).__name__}: {text}")
