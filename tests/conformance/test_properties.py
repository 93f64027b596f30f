"""Random inputs against plain Python and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jax import lax
from support import WAYS

from tracefilter import CheckError, nonfinite, raise_if

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
FORMATTING_FAILED = "fmt raised"
WAY_NAMES = ["eager", "jax.jit", "tracefilter.jit", "collect"]
ways = st.sampled_from(WAY_NAMES)
leaves = arrays.arrays(
    st.sampled_from([np.float16, np.float32]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3) | st.just((70, 70)),
    elements=st.sampled_from([0.0, 1.0, -2.0, 0.5, 3.0, np.nan, np.inf]),
)
trees = st.recursive(
    leaves | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


def attempt(fn, *args):
    try:
        return jax.block_until_ready(fn(*args)), None
    except (RuntimeError, ValueError) as error:
        if (found := CheckError.find(error)) is None:
            raise
        return None, found.report


@seeded
@given(trees, ways, st.booleans())
def test_random_trees(tree, way, negative):
    """The verdict, paths, counts and indices are NumPy's, and passing values are unchanged."""
    pred, oracle = (lambda x: x < 0,) * 2 if negative else (nonfinite, lambda x: ~np.isfinite(x))
    expected = [
        (
            jax.tree_util.keystr(path),
            int(oracle(x).sum()),
            tuple(map(tuple, np.argwhere(oracle(x))[:3])),
        )
        for path, x in jax.tree.leaves_with_path(tree)
        if oracle(x).any()
    ]
    result, report = attempt(WAYS[way](lambda tree: raise_if(tree, pred)), tree)
    assert [(x.path, x.count, x.indices) for x in (report.leaves if report else [])] == expected
    if not expected:
        jax.tree.map(np.testing.assert_array_equal, result, tree)


def once(fn, x):
    """A while loop of one step, or none if the first element is 0."""
    return lax.while_loop(lambda s: s[0], lambda s: (False, fn(s[1])), (x.ravel()[0] != 0, x))[1]


# Each wraps a function of an array. The first three take off its leading axis.
LAYERS = {
    "vmap": jax.vmap,
    "scan": lambda fn: lambda x: lax.map(fn, x),
    "loop": lambda fn: lambda x: jnp.stack([fn(row) for row in x]),
    "cond": lambda fn: lambda x: lax.cond(x.ravel()[0] != 0, fn, lambda x: x, x),
    "while": lambda fn: lambda x: once(fn, x),
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "jvp": lambda fn: lambda x: jax.jvp(fn, (x,), (x,))[1],
    "grad": lambda fn: lambda x: x * jax.grad(lambda x: fn(x).sum())(x),
}
SLICING = ("vmap", "scan", "loop")


def reached(stack, x):
    """The vectors that the check sees, by plain Python."""
    if not stack:
        return [x]
    if stack[0] in SLICING:
        return [seen for row in x for seen in reached(stack[1:], row)]
    return [] if stack[0] in ("cond", "while") and x.flat[0] == 0 else reached(stack[1:], x)


@pytest.mark.parametrize("way", WAY_NAMES)
@settings(seeded, max_examples=30)
@given(stack=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=5), data=st.data())
def test_random_stacks_of_transformations(way, stack, data):
    """It fails just if an element that really reaches the check is negative, and shows one."""
    if "grad" in stack:  # JAX has no reverse mode for while loops.
        stack = [name for i, name in enumerate(stack) if name != "while" or i < stack.index("grad")]
    shape = (2,) * (1 + sum(name in SLICING for name in stack))
    fn = lambda x: raise_if(x, x < 0)  # noqa: E731
    for name in reversed(stack):
        fn = LAYERS[name](fn)
    fn = WAYS[way](fn)
    for _ in range(3):
        x = data.draw(
            arrays.arrays(
                np.float32, shape, elements=st.sampled_from([0, 0, 1, -1]), fill=st.nothing()
            )
        )
        x = x * np.arange(1, x.size + 1, dtype="float32").reshape(shape)
        offenders = {
            tuple((int(i), v) for i, v in enumerate(row) if v < 0) for row in reached(stack, x)
        } - {()}
        result, report = attempt(fn, jnp.asarray(x))
        if offenders:
            [leaf] = report.leaves
            assert (
                tuple((i, v) for (i,), v in zip(leaf.indices, leaf.values, strict=True))
                in offenders
            )
        else:
            assert report is None
            np.testing.assert_array_equal(result, x)


PIECES = [
    "{",
    "}",
    "{{",
    "value",
    "tree",
    "index",
    "path",
    "x",
    "0",
    ":",
    ".2f",
    "d",
    "!r",
    ".shape",
    "[0]",
    " ",
    "summary",
]
FIELDS = st.builds(
    "{{{}{}}}".format,
    st.sampled_from(PIECES[3:9]),
    st.sampled_from(["", ":.2f", ":d", "!r", "[0]", ":>9", ".T", ":summary"]),
)


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(PIECES) | FIELDS, max_size=6).map("".join))
def test_random_templates(fmt):
    """One that a passing check accepts also formats. Any other gives our own error."""

    def check(x):
        return raise_if(x, x < 0, fmt, values={"x": x.sum()})

    try:
        check(jnp.ones(2))
    except ValueError as error:
        assert str(error).startswith(f"The template {fmt!r}")
    else:
        assert FORMATTING_FAILED not in str(attempt(check, -jnp.ones(2))[1])


def test_a_failure_to_format_is_recognised():
    _, error = attempt(lambda x: raise_if(x, x < 0, lambda tree: 1 / 0), -jnp.ones(2))
    assert FORMATTING_FAILED in str(error)
