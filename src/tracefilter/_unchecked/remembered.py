"""The NaNs that were made outside any jit, and the arrays that hold them.

Such a NaN is often meant, as in `jnp.where(x > 0, jnp.sqrt(x), 0)`, so nothing is said at once.
The arrays that it reaches are marked. A mark is settled when its NaNs have gone on into another
array, or a `where` has discarded them. The line of one that never is gets a warning.
"""

import functools
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
from jax import Array

from .._frames.registry import is_library
from .._frames.stack import Frame
from .._jax.calls.modes import FOLLOWING
from .._report.origin import Origin

_Line = tuple[str, int]


@dataclass(eq=False)
class Ledger:
    """What one watch has to say of such lines, and has said."""

    loose: dict[_Line, str] = field(default_factory=dict)  # the warning for each line
    latest: weakref.WeakValueDictionary[_Line, "Making"] = field(
        default_factory=weakref.WeakValueDictionary
    )
    told: set[_Line] = field(default_factory=set)

    def warn(self) -> None:
        """Warn of each line whose NaN is not accounted for, unless that has been done."""
        for mark in list(unsettled):
            if mark.making.ledger is self:
                mark.making.let_loose()
        for line, text in list(self.loose.items()):
            if line not in self.told:
                self.told.add(line)
                warnings.warn_explicit(text, RuntimeWarning, *line)

    def forget(self) -> None:
        for key, mark in list(_marks.items()):
            if mark.making.ledger is self:
                _remove(key)


@dataclass(eq=False)
class Making:
    """One call outside any jit that made a NaN."""

    ledger: Ledger
    line: Frame
    what: str  # such as "a NaN in sqrt"
    function: str | None  # the qualified name of the one that has the line
    explain: Callable[[], Origin | None] | None

    def __post_init__(self) -> None:
        # `explain` holds the operands, so a loop that keeps its NaNs would keep all of those too.
        if earlier := self.ledger.latest.get(self.line[:2]):
            earlier.explain = None
        self.ledger.latest[self.line[:2]] = self

    def let_loose(self) -> None:
        text = f"This line made {self.what}, and no where was seen to discard it."
        self.ledger.loose.setdefault(self.line[:2], text)

    def note_told(self) -> None:
        self.ledger.told.add(self.line[:2])


@dataclass(eq=False)
class Mark:
    """What is known of one array, for as long as it lives."""

    making: Making
    mask: Array | None  # the elements that come from `making`, unless all of its NaNs do
    expression: object  # the user's, in which the array was computed
    reference: object  # It is kept for its callback.
    kept_by: set[object] = field(default_factory=set)  # the programs that did not discard its NaNs

    @property
    def is_inside_a_library(self) -> bool:
        """Whether the user's call that computed the array has yet to return."""
        return self.expression == _find_users_expression()


_marks: dict[int, Mark] = {}  # by the id of the array
unsettled = set[Mark]()


def add_mark(array: Array, making: Making, mask: Array | None) -> None:
    key = id(array)
    reference = weakref.ref(array, functools.partial(_note_death, key))
    if key in _marks:  # The call returned its input.
        unsettled.discard(_marks[key])
    _marks[key] = Mark(making, mask, _find_users_expression(), reference)
    unsettled.add(_marks[key])
    FOLLOWING.everywhere = True


def find_marks(values: Sequence[object]) -> dict[int, Mark]:
    """Those of the values that have one, by their positions."""
    found = {}
    for position, value in enumerate(values):
        if mark := _marks.get(id(value)):
            found[position] = mark
    return found


def carry_over(sources: Sequence[object], copies: Sequence[Array]) -> None:
    """For `device_put`, which runs no program."""
    marks = find_marks(sources)
    for position, mark in marks.items():
        copy = copies[position]
        mask = None if mark.mask is None else jax.device_put(mark.mask, copy.sharding)
        add_mark(copy, mark.making, mask)
    settle(marks)


def settle(marks: dict[int, Mark]) -> None:
    unsettled.difference_update(marks.values())


def _note_death(key: int, reference: object) -> None:
    if sys.is_finalizing():
        return
    mark = _marks.get(key)
    # What a library computes and drops within one call is its own business.
    if mark in unsettled and not mark.is_inside_a_library:
        mark.making.let_loose()
    _remove(key)


def _remove(key: int) -> None:
    if mark := _marks.pop(key, None):
        unsettled.discard(mark)
    FOLLOWING.everywhere = bool(_marks)


def _find_users_expression() -> object:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_code.co_filename):
            return id(frame), frame.f_code, frame.f_lasti
    return None
