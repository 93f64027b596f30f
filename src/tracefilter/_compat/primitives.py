"""The primitives of JAX's that have no public name, and sets of those that have."""

from jax import lax, random
from jax.extend.core import Primitive, primitives
from jax.interpreters.ad import add_jaxvals_p

from . import private

addupdate_p: Primitive = private.find("jax._src.state.primitives:addupdate_p")
composite_p: Primitive = private.find("jax._src.lax.lax:composite_p")
custom_vmap_p: Primitive = private.find("jax._src.custom_batching:custom_vmap_p")
debug_callback_p: Primitive = private.find("jax._src.debugging:debug_callback_p")
debug_print_p: Primitive = private.find("jax._src.debugging:debug_print_p")
ffi_call_p: Primitive = private.find("jax._src.ffi:ffi_call_p")
io_callback_p: Primitive = private.find("jax._src.callback:io_callback_p")
pure_callback_p: Primitive = private.find("jax._src.callback:pure_callback_p")
pvary_p: Primitive = private.find("jax._src.core:pvary_p")
reshard_p: Primitive = private.find("jax._src.pjit:reshard_p")
shard_map_p: Primitive = private.find("jax._src.shard_map:shard_map_p")

_HOMES = (lax, lax.linalg, random, primitives)


def named(names: str) -> frozenset[Primitive]:
    """JAX's public primitives with these names. One that this JAX lacks is left out."""
    found = set()
    for name in names.split():
        homes = [home for home in _HOMES if hasattr(home, f"{name}_p")]
        if name == "add_any":
            found.add(add_jaxvals_p)
        elif homes:
            found.add(getattr(homes[0], f"{name}_p"))
    return frozenset(found)


WRAPPERS = named("closed_call custom_jvp_call jit")
PRINTS = (debug_callback_p, debug_print_p)
FOREIGN = frozenset([ffi_call_p, io_callback_p, pure_callback_p])  # They run code that is not JAX.
# These iterate until they converge, in a loop that no jaxpr shows and an infinity can prolong.
ITERATIVE = named("eig eigh igamma igamma_grad_a igammac random_gamma schur svd")
ELEMENTWISE = named(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2
    expm1 floor igamma igammac imag integer_pow lgamma log log1p logistic max min mul neg
    nextafter polygamma pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n sign sin sinh sqrt square stop_gradient sub tan tanh zeta"""
) | named("fma fmuladd log2 one_minus_square")  # new in JAX 0.12
COMPARISONS = named("eq ge gt is_finite le lt ne")
LOGIC = named("and not or shift_left shift_right_arithmetic shift_right_logical xor")
