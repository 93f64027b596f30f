"""The sizes that a function's calls returned, in a bounded memory.

A row is the memory of the sizes that came behind one call's flag. The latest calls are all kept,
and ever fewer of the earlier ones, which is enough to know the usual range.
"""

import functools
import struct
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..._compat.calls.dispatch import NOT_IN_HOST_MEMORY

_RECENT = 256
_THINNED = 64  # rows at each stride
_STRIDES = (8, 64, 512)


class Table(NamedTuple):
    calls: np.ndarray  # their numbers, in order
    sizes: np.ndarray  # a row for each
    raised: np.ndarray  # whether each raised, so that it did not change the state


class Streak(NamedTuple):
    """The latest calls, all of which raised."""

    last: int = -2
    length: int = 0
    blamed: "BlamedState | None" = None  # in the last
    repeats: int = 0  # how many of the latest failed on that same state, each with another batch


class BlamedState(NamedTuple):
    """The leaf of the state that an origin blames, with checksums of it and of the other inputs."""

    path: str
    own: int
    others: int


class Log:
    """The programs of one function share it, since JAX traces anew for each shape."""

    __slots__ = (
        "_filed",
        "_fresh",
        "_latest",
        "_raised",
        "_rows",
        "_unpack",
        "streak",
        "variants",
        "width",
    )

    def __init__(self, width: int) -> None:
        """`width` is the number of sizes in a row."""
        self.width, self.streak = width, Streak()
        self.variants: list[Log] = [self]  # those of the function, one for each set of checks
        self._unpack = struct.Struct(f"i{4 * width}s").unpack
        self._latest: object = None
        self._fresh: list[bytes] = []
        self._filed = 0
        self._rows: dict[int, bytes] = {}  # by the numbers of their calls
        self._raised = set[int]()

    @property
    def count(self) -> int:
        return self._filed + len(self._fresh)

    def read(self, flag: Array, /) -> int:
        """`read_flag`, which also keeps the sizes. Each step here shows in a tiny call."""
        flag.block_until_ready()
        try:
            number, row = self._unpack(flag)
        except NOT_IN_HOST_MEMORY:
            number, row = self._unpack(jax.device_get(flag).tobytes())
        if flag is not self._latest:
            self._latest = flag
            self._fresh.append(row)
            if len(self._fresh) >= _RECENT:
                self._file()
        return number  # type: ignore[no-any-return]

    def _file(self) -> None:
        fresh, self._fresh = self._fresh, []
        rows = self._rows | dict(enumerate(fresh, start=self._filed))
        self._filed += len(fresh)
        kept = list(range(self._filed - _RECENT, self._filed))
        for stride in _STRIDES:
            last = self._filed // stride
            kept += range((last - _THINNED) * stride, self._filed, stride)
        self._rows = {call: rows[call] for call in rows.keys() & kept}

    def note_raised(self, blamed: BlamedState | None) -> None:
        """The latest call raised."""
        call, (last, length, earlier, repeats) = self.count - 1, self.streak
        if last != call - 1:
            length = repeats = 0
        is_same_state = blamed and earlier and blamed[:2] == earlier[:2]
        repeats = repeats + 1 if is_same_state and blamed != earlier else 1
        self.streak = Streak(call, length + 1, blamed, repeats)
        self._file()
        self._raised = (self._raised | {call}) & self._rows.keys()

    def tabulate(self, columns: slice) -> Table:
        self._file()
        calls = sorted(self._rows)
        sizes = [np.frombuffer(self._rows[call], np.float32)[columns] for call in calls]
        raised = [call in self._raised for call in calls]
        return Table(np.array(calls), np.array(sizes), np.array(raised))


_logs: dict[int, tuple[object, dict[Hashable, Log]]] = {}


def find_log(fn: object, layout: Hashable, width: int) -> Log:
    """That of the programs of `fn` whose rows mean the same. It goes when the function does."""
    if id(fn) not in _logs:
        try:
            _logs[id(fn)] = weakref.ref(fn, functools.partial(_logs.pop, id(fn))), {}
        except TypeError:  # It is `None`, or cannot be held weakly.
            return Log(width)
    logs = _logs[id(fn)][1]
    log = logs.setdefault(layout, Log(width))
    for variant in logs.values():
        variant.variants = list(logs.values())
    return log
