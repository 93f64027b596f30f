"""Ctrl-C in a healthy donating loop leaves the state usable, and a second one breaks a hang."""

import contextlib
import functools
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import api
from support import nnx, run_script

import tracefilter
from tracefilter import raise_if
from tracefilter._runtime import interrupts
from tracefilter._runtime.history.log import Log


class Interrupter:
    """Sends a real signal while a call waits for its flag, at the moment that `arm` chooses."""

    def __init__(self):
        self.signals = []

    def arm(self, *signals):
        """They are sent last first, one in each wait. `None` lets a wait pass."""
        self.signals = list(signals or [signal.SIGINT])

    def read(self, unpack, flag):
        if self.signals and (number := self.signals.pop()):
            signal.raise_signal(number)
        return unpack(flag)


@pytest.fixture
def interrupter(monkeypatch):
    interrupter = Interrupter()
    slot = Log._unpack
    unpack = property(
        lambda log: functools.partial(interrupter.read, slot.__get__(log)), slot.__set__
    )
    monkeypatch.setattr(Log, "_unpack", unpack)
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(3)}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    tracer = sys.gettrace()
    yield interrupter
    for number, handler in before.items():
        signal.signal(number, handler)
    assert sys.gettrace() is tracer and api._post_hook_state.value is None


def advance(w, x):
    return w + raise_if(x, x < 0), x


JITS = {
    "jax.jit": lambda: jax.jit(lambda w, x: advance(w, x), donate_argnums=0),
    "tracefilter.jit": lambda: tracefilter.jit(lambda w, x: advance(w, x), donate_argnums=0),
    "filter_jit": lambda: tracefilter.filter_jit(lambda w, x: advance(w, x), donate="all"),
    "ahead of time": lambda: (
        jax.jit(advance, donate_argnums=0).lower(jnp.zeros(2), np.float32(1)).compile()
    ),
}


@pytest.mark.parametrize("when", [0, 2], ids=["through Python", "through C++"])
@pytest.mark.parametrize("way", JITS)
def test_the_loop_ends_after_the_results_are_stored(interrupter, way, when):
    step, w, later = JITS[way](), jnp.zeros(2), []
    with pytest.raises(KeyboardInterrupt):
        for number in range(9):
            if number == when:
                interrupter.arm()
            w, _ = step(w, np.float32(1))
            later.append(number)
    assert (w.tolist(), later) == ([when + 1] * 2, list(range(when)))


@pytest.mark.parametrize("keeps_the_old", [False, True])
def test_results_that_are_stored_some_lines_later(interrupter, keeps_the_old):
    step, state, kept = JITS["jax.jit"](), {"w": jnp.zeros(2)}, []

    def train(state):
        w, loss = step(state["w"], 1.0)
        loss = float(loss)
        return dict(w=w), loss  # noqa: C408

    with pytest.raises(KeyboardInterrupt):
        for number in range(9):
            kept += [state] * keeps_the_old
            if number == 2:
                interrupter.arm()
            new_state, _ = train(state)
            state = new_state
    assert state["w"].tolist() == [3, 3]


def test_the_handler_around_the_call_gets_it_and_no_clean_up_is_skipped(interrupter):
    step, w, lock, events = JITS["jax.jit"](), jnp.zeros(2), threading.Lock(), []
    interrupter.arm()
    for _ in range(9):
        try:
            try:
                with lock, jax.default_matmul_precision("bfloat16"):
                    w, _ = step(w, 1.0)
            finally:
                events.append("finally")
        except KeyboardInterrupt:
            events.append("caught")
            break
    assert (w.tolist(), events) == ([1, 1], ["finally", "finally", "caught"])
    assert not lock.locked() and jax.config.jax_default_matmul_precision is None


def test_a_block_that_follows_the_call_is_not_cut_short(interrupter):
    step, w, lock = JITS["jax.jit"](), jnp.zeros(2), threading.Lock()
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm()
        for _ in range(9):
            w, _ = step(w, 1.0)
            with lock:
                pass
    assert w.tolist() == [1, 1] and not lock.locked()


def in_a_loop(step, w):
    for _ in range(3):
        w, loss = step(w, 1.0)
    return w, loss


def in_a_row(step, w):
    w, _ = step(w, 1.0)
    w, _ = step(w, 1.0)
    return step(w, 1.0)


@pytest.mark.parametrize("when", [0, 1, 2])
@pytest.mark.parametrize("update", [in_a_loop, in_a_row])
def test_a_helper_that_makes_several_calls(interrupter, update, when):
    step, w = JITS["jax.jit"](), jnp.zeros(2)
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm(signal.SIGINT, *[None] * when)
        for _ in range(9):
            w, _ = update(step, w)
    assert w.tolist() == [3, 3]


@pytest.mark.parametrize("ended_by", ["a read", "a try", "time"])
def test_a_training_function_whose_caller_keeps_the_first_state(interrupter, monkeypatch, ended_by):
    monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", 0 if ended_by == "time" else 99)
    step, saved = JITS["jax.jit"](), []

    def train(w):
        with contextlib.nullcontext():
            for _ in range(9):
                w, loss = step(w, 1.0)
                saved[:] = [w]
                if ended_by == "a read":
                    float(loss)

    def train_and_save(w):
        try:
            with contextlib.nullcontext():
                for _ in range(9):
                    w, _ = step(w, 1.0)
        finally:
            saved.append(np.array(w))

    first = jnp.zeros(2)
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm(signal.SIGINT, None, None)
        (train_and_save if ended_by == "a try" else train)(first)
    assert [w.tolist() for w in saved] == [[3, 3]]


def test_a_loop_in_a_later_block_takes_the_interrupt(interrupter):
    step, w = JITS["jax.jit"](), jnp.zeros(2)
    interrupter.arm()
    w, _ = step(w, 1.0)
    try:
        for _ in range(9):
            w, _ = step(w, 1.0)
    except KeyboardInterrupt:
        assert w.tolist() == [2, 2]
    else:
        pytest.fail("It was lost.")


def test_a_second_interrupt_in_a_later_call_is_not_held(interrupter):
    step, steps = JITS["jax.jit"](), []

    def once(w, number):
        steps.append(number)
        return step(w, 1.0)[0]

    with pytest.raises(KeyboardInterrupt):
        interrupter.arm(signal.SIGINT, None, None, signal.SIGINT)
        functools.reduce(once, range(9), jnp.zeros(2))
    assert steps == [0, 1, 2]  # The first interrupt has two waits.


# The start of a script in which Ctrl-C lands in the next wait for a flag.
ONE_INTERRUPT = """
    import signal, jax, jax.numpy as jnp, tracefilter
    from tracefilter._runtime.history.log import Log
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.jit(lambda w: tracefilter.raise_if(w, w < 0), donate_argnums=0)(jnp.ones(1))  # the trials
    signals = [signal.SIGINT]
    unpack = lambda flag: (signals and signal.raise_signal(signals.pop()) or 0, b"")
    Log._unpack = property(lambda log: unpack, lambda log, value: None)
"""


def test_an_expression_that_is_evaluated_as_by_a_magic_of_ipython(tmp_path):
    script = """
    step, w = jax.jit(lambda w: tracefilter.raise_if(w, w < 0) + 1, donate_argnums=0), jnp.ones(2)
    try:
        w = eval(compile("step(w)", "<timed>", "eval"))
        print("It went on.")
    except KeyboardInterrupt:
        print(w)
    """
    assert run_script(tmp_path, ONE_INTERRUPT + script).stdout == "[2. 2.]\n"


def test_nnx_modules_are_updated_first(interrupter):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: model(x).sum())(model)
        optimizer.update(model, raise_if(grads, tracefilter.nonfinite))

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    with pytest.raises(KeyboardInterrupt):
        for number in range(9):
            if number == 2:
                interrupter.arm()
            step(model, optimizer, jnp.ones(2))
    assert (optimizer.step[...], model.bias[...].tolist()) == (3, [-3])


def test_a_handler_that_exits_is_held_too(interrupter):
    step, w = JITS["jax.jit"](), jnp.zeros(2)
    with pytest.raises(SystemExit, match="3"):
        interrupter.arm(signal.SIGTERM)
        w, _ = step(w, 1.0)
        pytest.fail("It went on.")
    assert w.tolist() == [1, 1]


@pytest.mark.parametrize("way", JITS)
def test_a_failing_call_gives_its_arguments_back_first(interrupter, way):
    step = JITS[way]()
    w, _ = step(jnp.zeros(2), np.float32(1))
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm()
        step(w, np.float32(-1))
    assert w.tolist() == [1, 1]


def test_a_call_that_does_not_donate_is_interrupted_at_once(interrupter):
    w = jnp.zeros(2)
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm()
        w, _ = jax.jit(advance)(w, 1.0)
    assert w.tolist() == [0, 0]


def test_an_interrupted_wait_does_not_lose_the_failure(interrupter):
    tracefilter.jit(advance, wait=False)(jnp.zeros(2), -1.0)
    with pytest.raises(KeyboardInterrupt):
        interrupter.arm()
        tracefilter.wait()
    with pytest.raises(tracefilter.CheckError):
        tracefilter.wait()


def test_a_debugger_goes_on_tracing(interrupter):
    step, w, called = JITS["jax.jit"](), jnp.zeros(2), []

    def afterwards():
        pass

    before = sys.gettrace()
    sys.settrace(lambda frame, event, arg: called.append(frame.f_code.co_name))
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupter.arm()
            w, _ = step(w, 1.0)
            pytest.fail("It went on.")
        afterwards()
    finally:
        sys.settrace(before)
    assert "afterwards" in called and sys.getprofile() is None


def test_a_hook_that_was_left_set_does_not_touch_another_call():
    checked, other = jax.jit(lambda x: raise_if(x, x < 0)), jax.jit(lambda x, y: x + y)
    checked(1.0), other(1.0, 2.0)

    def interrupt(frame, event, arg):  # Python delivers a pending signal as a function starts.
        if frame.f_code.co_name == "_after_call":
            raise KeyboardInterrupt

    before = sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        checked(-1.0)
    sys.settrace(before)
    assert other(1.0, 2.0) == 3
    assert api._post_hook_state.value is None


HANG = """
import os, signal, threading, time
import jax, jax.numpy as jnp, tracefilter

def spin(w, floor):
    tracefilter.raise_if(w, tracefilter.nonfinite)
    return jax.lax.while_loop(lambda w: w[0, 0] > floor, lambda w: jnp.tanh(w @ w), w)

def press():
    for _ in range({presses}):
        time.sleep(1)
        print("pressed", flush=True)
        os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
spin = jax.jit(spin, donate_argnums={donated})
w = spin(jnp.ones((200, 200)), 9.0)
threading.Thread(target=press).start()
try:
    spin(w, -1.0)
except KeyboardInterrupt:
    print("interrupted", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(("donated", "presses"), [((), 1), (0, 2)])
def test_ctrl_c_breaks_a_hang(tmp_path, donated, presses):
    result = run_script(tmp_path, HANG.format(donated=donated, presses=presses), timeout=60)
    assert result.stdout.split() == ["pressed"] * presses + ["interrupted"]


def test_an_interrupt_in_the_last_line_of_a_script_is_not_lost(tmp_path):
    script = """
    old = jnp.ones(2)
    new = jax.jit(lambda w: tracefilter.raise_if(w, w < 0) + 1, donate_argnums=0)(old)
    """
    assert run_script(tmp_path, ONE_INTERRUPT + script).stderr.endswith("KeyboardInterrupt\n")
