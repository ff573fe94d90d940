"""Counts the search's own kernels in a step on an H100, with a model that takes one."""

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors
from tests.gpu import h100, shapes

pytestmark = pytest.mark.gpu_compile

VOCAB, KEY = shapes.LLAMA_8B["vocab_size"], jax.random.key(0)


class LookUp(jb.Model):
    table: jax.Array
    traits = jb.Traits(eos_id=1, vocab_size=VOCAB)

    def init_cache(self, batch, length, source):
        return {}

    def extend(self, tokens, cache):
        logits = jax.lax.optimization_barrier(self.table.at[tokens].get(mode="clip"))
        return jb.Output(logits), cache


def step_of(search, **keywords):
    model = LookUp(jax.ShapeDtypeStruct((1024, VOCAB), np.float32))
    return h100.engine(search, model, [[2] * 16] * 8, max_new_tokens=128, **keywords)[1]().step


@pytest.mark.parametrize(
    ("search", "keywords", "most"),
    [
        (jb.beam_search, {"num_beams": 4}, 16),
        (jb.beam_search, {"num_beams": 16}, 22),
        (jb.greedy, {}, 11),
        (jb.sample, {"prng_key": KEY}, 15),
        (jb.sample, {"prng_key": KEY, "processors": [processors.top_k(50)]}, 24),
        (jb.sample, {"prng_key": KEY, "processors": [processors.top_p(0.9)]}, 34),
    ],
    ids=["4 beams", "16 beams", "greedy", "sample", "top_k", "top_p"],
)
def test_a_step_takes_few_kernels_and_never_waits_for_the_host(search, keywords, most):
    step = step_of(search, **keywords)
    assert len(step.kernels) - 1 <= most
    assert not step.loops
