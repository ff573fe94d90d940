"""One small model of each kind, and each way to drive a search."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxbeam as jb
from tests import explicit
from tests.tables import Table, table_step

VOCAB, EOS = 7, 1  # The tokens that every kind has.


def weights(shapes, scale=0.6):
    """Random weights for a pytree of shapes, without compiling an initialiser."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(x.dtype), shapes)


def lockstep_step(tables, ids, cache):
    """A closure with one position for all rows, like Flax's attention."""
    position = jnp.broadcast_to(cache["position"], len(ids))
    logits, new = table_step(tables, ids, cache | {"position": position})
    return logits, new | {"position": cache["position"] + 1}, {"fed": ids[:, 0]}


class Attending(nn.Module):
    attention: type
    decode: bool = False

    @nn.compact
    def __call__(self, tokens, positions=None):
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        x = nn.Embed(VOCAB, 4)(tokens) + nn.Embed(64, 4)(positions)
        x += self.attention(1, decode=self.decode)(x, mask=nn.make_causal_mask(tokens))
        return nn.Dense(VOCAB)(x)


class Listener(jb.Model):
    """A recurrent model of its own, whose source is a dict of float features."""

    embedding: jax.Array
    head: jax.Array
    traits = jb.Traits(eos_id=EOS, takes_source=True)

    def init_cache(self, batch, length, source):
        return source["frames"].mean(1) * source["gain"][:, None]

    def extend(self, tokens, cache):
        cache = jnp.tanh(cache + self.embedding[tokens[:, 0]])
        return jb.Output(cache[:, None] @ self.head), cache


def _sum_of_tokens(table, tokens, lengths):
    return jnp.asarray(table)[(tokens.sum(1, dtype=jnp.int32) + lengths) % len(table)]


def _linen(attention):
    module = Attending(attention)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 2), np.int32))
    return jb.from_linen(module, weights(shapes), eos_id=EOS)


def _explicit():
    functions = map(Partial, (explicit.counting_apply, explicit.counting_cache))
    return jb.from_apply(*functions, explicit.parameters(), eos_id=EOS)


@dataclasses.dataclass(frozen=True)
class Kind:
    """`model(batch)` makes the model, and `source(prompts)` the keyword of that name."""

    model: object
    source: object = lambda prompts: None


def _features(prompts):
    frames = [np.random.default_rng(prompt).normal(size=(3, 4)) for prompt in prompts]
    return {"frames": np.float32(frames), "gain": np.float32(list(map(len, prompts)))}


def kinds(tiny_model):
    table = Table.random()

    def closure(batch):
        cache = {"state": np.zeros(batch, np.int32), "position": np.int32(0)}
        return jb.from_closure(Partial(lockstep_step, table.arrays), cache, eos_id=EOS)

    def always(make):
        once = functools.cache(make)
        return lambda batch: once()

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(VOCAB, 4), (4, VOCAB)])
    own = Listener(*map(jnp.asarray, weights(list(shapes))))
    return {
        "closure": Kind(closure),
        "function": Kind(
            always(lambda: jb.from_function(Partial(_sum_of_tokens, table.arrays[2]), eos_id=EOS))
        ),
        "linen": Kind(always(lambda: _linen(nn.MultiHeadDotProductAttention))),
        "beam-aware": Kind(always(lambda: _linen(jb.linen.MultiHeadDotProductAttention))),
        "explicit": Kind(always(_explicit)),
        "own": Kind(always(lambda: own), _features),
        "gpt2": Kind(always(lambda: tiny_model("gpt2"))),
        "t5": Kind(always(lambda: tiny_model("t5")), lambda ids: [x[::-1] * 7 for x in ids]),
    }


@dataclasses.dataclass
class Case:
    """A search of some prompts. `keywords(rows)` gives the settings of those examples."""

    kind: Kind
    search: object
    prompts: list
    keywords: object

    def arguments(self, rows=None):
        rows = list(range(len(self.prompts))) if rows is None else rows
        prompts = [self.prompts[row] for row in rows]
        keywords = self.keywords(rows) | {"source": self.kind.source(prompts)}
        return (self.kind.model(len(rows)), prompts), keywords


def by_example(result):
    """Each example's hypotheses with all that is said of them, whatever they were padded to."""
    result = jax.device_get(result)
    return [
        [
            {
                "tokens": result.tokens[b, n, :length].tolist(),
                "status": result.status[b, n],
                "score": result.scores[b, n],
                "log_probs": result.token_log_probs[b, n, :length],
                **{name: x[b, n, :length] for name, x in result.extras.items()},
            }
            for n, length in enumerate(lengths)
        ]
        for b, lengths in enumerate(result.lengths)
    ]


def assert_agree(actual, expected):
    for example, wanted in zip(actual, expected, strict=True):
        for a, b in zip(example, wanted, strict=True):
            assert (a["tokens"], a["status"], a.keys()) == (b["tokens"], b["status"], b.keys())
            for name in a.keys() - {"tokens", "status"}:
                x, y = np.asarray(a[name]), np.asarray(b[name])
                if name == "attention":  # It has as many columns as the call's longest source.
                    x, y = (np.pad(z, [(0, 0), (0, 64 - z.shape[1])]) for z in (x, y))
                np.testing.assert_allclose(x, y, atol=2e-4, equal_nan=False, err_msg=name)


def _best(hypotheses):
    return next((x["tokens"] for x in hypotheses if x["status"] != jb.Status.EMPTY), [])


def batch_call(case, **more):
    args, keywords = case.arguments()
    return by_example(case.search(*args, **keywords, **more))


def inside_jit(case):
    (model, prompts), keywords = case.arguments()
    return by_example(jax.jit(lambda model: case.search(model, prompts, **keywords))(model))


def stream(case):
    args, keywords = case.arguments()
    updates = list(case.search.stream(*args, **keywords))
    results = by_example(updates[-1].result)
    for b, hypotheses in enumerate(results):
        assert [token for update in updates for token in update.tokens[b]] == _best(hypotheses)
    return results


def engine(case, seed=0):
    """Each example arrives at a random time, among others that are cancelled at random."""
    rng, count = np.random.default_rng(seed), len(case.prompts)
    running = jb.Engine(case.kind.model(1), search=case.search, batch_size=2)
    arrivals = [(row, False) for row in range(count)] + [(row, True) for row in range(0, count, 2)]
    arrivals = [arrivals[i] for i in rng.permutation(len(arrivals))]
    rows, doomed, streamed, results = {}, [], {}, {}
    while arrivals or len(running):
        while arrivals and rng.random() < 0.5:
            row, is_doomed = arrivals.pop()
            (_, prompts), keywords = case.arguments([row])
            name = running.add(prompts, **keywords)
            rows[name], streamed[name] = row, []
            doomed += [name] * is_doomed
        if doomed and rng.random() < 0.4:
            running.cancel(name := doomed.pop())
            del streamed[name]  # Another update for it would fail below.
        for update in running.step():
            streamed[update.request] += update.tokens
            if update.result is not None:
                (hypotheses,) = by_example(update.result)
                assert streamed.pop(update.request) == _best(hypotheses)
                assert_agree([results.setdefault(rows[update.request], hypotheses)], [hypotheses])
                doomed = [name for name in doomed if name != update.request]
    return [results[row] for row in range(count)]


DRIVERS = {
    "jit": inside_jit,
    "queue": functools.partial(batch_call, batch_size=2),
    "stream": stream,
    "engine": engine,
    "python": functools.partial(batch_call, loop="python"),
}
