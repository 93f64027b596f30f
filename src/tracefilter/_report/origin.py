"""Where a non-finite value was made."""

from dataclasses import dataclass, field

from .._values.text import Number


@dataclass(frozen=True)
class Line:
    """A line of the user's that a value passed through."""

    filename: str
    lineno: int
    backward: bool


@dataclass(frozen=True)
class Origin:
    """The operation that made a NaN or an infinity, or the argument that brought it in."""

    filename: str
    lineno: int
    primitive: str | None
    backward: bool
    operands: tuple[Number, ...] = field(compare=False)  # NaN equals nothing
    step: tuple[int, ...]
    argument: str | None
    trail: tuple[Line, ...]
    # Written at once, because the source file may be gone when the record is read.
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text
