"""What `summarize` finds in containers, models and awkward leaves."""

import collections
import dataclasses
import gc
import pickle
import sys
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tracefilter import summarize, summarize_vars

X = jnp.arange(10.0)
NAN = X.at[3].set(jnp.nan)
Pair = collections.namedtuple("Pair", ["left", "right"])


def paths(summary):
    return [leaf.path for leaf in summary.leaves]


def words(summary):
    """The text with each run of spaces as one, a line an item."""
    return [" ".join(line.split()) for line in str(summary).splitlines()]


def mlp():
    return eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))


def flax_model():
    return nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    "make",
    [
        mlp,
        flax_model,
        lambda: nnx.state(flax_model()),
        lambda: nnx.Optimizer(flax_model(), optax.adam(0.1), wrt=nnx.Param),
        lambda: optax.adamw(0.1).init(eqx.filter(mlp(), eqx.is_array)),
    ],
    ids=["equinox", "nnx", "nnx state", "nnx optimizer", "optax"],
)
def test_models_give_the_leaves_that_jax_does(make):
    """With the same paths, in the same order."""
    tree = make()
    arrays = [(path, x) for path, x in jax.tree.leaves_with_path(tree) if eqx.is_array(x)]
    found = [(leaf.path, leaf.shape) for leaf in summarize(tree).leaves]
    assert found == [(jax.tree_util.keystr(path), x.shape) for path, x in arrays]


def containers(inner):
    named = st.dictionaries(st.text(max_size=3), inner, max_size=3)
    listed = st.lists(inner, max_size=3)
    ordered = named.map(collections.OrderedDict)
    return named | ordered | listed | listed.map(tuple) | st.builds(Pair, inner, inner)


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(st.sampled_from([X, NAN, np.ones(2), None, 1.5]), containers))
def test_any_plain_tree_gives_the_paths_that_jax_does(tree):
    """And a tree is its own valid gradient."""
    expected = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    summary = summarize(tree, grads=tree)
    assert paths(summary) == expected
    assert words(summary)[-1].startswith(f"{len(expected)} lea")


def test_containers_that_jax_cannot_flatten():
    """Mixed keys, and types that nobody registered."""

    class Attributes(dict):
        __getattr__ = dict.__getitem__

    record = dataclasses.make_dataclass("Record", ["field"])
    tree = {
        "b": collections.OrderedDict({2: X, "a": X}),
        1: record(X),
        None: types.SimpleNamespace(attribute=collections.deque([X])),
        (1, 2): Attributes(key=X),
    }
    assert paths(summarize(tree)) == [
        "['b'][2]",
        "['b']['a']",
        "[1].field",
        "[None].attribute[0]",
        "[(1, 2)]['key']",
    ]


def test_a_leaf_has_its_counts_statistics_and_device():
    """The statistics leave out what is not finite."""
    [leaf] = summarize([jnp.array([[1, 3, jnp.nan], [jnp.inf, -jnp.inf, -jnp.inf]])]).leaves
    assert dataclasses.astuple(leaf) == ("[0]", (2, 3), "float32", "cpu:0", 1, 1, 2, 1, 3, 2, 1)


def deleted():
    x = jnp.ones(9)
    x.delete()
    return x


AWKWARD = {
    "key<fry>[2] cpu:0": lambda: jax.random.split(jax.random.key(0)),
    "f8_e4m3fn[10] 0.0 .. 9.0 mean 4.5 std 2.872 cpu:0": lambda: X.astype(jnp.float8_e4m3fn),
    "f16[1000] 300.0 .. 300.0 mean 300.0 std 0.0 cpu:0": lambda: jnp.full(1000, 300, jnp.float16),
    "i4[2] [-8, 7] cpu:0": lambda: jnp.array([-8, 7], jnp.int4),
    "bf16[] 1.5 cpu:0": lambda: jnp.bfloat16(1.5),
    "c64[1] [1+2j] cpu:0": lambda: jnp.array([1 + 2j]),
    "f32[0,3] cpu:0": lambda: jnp.zeros((0, 3)),
    "! f32[9] 9 nan cpu:0": lambda: jnp.full(9, jnp.nan),
    "f32[9] deleted cpu:0": deleted,
    "f32[2] [1.0, 1.0] cpu:0": lambda: jax.new_ref(jnp.ones(2)),
    "f32[2] abstract": lambda: jax.ShapeDtypeStruct((2,), jnp.float32),
    "f32[n] abstract": lambda: jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32),
    "f0[2] numpy": lambda: np.zeros(2, jax.dtypes.float0),
    "object[1] numpy": lambda: np.array([None]),
    "timedelta64[s][1] numpy": lambda: np.array([1], "m8[s]"),
    "f64[2] 1.0 .. 1.0 mean 1.0 std 0.0 1 masked numpy": lambda: np.ma.masked_invalid([1, np.nan]),
    "f64[] 2.0 numpy": lambda: np.float64(2),
    "! float 1 -inf -inf": lambda: -np.inf,
    "! complex 1 nan (nan+0j)": lambda: complex(np.nan, 0),
    "bool True": lambda: True,
}


@pytest.mark.parametrize("line", AWKWARD)
def test_an_awkward_leaf_gets_its_line(line):
    """With no error or warning, in HTML too."""
    summary = summarize(AWKWARD[line]())
    assert words(summary)[0] == line
    assert "1 leaf" in summary._repr_html_()


def test_objects_that_raise_do_not_stop_the_rest():
    """Not in a `repr`, as a value or a key, nor while being flattened."""

    class Shy:
        def __repr__(self):
            raise ValueError

    class Closed(collections.UserDict):
        def items(self):
            raise OSError

    half_built = object.__new__(eqx.nn.Linear)
    summary = summarize([Shy(), {Shy(): 10**5000}, Closed(), half_built, X])
    assert paths(summary)[-1] == "[4]"
    assert "[2] <Closed: reading it raised OSError>" in words(summary)
    assert words(summary)[-1].endswith("not counting 1 part left unread")


def test_tracers_show_their_type_and_do_not_leak():
    """Constants beside them keep their statistics."""
    summaries = []

    def fn(x, key):
        summaries.append(summarize([x, key, X]))
        return x.sum()

    with jax.checking_leaks():
        jax.jit(jax.vmap(jax.grad(fn), (0, None)))(jnp.ones((2, 3)), jax.random.key(0))
    assert words(summaries[0])[1:3] == ["[0] f32[3] traced", "[1] key<fry>[] traced"]
    assert [leaf.mean for leaf in summaries[0].leaves] == [None, None, 4.5]


def test_a_cycle_is_cut_but_sharing_is_not():
    """The note says where the cycle leads."""
    inner = [X]
    inner.append(inner)
    summary = summarize({"a": inner, "b": inner})
    assert paths(summary) == ["['a'][0]", "['b'][0]"]
    assert "[1] list(2) cycle back to ['b']" in words(summary)


def test_deep_nesting_is_cut():
    """The totals admit that something is missing."""
    tree = X
    for _ in range(2 * sys.getrecursionlimit()):
        tree = [tree]
    assert words(summarize(tree))[-2:] == [
        "[0] list(1) nested too deeply",
        "0 leaves, not counting 1 part left unread",
    ]


def test_sharing_that_unfolds_to_billions_is_cut():
    """A bad leaf that comes after it is still found."""
    tree = [1]
    for _ in range(30):
        tree = [tree, tree]
    summary = summarize([tree, NAN])
    assert summary.leaves[-1].nan == 1
    assert "left unread" in words(summary)[-1]


def test_a_summary_is_a_snapshot():
    """It keeps no array alive, ignores later writes, and pickles."""
    host, device = np.arange(3.0), jnp.arange(4.0)
    summary = summarize([host, device])
    text, alive = str(summary), [weakref.ref(host), weakref.ref(device)]
    host[:] = np.nan
    del host, device
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
    assert str(pickle.loads(pickle.dumps(summary))) == text


def test_equinox_gradients_follow_their_parameters():
    """A bad gradient is marked on its own line, and is no leaf."""
    model = mlp()
    grads = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(model)
    grads = eqx.tree_at(lambda g: g.layers[1].bias, grads, jnp.array([1, jnp.nan]))
    summary = summarize(model, grads=grads)
    lines = words(summary)
    bad = lines.index("! grad f32[2] 1 nan [1.0, nan] cpu:0")
    assert lines[bad - 1].startswith(".bias f32[2]")
    assert sum("grad f32" in line for line in lines) == len(summary.leaves) == 4
    assert lines[-1].endswith("; 1 gradient not finite")


@pytest.mark.parametrize("form", [lambda state: state, nnx.to_pure_dict], ids=["state", "dict"])
def test_flax_gradients_find_their_parameters_by_name(form):
    """They come as a mapping that lacks the other variables, with or without boxes."""
    model = flax_model()
    grads = form(nnx.grad(lambda model: model(jnp.ones(3)).sum())(model))
    lines = words(summarize(model, grads=grads))
    owners = [lines[i - 1].split()[:3] for i, line in enumerate(lines) if line.startswith("grad")]
    assert owners == [[".bias", "Param", "f32[8]"], [".kernel", "Param", "f32[3,8]"]]
    assert not any("._" in line for line in lines)


def test_an_integers_gradient_is_left_out():
    """JAX gives it a dtype with no values."""
    tree = {"count": jnp.int32(1), "w": X}
    grads = jax.grad(lambda tree: tree["w"].sum(), allow_int=True)(tree)
    assert str(summarize(tree, grads=grads)).count("grad") == 1


@pytest.mark.parametrize(
    ("grads", "place"),
    [(X, "the root"), ({"z": X}, "['z']"), ({"a": [X, X]}, "['a'][1]"), ({"a": [[X]]}, "['a'][0]")],
)
def test_gradients_of_another_structure_are_refused(grads, place):
    """A gradient that has no parameter is never dropped in silence."""
    with pytest.raises(ValueError) as caught:
        summarize({"a": [X]}, grads=grads)
    assert str(caught.value).endswith(f"structure of the tree at {place}.")


def test_variables_default_to_the_callers_arrays_and_containers():
    """Private names, numbers, strings, classes and modules are left out."""

    def caller(batch, params, _private, rate, text, kind, module):
        return summarize_vars()

    summary = caller(X, {"w": X}, X, 0.1, "text", Pair, np)
    assert paths(summary) == ["batch", "params['w']"]
    assert [line.split()[0] for line in words(summary)] == ["batch", "params", "['w']", "2"]


def test_named_variables_are_shown_whatever_they_hold():
    """In the order given. One string is one name."""
    namespace = {"x": X, "_loss": float("nan"), "other": X}
    assert paths(summarize_vars(namespace, ["_loss", "x"])) == ["_loss", "x"]
    assert paths(summarize_vars(namespace, "other")) == ["other"]
    assert str(summarize_vars({})) == "0 leaves"


def test_a_namespace_that_holds_itself():
    """As the globals of a module may."""
    namespace = {"x": X}
    namespace["everything"] = namespace
    assert paths(summarize_vars(namespace)) == ["x", "everything['x']"]


def test_bad_variables_name_the_cause():
    """A missing name, or a tree in place of a namespace."""
    with pytest.raises(KeyError, match="No variable named 'y'"):
        summarize_vars({"x": X}, ["x", "y"])
    with pytest.raises(TypeError, match=r"must be a mapping.* not list"):
        summarize_vars([X])
