"""Shows the arrays that `jax.device_put` moves, since it runs no program that a watch could see."""

from contextlib import ExitStack

from ..._guard import surviving
from .. import private
from ..types import Rule
from .modes import FOLLOWING


def show_placed_arrays(undo: ExitStack, note: Rule) -> None:
    """Call `note(sources, copies)` after a `device_put`, while a remembered NaN is followed."""

    def wrap(original: Rule) -> Rule:
        def put(*sources: object, **params: object) -> object:
            __tracebackhide__ = True
            copies = original(*sources, **params)
            if FOLLOWING.value:
                with surviving("following a NaN through device_put"):
                    note(sources, copies)
            return copies

        return put

    private.replace(undo, "jax._src.dispatch:_batched_device_put_impl", wrap)
