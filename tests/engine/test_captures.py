"""A search sees what a function captures now, and compiles again only if it must."""

import contextlib
import dataclasses
import gc
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.core.functions import Opaque
from jaxbeam.engine.compilation import Compiled

FAVOURITE = 0


def falling(tokens, lengths):
    return jnp.broadcast_to(-jnp.arange(6.0), (len(tokens), 6))


def first_token(model, *processors):
    return jb.greedy(model, [[1]], max_new_tokens=1, processors=processors).to_lists()[0][0][0]


def one_hot(token, dtype=np.float32):
    return np.eye(6, dtype=dtype)[token].copy()


def in_place(array, token):
    array[:] = one_hot(token)


@pytest.mark.parametrize(
    ("first", "change", "read"),
    [
        (2, lambda box, n: setattr(box.a.b, "value", n), lambda x: jax.nn.one_hot(x, 6)),
        ([2], lambda box, n: box.a.b.value.__setitem__(0, n), lambda x: jax.nn.one_hot(x[0], 6)),
        (one_hot(2), lambda box, n: in_place(box.a.b.value, n), jnp.asarray),
        (one_hot(2, np.float64), lambda box, n: in_place(box.a.b.value, n), jnp.asarray),
        (
            one_hot(2),
            lambda box, n: setattr(box.a.b, "value", jnp.asarray(one_hot(n))),
            jax.nn.relu,
        ),
        (
            one_hot(2),
            lambda box, n: in_place(box.a.b.value, n),
            lambda x: jax.jit(lambda: x * jnp.ones(6))(),
        ),
        (
            np.float32(2),
            lambda box, n: setattr(box.a.b, "value", np.float32(n)),
            lambda x: -abs(jnp.arange(6) - x),
        ),
    ],
    ids=["int", "list", "in place", "float64 in place", "rebound", "inner jit", "numpy scalar"],
)
def test_every_kind_of_capture_is_read_again(first, change, read):
    box = types.SimpleNamespace(a=types.SimpleNamespace(b=types.SimpleNamespace(value=first)))
    function, argmax = (
        Opaque(lambda x: x + read(box.a.b.value)),
        Compiled(lambda fn, x: fn(x).argmax()),
    )
    for token in (2, 4, 2):
        change(box, token)
        assert argmax(function, np.zeros(6, np.float32)) == token


def test_a_processor_never_emits_what_it_has_banned_since(compiled):
    def ban(scores, context):
        return scores.at[..., jnp.array(banned)].set(-jnp.inf)

    model, banned = jb.from_function(falling), [0, 1]
    assert first_token(model, ban) == 2
    compiled.clear()
    banned[1] = 2
    assert (first_token(model, ban), compiled) == (1, [])


def test_a_model_sees_a_global_and_so_does_a_request_added_later(monkeypatch):
    class Net:
        def __call__(self, tokens, lengths):
            return jnp.broadcast_to(one_hot(FAVOURITE), (len(tokens), 6))

    model = jb.from_function(Net())
    engine = jb.Engine(model, search=jb.greedy, max_new_tokens=1)
    for token in (2, 4):
        monkeypatch.setitem(globals(), "FAVOURITE", token)
        engine.add([1])
        assert (first_token(model), engine.step()[0].tokens) == (token, [token])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jb.processors.regroupable])
def test_a_request_keeps_what_was_captured_when_it_was_added(wrap):
    def favour(scores, context):
        return scores + 9 * bias

    def interrupt_once(event):
        if event.step == 2 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    chain, interrupted, results, bias = [wrap(favour)], [], {}, one_hot(3)
    engine = jb.Engine(
        jb.from_function(falling), search=jb.greedy, max_new_tokens=4, processors=chain
    )
    engine.add([1], callback=interrupt_once)
    engine.step()
    for token in (4, 3, 5):
        in_place(bias, token)
        engine.add([1])
    bias = one_hot(0)[:2]
    with pytest.raises((TypeError, ValueError), match="shapes"):
        engine.add([1])
    while len(engine):
        with contextlib.suppress(KeyboardInterrupt):
            results |= {x.request: x.result.to_lists()[0][0] for x in engine.step() if x.result}
    assert results == {name: [token] * 4 for name, token in enumerate((3, 4, 3, 5))}
    assert interrupted


def test_a_function_may_capture_what_vmap_traces():
    def search(logits):
        model = jb.from_function(lambda tokens, lengths: logits[None])
        return jb.greedy(model, [[1]], max_new_tokens=1).tokens

    assert jax.vmap(search)(np.stack([one_hot(3), one_hot(5)])).ravel().tolist() == [3, 5]


class Biased(nn.Module):
    bias: object = 0.0

    def __call__(self, tokens):
        return jnp.zeros((*tokens.shape, 6)) + (self.bias() if callable(self.bias) else self.bias)


def test_an_adapter_sees_what_its_call_and_its_fields_capture(compiled):
    def models():
        yield jb.from_linen(Biased(), {}, call=lambda module, tokens: module(tokens) + bias)
        yield jb.from_linen(Biased(lambda: bias), {})

    bias = one_hot(3)
    built = list(models())
    assert [first_token(model) for model in built] == [3, 3]
    bias = one_hot(4)
    compiled.clear()
    assert [first_token(model) for model in [*built, *models()]] == [4] * 4
    assert [first_token(jb.from_linen(Biased(one_hot(n)), {})) for n in (1, 5)] == [1, 5]
    assert compiled == []


def test_a_second_processor_with_an_array_field_works():
    @dataclasses.dataclass
    class Bias:
        values: np.ndarray

        def __call__(self, scores, context):
            return scores + 9 * self.values

    model = jb.from_function(falling)
    assert [first_token(model, Bias(one_hot(token))) for token in (3, 5)] == [3, 5]


def test_programs_keep_neither_functions_nor_what_they_capture():
    weights = jnp.ones(2)
    reference, call = weakref.ref(weights), Compiled(lambda fn, x: fn(x))
    assert call(Opaque(lambda x, weights=weights: x * weights.sum()), np.float32(1)) == 2
    del weights
    gc.collect()
    assert reference() is None


def test_programs_of_old_shapes_are_let_go(monkeypatch):
    monkeypatch.setattr("jaxbeam.engine.compilation._MOST_FORMS", 2)
    double, backend = Compiled(lambda x: 2 * x), jax.devices()[0].client
    counts = []
    for size in range(1, 9):
        double(np.ones(size, np.float32))
        if size % 4 == 0:
            gc.collect()
            counts.append(len(backend.live_executables()))
    assert counts[1] <= counts[0]
