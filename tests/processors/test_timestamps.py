import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb

EOS, FIRST, VOCAB = 5, 8, 30
TABLE = np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)
TABLE[:, :EOS] += 1.5
MODEL = jb.from_closure(lambda ids, cache: (jnp.asarray(TABLE)[ids[:, 0]], cache), {}, eos_id=EOS)


def allowed_after(tokens, logits):
    """The rules, one hypothesis at a time."""
    times, allowed = [x for x in tokens if x >= FIRST], set(range(VOCAB)) - {FIRST - 1}
    every_time = set(range(FIRST, VOCAB))
    if not tokens:
        allowed = set(range(FIRST, FIRST + 4))
    elif tokens[-1] < FIRST:
        allowed -= set(range(FIRST, times[-1] + 1))
    elif len(tokens) == 1 or tokens[-2] >= FIRST:
        allowed -= every_time
    else:
        allowed -= {*range(EOS), *range(FIRST, times[-1])}
    chance = np.exp(logits)
    best_other = max((chance[x] for x in allowed - every_time), default=0)
    is_due = sum(chance[x] for x in allowed & every_time) > best_other
    return allowed & every_time if is_due else allowed


@pytest.mark.parametrize("search", ["sample", "beam_search"])
def test_each_token_follows_whispers_rules(search):
    keywords = {"sample": {"prng_key": jax.random.key(0), "num_decodes": 8}}.get(search, {})
    rules = jb.processors.timestamps(FIRST, latest_start=3)
    prompts = [[FIRST + 9, x] for x in (0, 1, 2, 20)]  # A time in the prompt counts for nothing.
    result = getattr(jb, search)(MODEL, prompts, max_new_tokens=12, processors=[rules], **keywords)
    closed = 0
    for prompt, outputs, scores in zip(
        prompts, result.to_lists(), result.token_log_probs, strict=True
    ):
        for tokens, log_probs in zip(outputs, scores, strict=True):
            for step, token in enumerate(tokens):
                logits = TABLE[[*prompt, *tokens][step + 1]]
                allowed = allowed_after(tokens[:step], logits)
                assert token in allowed
                among = list(allowed if search == "sample" else range(VOCAB))
                expected = logits[token] - np.log(np.exp(logits[among]).sum())
                assert log_probs[step] == pytest.approx(expected, abs=1e-5)
                closed += step > 0 and token >= FIRST
    assert closed > 10
