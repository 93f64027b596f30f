"""Train a small model and skip a batch with a NaN gradient. Then let a run diverge."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import tracefilter
from tracefilter import nonfinite, raise_if

tracefilter.hide_in_tracebacks()
optimizer = optax.adam(1e-2)


def loss(model, x, y):
    prediction = jax.vmap(model)(x)
    target = jnp.where(jnp.isnan(y), prediction, y)  # A NaN label is missing, and costs nothing.
    return jnp.linalg.norm(prediction - target, axis=1).mean()


@eqx.filter_jit(donate="all")
def step(model, state, x, y):
    value, grads = eqx.filter_value_and_grad(loss)(model, x, y)
    grads = raise_if(grads, nonfinite, name="grads")
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(model, updates), state, value


def batches():
    """One label in ten is missing. In batch 60, one row lacks both of its labels."""
    for number in range(100):
        x = jax.random.normal(jax.random.key(number), (10, 3))
        y = jnp.stack([x[:, 0] * x[:, 1], x.sum(axis=1)], axis=1)
        y = y.at[number % 10, 0].set(jnp.nan).at[(number + 5) % 10, 1].set(jnp.nan)
        yield x, y.at[4].set(jnp.nan) if number == 60 else y


def train():
    model = eqx.nn.MLP(3, 2, 16, 1, jnp.tanh, key=jax.random.key(0))
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for number, (x, y) in enumerate(batches()):
        try:
            model, state, value = step(model, state, x, y)
        except tracefilter.CheckError:
            tracefilter.print_exception()  # Left uncaught it prints the same.
            print(f"batch {number:2}  skipped: the donated model is as it was", flush=True)
            continue
        if number % 20 == 0:
            print(f"batch {number:2}  loss {value:.3f}", flush=True)


@jax.jit
def descend(model, x):
    grads = jax.grad(lambda model: jnp.mean((jax.vmap(model)(x) - jnp.sin(x[:, 1:])) ** 2))(model)
    grads = raise_if(grads, nonfinite, name="grads")
    return jax.tree.map(lambda p, g: p - 0.05 * g, model, grads)


def diverge():
    """Batch 200 has an outlier. Its gradient is finite, so the NaN comes only later."""
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential([eqx.nn.Linear(3, 8, key=keys[0]), eqx.nn.Linear(8, 2, key=keys[1])])
    print("\nA second run, with an outlier in batch 200:", flush=True)
    try:
        for number in range(300):
            x = jax.random.normal(jax.random.key(number), (10, 3))
            model = descend(model, x.at[5, 2].set(9999) if number == 200 else x)
    except tracefilter.CheckError:
        tracefilter.print_exception()


train()
diverge()
