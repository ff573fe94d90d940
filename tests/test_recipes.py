"""The manual's recipes, on tiny copies of the real models whose packages are installed."""

import re

import pytest

import jaxbeam as jb
from benchmarks import recipes

PROMPTS = [[2, 30, 4, 55, 2, 9, 6], [2], [2, 7, 4]]
NEEDS = {"deepmind_gemma": "gemma", "flax_gemma": "transformer_cfg", "bonsai_qwen3": "bonsai"}


@pytest.mark.slow
@pytest.mark.parametrize("name", recipes.BUILDERS)
def test_a_recipe_gives_the_models_own_forward_pass(name):
    if name in ("gpt2", "t5", "whisper"):
        pytest.importorskip("transformers.modeling_flax_utils")
    else:
        pytest.importorskip(NEEDS.get(name, name))
    adapted = recipes.BUILDERS[name](tiny=True)
    source = adapted.source(PROMPTS)
    result = jb.beam_search(adapted.model, PROMPTS, source=source, num_beams=3, max_new_tokens=6)
    assert recipes.largest_error(adapted, PROMPTS, source, result) < 1e-4


def test_no_recipe_is_longer_than_six_lines():
    titles = re.findall("^### (.*)", recipes.PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(titles) == len(recipes.BUILDERS)
    assert max(len(re.findall(".+", recipes.recipe(title))) for title in titles) <= 6
