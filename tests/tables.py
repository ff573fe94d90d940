"""Tiny models whose every probability is known, and plain searches to compare with."""

import collections
import contextlib
import dataclasses
import itertools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxbeam as jb


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def table_step(tables, ids, cache):
    by_token, by_position, by_state = map(jnp.asarray, tables)
    state = (cache["state"] * 31 + ids[:, 0] + 1) % len(by_state)
    logits = by_token[ids[:, 0]] + by_position[cache["position"]] + by_state[state]
    return logits, {"state": state, "position": cache["position"] + 1}


@dataclasses.dataclass
class Table:
    """Logits that depend on the last token, the position and a rolling hash of all tokens."""

    by_token: np.ndarray
    by_position: np.ndarray
    by_state: np.ndarray

    @classmethod
    def random(cls, seed=0, vocab=7):
        rng = np.random.default_rng(seed)
        return cls(*(rng.normal(size=(n, vocab)).astype(np.float32) for n in (vocab, 32, 37)))

    @property
    def arrays(self):
        return tuple(np.float32(x) for x in (self.by_token, self.by_position, self.by_state))

    def cache(self, contexts):
        return {"state": np.int32(contexts), "position": np.zeros(len(contexts), np.int32)}

    def model(self, batch=1, contexts=None, **keywords):
        cache = self.cache([0] * batch if contexts is None else contexts)
        return jb.from_closure(Partial(table_step, self.arrays), cache, **keywords)

    def state(self, history, context=0):
        for token in history:
            context = (context * 31 + token + 1) % len(self.by_state)
        return context

    def logits(self, history):
        by_token, by_position, by_state = self.arrays
        state = self.state(history)
        return np.float64(by_token[history[-1]] + by_position[len(history) - 1] + by_state[state])

    def log_probs(self, prompt, output):
        steps = range(len(output))
        return [log_softmax(self.logits([*prompt, *output[:i]]))[output[i]] for i in steps]

    def everything(self, prompt, limit, eos):
        """Maps each possible output to its total log-probability."""
        others = [token for token in range(len(self.by_token)) if token != eos]
        outputs = [
            (*body, eos) for n in range(limit) for body in itertools.product(others, repeat=n)
        ]
        outputs += itertools.product(others, repeat=limit)
        return {output: sum(self.log_probs(prompt, output)) for output in outputs}


def plain_beam_search(table, prompt, *, num_beams, limit, eos, alpha, never_stop=False, minimum=0):
    """The transformers rule with lists. Returns (tokens, score) pairs, best first."""
    beams, pool = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = [
            (total + log_prob, [*tokens, token])
            for total, tokens in beams
            for token, log_prob in enumerate(log_softmax(table.logits(prompt + tokens)))
            if length > minimum or token not in eos
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        for total, tokens in candidates[:num_beams]:
            if tokens[-1] in eos or length == limit:
                pool.append((tokens, total / length**alpha))
        pool = sorted(pool, key=lambda entry: -entry[1])[:num_beams]
        beams = [candidate for candidate in candidates if candidate[1][-1] not in eos][:num_beams]
        hopeless = len(pool) == num_beams and beams[0][0] / length**alpha <= pool[-1][1]
        if hopeless and not never_stop:
            break
    return pool


def by_step(probabilities, **keywords):
    """A model whose next-token probabilities [steps, V] depend on the step alone."""
    with np.errstate(divide="ignore"):
        table = np.log(np.float32(probabilities))
    return jb.from_function(Partial(_read_by_step, table), **keywords)


def _read_by_step(table, tokens, lengths):
    return jnp.asarray(table)[jnp.minimum(lengths - 1, len(table) - 1)]


def recorded(name):
    """Returns the table model and the cases that were recorded from a peer."""
    data = json.loads((pathlib.Path(__file__).parent / "data" / f"{name}.json").read_text())
    return data.get("model") and Table(**data["model"]), data["cases"]


def assert_same(actual, expected, atol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=0, equal_nan=False)


def row(result, index):
    return jax.tree.map(lambda x: np.asarray(x)[index : index + 1], result)


def contains(tokens, phrase):
    return any(list(tokens[i : i + len(phrase)]) == list(phrase) for i in range(len(tokens)))


@contextlib.contextmanager
def with_x64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def assert_frequencies(draws, probabilities):
    """No outcome's count lies in a tail of its binomial distribution that is under 1e-5."""
    counts, k = collections.Counter(draws), np.arange(len(draws) + 1)
    ways = np.append(0, np.log(k[:0:-1] / k[1:]).cumsum())  # log of n choose k
    assert counts.keys() <= {outcome for outcome, p in probabilities.items() if p > 0}
    for outcome, p in probabilities.items():
        if 0 < p < 1:
            count, chances = counts[outcome], np.exp(ways + k * np.log(p) + k[::-1] * np.log1p(-p))
            assert min(chances[: count + 1].sum(), chances[count:].sum()) > 1e-5, (
                outcome,
                count,
                p,
            )


def assert_ranked(result, expected, example=0):
    """`expected` lists (tokens, score) pairs, best first."""
    assert result.to_lists()[example] == [list(tokens) for tokens, _ in expected]
    scores = [score for _, score in expected]
    np.testing.assert_allclose(np.asarray(result.scores)[example, : len(scores)], scores, atol=1e-4)


def ranking(scores):
    return sorted(scores.items(), key=lambda entry: -entry[1])
