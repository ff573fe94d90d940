"""Bad input is refused, with the argument named."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from tests.tables import Table

KEY = jax.random.key(0)
MODEL = Table.random().model(eos_id=1, max_length=12)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prompt": [[]]}, r"prompt\[0\] is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [2, 3]}, "list of lists"),
        ({"prompt": [[2.5]]}, "prompt must hold integers"),
        ({"prompt": [[-1]]}, "prompt holds -1"),
        ({"prompt": np.int32([2, 3])}, r"prompt must have shape \[batch, length\]"),
        ({"prompt": np.int32([[2]]), "prompt_mask": [[False]]}, r"prompt\[0\] is empty"),
        ({"prompt_mask": [[True]]}, "prompt_mask"),
        ({"prompt": [[2], [3]]}, r"cache\['position'\].*cache_axes"),
        ({"prompt": [[2] * 9]}, "13 positions.*context holds 12"),
        ({"model": lambda ids, cache: None}, "from_closure"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 2.0}, "num_beams"),
        ({"num_decodes": 5}, "num_decodes"),
        ({"num_decodes": 7, "rule": rules.ctranslate2(1.5)}, "at most 6"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": [3, 3]}, "max_new_tokens has shape"),
        ({"min_new_tokens": 5}, "min_new_tokens.*above max_new_tokens"),
        ({"eos_id": 7}, "eos_id holds id 7"),
        ({"eos_id": -1}, "eos_id"),
        ({"eos_id": (), "rule": rules.axlearn()}, "eos_id"),
        ({"rule": "ctranslate2"}, "jaxbeam.rules"),
        ({"stop_sequences": [[7]]}, "stop_sequences holds id 7"),
        ({"stop_sequences": [[]]}, "stop_sequences"),
        ({"forced_prefix": [[2] * 5]}, "forced_prefix.*above max_new_tokens"),
        ({"forced_prefix": [[9]]}, "forced_prefix holds id 9"),
        ({"forced_prefix": [[2], [3]]}, "forced_prefix has shape"),
        ({"forced_prefix": [[2]], "prefix_bias": 1.0}, "prefix_bias"),
        ({"prefix_bias": 0.5}, "forced_prefix"),
        ({"coverage_penalty": 0.2}, "coverage_penalty needs.*attention"),
        ({"shortlist": [9]}, "shortlist holds id 9"),
        ({"processors": processors.top_k(2)}, "list of processors"),
        ({"processors": [lambda scores, context: scores[0]]}, "processor returned shape"),
        ({"processors": [processors.suppress_tokens([7])]}, "suppress_tokens holds id 7"),
        ({"processors": [processors.temperature([1, 2])]}, "temperature has shape"),
        ({"processors": [processors.logit_bias(np.zeros(6))]}, "logit_bias has 6 columns"),
        ({"processors": [processors.choices([[7]])]}, "choices holds id 7"),
        ({"processors": [processors.choices([[2] * 5])]}, "choices.*longer than max_new_tokens"),
        (
            {"processors": [processors.choices([[2]])], "stop_sequences": [[3]]},
            "stop_sequences cannot",
        ),
        ({"processors": [processors.choices([[2]])], "eos_id": ()}, "need an eos_id"),
        ({"required_phrases": [[[2] * 5]]}, "required_phrases.*longer than max_new_tokens"),
        ({"required_phrases": [[[7]]]}, "required_phrases holds id 7"),
        ({"required_phrases": [[[]]]}, "required_phrases"),
        (
            {"required_phrases": [[[2]]], "prng_key": KEY},
            "required_phrases cannot be combined with prng_key",
        ),
        ({"num_groups": 3, "diversity_penalty": 1}, "multiple of num_groups"),
        ({"num_groups": 2}, "diversity_penalty"),
        ({"num_groups": 2, "diversity_penalty": 1, "rule": rules.in_beam()}, "in_beam"),
        ({"prng_key": 0}, "prng_key"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_new_tokens": 2**31 - 1}, "max_new_tokens is 2147483647.*lower it"),
        ({"max_new_tokens": 10**20}, "max_new_tokens holds.*out of range"),
        ({"prompt": [[5000]], "model": Table.random().model(vocab_size=7)}, "prompt holds id 5000"),
        ({"loop": "scan"}, "loop"),
        ({"temperature": 0.5}, "keyword argument 'temperature'"),
    ],
)
def test_beam_search(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.beam_search(**{"model": MODEL, "prompt": [[2]], "max_new_tokens": 4} | keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.ctranslate2(0), "patience"),
        (lambda: rules.transformers("always"), "early_stopping"),
        (lambda: processors.top_p(0), "top_p"),
        (lambda: processors.top_p(1.1), "top_p"),
        (lambda: processors.top_k(0), "top_k"),
        (lambda: processors.temperature(0), "temperature"),
        (lambda: processors.repetition_penalty(0), "repetition_penalty"),
        (lambda: processors.presence_penalty(np.nan), "presence_penalty"),
        (lambda: processors.choices([]), "empty set"),
        (lambda: processors.boost_phrases([[]]), "boost_phrases"),
        (lambda: processors.automaton([[1]], [True]), "state 1"),
        (lambda: processors.automaton([[0]], [False]), "accepts nothing"),
        (lambda: jb.greedy(MODEL, [[2]], max_new_tokens=2, num_beams=2), "num_beams"),
        (
            lambda: jb.alternatives(MODEL, [[2]], max_new_tokens=1, forced_prefix=[[3]]),
            "shorter than max_new_tokens",
        ),
        (lambda: jb.score(MODEL, [[2]], [[7]]), "continuation holds id 7"),
        (lambda: jb.decode(MODEL, [[2]], jb.Strategy, max_new_tokens=2), "instance"),
        (lambda: jb.Engine(MODEL, search=jb.greedy, num_beams=2), "num_beams"),
        (lambda: jb.Engine(MODEL).add([2]), "max_new_tokens"),
        (
            lambda: jax.vmap(lambda ids: jb.greedy(MODEL, ids, max_new_tokens=2, callback=print))(
                np.int32([[[2]]])
            ),
            "callback cannot run under vmap",
        ),
        (lambda: jb.ensemble([MODEL], [1, 2]), "weights"),
        (lambda: jb.beam_step([[1]], [[0.0]], [[0.0]], num_beams=1, eos_id=0), "candidates"),
        (
            lambda: jax.jit(lambda n: jb.greedy(MODEL, [[2]], max_new_tokens=n))(3),
            "static_argnames",
        ),
        (
            lambda: jax.jit(lambda m: jb.greedy(m, [[2]], max_new_tokens=3, eos_id=7))(MODEL),
            "eos_id holds id 7",
        ),
    ],
)
def test_others(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def scores(ids):
    return jnp.zeros((len(ids), 3))


@pytest.mark.parametrize(
    ("closure", "message"),
    [
        (lambda ids, cache: scores(ids), r"must return \(scores, cache\)"),
        (lambda ids, cache: (scores(ids)[:, None], cache), r"shape \[rows, vocabulary\]"),
        (lambda ids, cache: (scores(ids)[:1], cache), "rows = 4"),
        (lambda ids, cache: (scores(ids), cache | {"new": ids}), r"cache\['new'\] from absent"),
        (
            lambda ids, cache: (scores(ids), {"x": jnp.tile(cache["x"], (1, 2))}),
            r"cache\['x'\] from float32\[4, 1\] to float32\[4, 2\]",
        ),
        (lambda ids, cache: (scores(ids), cache, {"attention": jnp.zeros(1)}), "extras"),
    ],
)
def test_closures(closure, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.beam_search(jb.from_closure(closure, {"x": jnp.zeros((1, 1))}), [[2]], max_new_tokens=2)
