"""Which call of a line an origin in the backward pass is in."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import tracefilter


def number_of(fn, *args):
    origin = tracefilter.explain(fn)(*args)
    assert origin.backward
    found = re.search(r"call (\d+) of (\d+)", str(origin))
    return found and tuple(map(int, found.groups()))


def root(x):
    return jnp.sqrt(x)


def rows_with_a_zero(bad):
    return [jnp.full(2, float(number != bad)) for number in (1, 2, 3, 4)]


@pytest.mark.parametrize("metric_first", [False, True])
def test_a_call_that_only_makes_a_metric(metric_first):
    def cross_entropy(logits, targets):
        return jnp.mean(optax.softmax_cross_entropy(logits, targets))

    def step(logits, targets):
        before = cross_entropy(logits, targets) if metric_first else None
        grads = jax.grad(lambda z: 2.0**19 * cross_entropy(z, targets))(logits)
        return grads, before if metric_first else cross_entropy(logits, targets)

    number = number_of(step, jnp.zeros((2, 3), "float16"), jnp.eye(3)[:2])
    assert number == (1 + metric_first, 2)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("bad", [1, 2, 3, 4])
def test_every_call_in_a_loop_is_differentiated(bad, wrap):
    layer = wrap(root)
    gradient = jax.grad(lambda rows: sum(layer(row).sum() for row in rows))
    assert number_of(gradient, rows_with_a_zero(bad)) == (bad, 4)


@pytest.mark.parametrize("bad", [1, 2, 3, 4])
def test_one_checkpoint_around_all_the_calls(bad):
    total = jax.checkpoint(lambda rows: sum(root(row).sum() for row in rows))
    assert number_of(jax.value_and_grad(total), rows_with_a_zero(bad)) == (bad, 4)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("bad", [1, 2])
def test_a_checkpoint_that_two_lines_call(bad, wrap):
    layer = jax.checkpoint(root)

    def loss(rows):
        first = layer(rows[0])
        return (first + layer(rows[1])).sum()

    assert number_of(jax.grad(wrap(loss)), rows_with_a_zero(bad)) == (bad, 2)


@pytest.mark.parametrize("stops_input", [True, False])
@pytest.mark.parametrize(("bad", "frozen"), [(1, 2), (1, 4), (2, 1), (3, 4), (3, 2), (4, 1)])
def test_one_call_in_a_loop_has_no_gradient(bad, frozen, stops_input):
    def loss(rows):
        total = 0
        for number, row in enumerate(rows, 1):
            stop = jax.lax.stop_gradient if number == frozen else lambda x: x
            value = root(stop(row) if stops_input else row)
            total += stop(value).sum()
        return total

    assert number_of(jax.value_and_grad(loss), rows_with_a_zero(bad)) == (bad, 4)


@pytest.mark.parametrize("bad", [1, 2, 3, 4])
def test_a_loop_that_takes_a_gradient_in_each_turn(bad):
    def gradients(rows):
        return [jax.grad(lambda x: root(x).sum())(row) for row in rows]

    assert number_of(gradients, rows_with_a_zero(bad)) == (bad, 4)


def test_no_number_if_nothing_tells_the_calls_apart():
    """The derivative of a cast uses no value of the forward pass."""

    def loss(rows):
        casts = [row.astype("float32") for row in rows]
        return 1e6 * casts[0] + jax.lax.stop_gradient(casts[1]) + casts[2]

    assert number_of(jax.value_and_grad(loss), [jnp.ones((), "float16")] * 3) is None


@pytest.mark.parametrize("bad", [1, 2, 3])
def test_calls_whose_values_are_not_needed(bad):
    def loss(rows):
        casts = [row.astype("float32") for row in rows]
        return sum((1e6 if n == bad else 1) * x for n, x in enumerate(casts, 1))

    assert number_of(jax.grad(loss), [jnp.ones((), "float16")] * 3) == (bad, 3)
