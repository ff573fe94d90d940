import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.models import transformer
from tests.tables import assert_same

IDS = np.random.default_rng(0).integers(4, 260, 400).tolist()


@pytest.fixture
def tokens_read(monkeypatch):
    """How many prompt tokens the model's layers go through, in programs traced from now on."""
    sizes, decode = [], transformer.decode

    def counting(stack, tokens, *rest):
        if tokens.shape[1] > 1:
            jax.debug.callback(lambda _: sizes.append(tokens.size), tokens)
        return decode(stack, tokens, *rest)

    monkeypatch.setattr(transformer, "decode", counting)
    return sizes


def test_a_later_prompt_is_read_from_where_it_parts(tiny_model, tokens_read, compiled):
    model, cache = tiny_model("llama", attention_window=150), jb.PromptCache(2)

    def search(prompt, cache):
        tokens_read.clear()
        result = jb.beam_search(model, [prompt], max_new_tokens=5, prompt_cache=cache)
        jax.effects_barrier()
        return result, sum(tokens_read)

    assert search(IDS[:200], cache)[1] == 256
    compiled.clear()
    other = [*IDS[:130], *IDS[:100]]
    for prompt, read in [(IDS[:300], 128), (other, 128), (IDS, 192), (IDS, 64), (IDS[:128], 64)]:
        result, count = search(prompt, cache)
        assert count == read
        assert_same(result, search(prompt, jb.PromptCache())[0], 0)
    assert search(other, cache)[1] == 128  # Only two are kept.
    assert compiled == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "t5"])
def test_results_are_those_without_it(tiny_model, name):
    model, cache = tiny_model(name), jb.PromptCache()
    stranger = jax.tree.map(lambda x: 2 * x, model)
    for weights, prompts in [
        (model, [IDS[:70], IDS[9:40]]),
        (model, [IDS[9:30], IDS[:99]]),
        (stranger, [IDS[:99]]),
    ]:
        with_it = jb.greedy(weights, prompts, max_new_tokens=4, prompt_cache=cache)
        assert_same(with_it, jb.greedy(weights, prompts, max_new_tokens=4), 1e-4)
    assert cache.reused_tokens == (0 if name == "t5" else 70 + 21)


@pytest.mark.slow
def test_a_chat_remembers_its_earlier_turns(checkpoint):
    pipe = jb.Pipeline.load(checkpoint("llama"), max_new_tokens=5)
    chat = [{"role": "user", "content": "Tell me a story. " * 9}]
    chat.append({"role": "assistant", "content": pipe(chat)[0][0].text})
    pipe([*chat, {"role": "user", "content": "Go on."}])
    assert pipe.parts.prompt_cache.reused_tokens > len(chat[0]["content"])  # a token for each byte
