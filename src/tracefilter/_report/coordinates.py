"""Which run of a line failed: the step of each loop, the row of each vmap, and the shard."""

from dataclasses import dataclass

from .._values.text import one_line, subscript


@dataclass(frozen=True)
class Step:
    kind: str  # "scan" or "while"
    number: int
    length: int | None
    library: str | None = None  # whose own loop it is. What that counts is not the user's step.

    def __str__(self) -> str:
        total = "" if self.length is None else f" of {self.length}"
        if self.library:
            return f"in pass {self.number}{total} of a loop inside {one_line(self.library)}"
        return f"at {self.kind} step {self.number}{total}"


@dataclass(frozen=True)
class Batch:
    """The first row that failed along the axes of some vmaps."""

    index: tuple[int, ...]
    failures: int
    rows: int

    def __str__(self) -> str:
        counts = f"{self.failures:,} of {self.rows:,}"
        return f"at batch index {subscript(self.index)} ({counts} failed)"


@dataclass(frozen=True)
class Shard:
    axis: str
    index: int

    def __str__(self) -> str:
        return f"on shard {one_line(self.axis)}={self.index}"


Coordinate = Step | Batch | Shard
