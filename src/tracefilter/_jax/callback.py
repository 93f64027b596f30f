"""A host callback that may raise."""

import traceback
from collections.abc import Callable
from typing import Any

from jax._src import callback, sharding_impls
from jax._src.interpreters import mlir, pxla
from jax.extend.core import Primitive

from .effects import lasting_effect
from .lowering import replicated

CHECK_EFFECT = lasting_effect("Check")

_MAY_RAISE = object()  # marks an executable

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
    if raises:
        ctx.module_context.add_keepalive(_MAY_RAISE)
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


def raise_at_the_call() -> None:
    """Make a call wait for its program if that holds a callback of ours that raises.

    Otherwise, with several devices or inputs that are not ready, the error waits in the results.
    It is lost if they are never read. If they are, JAX still keeps the failed program's tokens,
    and raises it again at `effects_barrier`, at the next ordered effect and at exit.
    """
    keep_tokens: Any = pxla.ExecuteReplicated._handle_token_bufs

    def wait_first(self: Any, buffers: Any, token: Any) -> None:
        if any(item is _MAY_RAISE for item in self.keepalive or ()):
            token.block_until_ready()
        keep_tokens(self, buffers, token)

    pxla.ExecuteReplicated._handle_token_bufs = wait_first
