"""What JAX's dispatch needs from the program that runs in place of a jit's own.

That program has the inputs and the results of the original, and then more results, which the user
never sees. `CheckedProgram` in `_runtime/program.py` is the one that serves checks.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from jax import Array
from jax.tree_util import PyTreeDef

from .. import private
from ..types import AnyJaxpr, Values
from .dispatch import Call, Params, Settings

_UNSPECIFIED = private.find("jax._src.sharding_impls:UNSPECIFIED")

# It gets a pytree of the arguments, and a function that gives the whole call, which takes longer.
Finish = Callable[[object, Callable[[], Call]], None]


class Substitute(Protocol):
    """A program that runs in place of a jit's own."""

    settings: Settings
    spared: Collection[int]  # the inputs that the jit would donate, and must not
    needs_python: bool  # whether it must act before each call, for which C++ has no hook

    @property
    def packed(self) -> AnyJaxpr:
        """The jaxpr to compile."""

    def call(self, execute: Callable[[], Values], call: Call) -> object:
        """Make a call from Python, where `execute` runs `packed`, and return the user's output."""

    def receive(self, out_tree: PyTreeDef, flat: Sequence[Array]) -> tuple[object, Finish | None]:
        """Return the output of a call that C++ has made, and anything that is left to do.

        A call ends in these two steps, because C++ wants the output before it shows the arguments.
        """

    def instead_of(self, error: Exception, call: Call | None) -> Exception:
        """Return the error to raise for one of XLA's."""

    def tidy(self, error: Exception) -> None:
        """Remove tracefilter's frames from an error that is leaving."""


# It also gets the call, unless a transformation makes that. `None` leaves the jit as it is.
Planner = Callable[[Params, Call | None], Substitute | None]


def substitute(params: Params, program: Substitute) -> Params:
    """Return the parameters of a jit, changed so that it runs `program`."""
    changed = dict(params)
    if program.spared:
        given = enumerate(params["donated_invars"])
        changed["donated_invars"] = tuple(x and i not in program.spared for i, x in given)
    extras = len(program.packed.out_avals) - len(params["out_shardings"])
    changed["jaxpr"] = program.packed
    changed["out_shardings"] = (*params["out_shardings"], *[_UNSPECIFIED] * extras)
    changed["out_layouts"] = (*params["out_layouts"], *[None] * extras)
    return changed
