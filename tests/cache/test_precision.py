import re

import jax
import numpy as np
import pytest

import jaxbeam as jb


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_float32_products_are_exact_unless_a_faster_precision_is_chosen(tiny_model, platform):
    model, ids = jax.tree.map(np.float32, tiny_model("llama")), np.int32([[2, 3]])

    def precisions(chosen):
        with jax.default_matmul_precision(chosen):
            lowered = jax.jit(jb.score).trace(model, ids, ids).lower(lowering_platforms=(platform,))
        return set(re.findall(r"dot_general.*precision = \[(\w+)", lowered.as_text()))

    assert precisions(None) == {"HIGHEST"}
    assert precisions("tensorfloat32") == {"HIGH"}
    assert precisions("bfloat16") == {"DEFAULT"}
