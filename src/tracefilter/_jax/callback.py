"""A host callback that may raise."""

import atexit
import functools
import traceback
from collections.abc import Callable
from typing import Any

from jax._src import callback, dispatch, sharding_impls
from jax._src.interpreters import mlir
from jax.extend.core import Primitive

from .primitives import lasting_effect, replicated

CHECK_EFFECT = lasting_effect("Check")

_host_p = Primitive("tracefilter_host")
_host_p.multiple_results = True
_host_p.def_effectful_abstract_eval(lambda *_, **__: ([], {CHECK_EFFECT}))


def call_host(fn: Callable[[Any], None], vector: Any, *, raises: bool) -> None:
    """Call `fn` with a NumPy copy of `vector`. Only for use while lowering.

    Unlike JAX's callbacks, this logs nothing when `fn` raises. If it `raises`, every device
    calls it: one that did not would wait for the others in the next collective.
    """
    _host_p.bind(replicated(vector), fn=fn, raises=raises)


def _lower(ctx: Any, vector: Any, *, fn: Callable[[Any], None], raises: bool) -> list[Any]:
    context = ctx.module_context.axis_context
    several = getattr(context, "num_devices", 1) > 1
    sharding = None
    if several and not raises:
        first = sharding_impls.SdyArray(mesh_shape=(), dim_shardings=(), logical_device_ids=(0,))
        sharding = sharding_impls.SdyArrayList((first,))

    def run(vector: Any) -> tuple[()]:
        try:
            fn(vector)
        except BaseException as error:
            if raises or not several:
                raise
            # A warning that is an error, say. Raising on one device would hang the rest.
            traceback.print_exception(error.with_traceback(None))
        return ()

    callback.emit_python_callback(
        ctx, run, None, [vector], ctx.avals_in, [],
        has_side_effect=True, partitioned=several and raises, sharding=sharding,
    )  # fmt: skip
    return []


mlir.register_lowering(_host_p, _lower, cacheable=False)


def forget_failures(ours: Callable[[BaseException], object]) -> None:
    """Drop this thread's record of programs that failed with an error that is `ours`.

    JAX keeps a failed program's token, and raises it again at `effects_barrier` and at exit.
    """
    tokens = dispatch.runtime_tokens
    for held in (tokens.current_tokens, tokens.output_runtime_tokens):
        for key, token in list(held.items()):
            try:
                token.block_until_ready()
            except Exception as error:
                if ours(error):
                    del held[key]


@functools.cache
def forget_failures_at_exit(ours: Callable[[BaseException], object]) -> None:
    # Registered after JAX's own handler, so it runs before it.
    atexit.register(forget_failures, ours)
