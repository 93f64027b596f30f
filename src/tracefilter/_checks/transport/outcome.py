"""What a rewritten program returns about its checks."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from ..._frames import stack as stacks
from ..._report.coordinates import Batch
from ..._report.errors import tidy
from ..._report.report import Report
from .. import reporting
from ..check import Site
from ..device.packing import unpack
from ..device.slots import Slot
from ..failure import Failure, Finish, handle

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Sites:
    """For each slot, the checks that can fill it, by their numbers.

    It is the static part of an outcome. Two are equal if they would give the same reports, as
    those from two traces of one function do.
    """

    by_slot: list[dict[int, Site]]

    def __hash__(self) -> int:
        return hash(tuple(map(tuple, self.by_slot)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sites) or len(self._facts) != len(other._facts):
            return False
        return self is other or all(map(_same, self._facts, other._facts))

    def __repr__(self) -> str:
        checks = (site.check for sites in self.by_slot for site in sites.values())
        return f"checks at {', '.join('{}:{}'.format(*stacks.innermost(c.stack)) for c in checks)}"

    @functools.cached_property
    def _facts(self) -> list[object]:
        facts: list[object] = [[*map(list, self.by_slot)]]
        for site in (site for sites in self.by_slot for site in sites.values()):
            check = site.check
            lines = [frame[:2] for frame in stacks.users(_inside_collect(site.stack))]
            facts += [lines, site.loops, site.axes]
            facts += [jax.tree.flatten(site.layout), check.needs, check.name, check.keys]
            facts += [check.on_error, check.error, check.tree.treedef, check.values.treedef]
            for static in (check.fmt, *check.tree.leaves, *check.values.leaves):
                # Each trace may make a new function from the same code.
                cells = getattr(static, "__closure__", None) or ()
                facts += [getattr(static, "__code__", static), *cells]
                facts += getattr(static, "__defaults__", None) or ()
        return facts


def call_collected(call: Callable[[], T]) -> T:
    """`collect` calls its function through this, whose frame marks where that function begins."""
    return call()


def _inside_collect(stack: stacks.Stack) -> stacks.Stack:
    """The frames around `collect` may differ between two traces of one function."""
    code = call_collected.__code__
    for depth in reversed(range(len(stack))):
        if (stack[depth].filename, stack[depth].name) == (code.co_filename, code.co_name):
            return stack[depth:]
    return stack


def _same(a: object, b: object) -> bool:
    try:
        return a is b or (type(a) is type(b) and bool(a == b))
    except (TypeError, ValueError):  # as for arrays
        return False


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """What `collect` returns about the checks in one call, or under `vmap` in each row.

    It is a pytree. Two outcomes of one function have the same structure, so one can be the carry
    of a loop or the result of a `cond`.

    Example:
        >>> import jax, tracefilter
        >>> lower = tracefilter.collect(lambda x: tracefilter.raise_if(x - 1, x < 1, "ran dry"))
        >>> go_on = lambda both: ~both[1].failed
        >>> level, outcome = jax.lax.while_loop(go_on, lambda both: lower(both[0]), lower(3.0))
        >>> try:
        ...     outcome.throw()
        ... except tracefilter.CheckError as error:
        ...     print(error.report.message)
        ran dry
    """

    __module__ = "tracefilter"

    _slots: list[Slot]
    _sites: Sites

    @property
    def failed(self) -> Array:
        """Whether a check that raises has failed."""
        return self._slots[0].number > 0

    def throw(self) -> None:
        """Give the warnings, then raise `CheckError` for the first row that failed, if any."""
        __tracebackhide__ = True
        self._require_values("throw")
        try:
            settle(self, reporting.with_hint)
        except Exception as error:
            tidy(error)
            raise

    def report(self) -> Report | None:
        """The `Report` that `throw()` would raise, or `None`. It gives no warnings."""
        self._require_values("report")
        failure = _first_failure(self._slots[0], self._sites.by_slot[0], None)
        return reporting.with_hint(failure.site, failure.read()[0]) if failure else None

    def _require_values(self, method: str) -> None:
        if isinstance(self._slots[0].number, Tracer):
            raise TypeError(
                f"{method}() needs values. Return the outcome, and call it outside of jit."
            )

    def __repr__(self) -> str:
        number = self._slots[0].number
        return f"Outcome(failed={self.failed if hasattr(number, '__array__') else number})"

    def tree_flatten(self) -> tuple[list[Array], Sites]:
        return [x for slot in self._slots for x in slot], self._sites

    @classmethod
    def tree_unflatten(cls, sites: Sites, children: Iterable[Array]) -> "Outcome":
        source = iter(children)
        return cls([Slot(*(next(source) for _ in Slot._fields)) for _ in sites.by_slot], sites)


def settle(outcome: Outcome, finish: Finish, caller: stacks.Stack | None = None) -> None:
    """Handle each failure, and the one that raises last."""
    fatal, *others = zip(outcome._slots, outcome._sites.by_slot, strict=True)
    for slot, sites in [*others, fatal]:
        if failure := _first_failure(slot, sites, caller):
            handle(failure, finish)


def _first_failure(
    slot: Slot, sites: dict[int, Site], caller: stacks.Stack | None
) -> Failure | None:
    numbers = np.asarray(jax.device_get(slot.number))
    if not numbers.any():
        return None
    row = tuple(np.argwhere(numbers)[0].tolist())
    site = sites[int(numbers[row])]
    fetch = functools.partial(unpack, jax.device_get(slot.evidence)[row], site.layout)
    batch = Batch(row, int(np.count_nonzero(numbers)), numbers.size) if row else None
    return Failure(site, fetch, batch, int(np.sum(jax.device_get(slot.failures))), caller)
