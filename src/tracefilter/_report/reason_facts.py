"""The facts that say why the operand of an origin was bad. `_origin/reasons` finds them.

A subject is what a sentence calls the fault, such as "The size", "The zero" or "The bad input".
"""

from dataclasses import dataclass

from .._values.text import one_line, plural
from .facts import Context, Line, Part, Passage, format_place, is_same_line, name_line, word_detail


def _name_place(line: Line, context: Context) -> str:
    """Such as `on this line` or `at model.py:9`."""
    if is_same_line(line, context.line) and (context.line.backward or not line.backward):
        return "on this line"
    return format_place(line, context.label)


def _name_function(function: str | None) -> str:
    return f" in {one_line(function)}" if function else ""


@dataclass(frozen=True)
class FromArgument(Passage):
    """The operand at fault goes back to an element of an argument."""

    element: str  # such as "labels[2]", or words for an input that is no argument
    value: str | None = None  # It is left out after such words, and in an older pickle.
    subject: str = "The bad input"

    def word(self, context: Context) -> list[Part]:
        value = f" = {self.value}" if self.value else ""
        return word_detail(f"{self.subject} comes from {one_line(self.element)}{value}.")


@dataclass(frozen=True)
class FromZeros(Passage):
    """A zero goes back to a leaf of an argument, or a slice of one, that holds nothing else."""

    part: str  # such as "batch['x'][3]"
    zero: str  # "zero" or "False"

    def word(self, context: Context) -> list[Part]:
        part = one_line(self.part)
        return word_detail(f"The zero comes from an argument: {part} is all {self.zero}.")


@dataclass(frozen=True)
class FromConstant(Passage):
    """The operand at fault goes back to a number that is part of the program."""

    value: str
    line: Line  # that which used it
    function: str | None
    subject: str

    def word(self, context: Context) -> list[Part]:
        place = f"{_name_function(self.function)} {_name_place(self.line, context)}"
        return word_detail(f"{self.subject} comes from the constant {self.value}{place}.")


@dataclass(frozen=True)
class FromLine(Passage):
    """The operand at fault goes back to a line that made it so from ordinary numbers."""

    formula: str
    line: Line
    function: str | None
    subject: str

    def word(self, context: Context) -> list[Part]:
        place = f"{_name_function(self.function)} {_name_place(self.line, context)}"
        return word_detail(f"{self.subject} comes from {self.formula}{place}.")


@dataclass(frozen=True)
class Wrapped(Passage):
    """An integer on the way to the operand did not fit its dtype."""

    formula: str
    line: Line
    dtype: str
    exact: str
    value: str

    def word(self, context: Context) -> list[Part]:
        place = _name_place(self.line, context)
        return word_detail(
            f"An integer wrapped round {place}: {self.formula} is {self.exact}, which "
            f"{self.dtype} turns into {self.value}."
        )


@dataclass(frozen=True)
class Grew(Passage):
    """A leaf of a loop's carry grew step after step. A size is its largest magnitude."""

    leaf: str
    step: int | None  # the first in which it grew, or `None` in a library's loop
    count: int  # of the steps in which it grew
    factor: str
    speeds_up: bool
    sizes: tuple[str, str]
    loop: Line | None = None  # if it is one of several

    def word(self, context: Context) -> list[Part]:
        loop = f"the loop at {name_line(self.loop, context)}" if self.loop else "the loop"
        unit, units = ("pass", "passes") if self.step is None else ("step", "steps")
        rate = f"about {self.factor} times a {unit}"
        if self.speeds_up:
            rate = f"ever faster, on average {self.factor} times a {unit}"
        start = "" if self.step is None else f", from step {self.step}"
        course = f"from {self.sizes[0]} to {self.sizes[1]} in {plural(self.count, unit, units)}"
        return word_detail(f"In {loop}, {one_line(self.leaf)} grows {rate}{start}: {course}.")


@dataclass(frozen=True)
class Jumped(Passage):
    """A leaf of a loop's carry left its usual size in one step."""

    leaf: str
    step: int | None  # `None` in a library's loop
    sizes: tuple[str, str]

    def word(self, context: Context) -> list[Part]:
        when = "in one pass" if self.step is None else f"at step {self.step}"
        before, after = self.sizes
        leaf = one_line(self.leaf)
        return word_detail(f"In the loop, {leaf} jumps {when}, from {before} to {after}.")


@dataclass(frozen=True)
class LoopGiven(Passage):
    """The scalar arguments that every step of a growing loop uses, such as its step size."""

    numbers: tuple[str, ...]  # such as "dt = 0.6"

    def word(self, context: Context) -> list[Part]:
        return word_detail(f"Each step uses {one_line(', '.join(self.numbers))}.")


@dataclass(frozen=True)
class InFloat64(Passage):
    """The same program does not fail there in float64."""

    wide: str | None  # the operand at fault in float64, or else the result that overflowed
    narrow: str | None  # that operand as it was
    dtype: str
    is_of_a_check: bool  # which failed on finite values
    fits: bool  # whether the result of the program is within the range of float32

    def word(self, context: Context) -> list[Part]:
        text = "the check passes" if self.is_of_a_check else "the program is finite here"
        if self.narrow:
            text += f": that number is {self.wide}, and not {self.narrow} as in {self.dtype}"
        elif self.wide:
            text += f": that operation gives {self.wide}"
        if not self.fits:
            text += ", but the final result is too large for float32 as well"
        return word_detail(f"In float64 {text}.")


@dataclass(frozen=True)
class LostAt(Passage):
    """The line at which the narrow dtype first went wrong."""

    line: Line
    function: str | None
    how: str  # such as "tanh(10.0) rounds to 1.0"

    def word(self, context: Context) -> list[Part]:
        place = f"{_name_function(self.function)} {_name_place(self.line, context)}"
        return word_detail(f"Its digits were lost{place}, where {self.how}.")


@dataclass(frozen=True)
class NoReason(Passage):
    """The search for a reason could not be finished."""

    why: str

    def word(self, context: Context) -> list[Part]:
        return word_detail(f"Its reason is not known: {self.why}.")
