import jax
import numpy as np

import jaxbeam as jb
from tests.tables import by_step

SAYS_5_6_EOS = np.eye(8)[[5, 6, 1]]


def test_a_result_prints_as_a_table_and_survives_tree_maps():
    result = jb.beam_search(by_step(SAYS_5_6_EOS, eos_id=1), [[2]], num_beams=2, max_new_tokens=4)
    assert repr(result).splitlines() == [
        "example  rank  score   status  tokens",
        "0        0     0.0000  eos     [5, 6, 1]",
        "0        1     -inf    empty   []",
    ]
    assert result._repr_html_().count("<tr>") == 3
    assert "(1, 2, 4)" in repr(jax.tree.map(np.shape, result))


def test_results_without_the_eos_or_the_prefix():
    model = by_step(SAYS_5_6_EOS, eos_id=1)
    result = jb.greedy(
        model,
        [[2], [2]],
        max_new_tokens=4,
        forced_prefix=[[3], []],
        return_eos=False,
        return_prefix=False,
        pad_id=7,
    )
    assert result.tokens[:, 0].tolist() == [[6, 7, 7, 7], [5, 6, 7, 7]]
    assert result.lengths[:, 0].tolist() == [1, 2]
