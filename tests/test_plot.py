import io

import pytest

import jaxbeam as jb
from tests.tables import by_step

HOSTILE = ["$\\nonsense$", "<script>", "a\nb", "end"]


def drawn(figure):
    figure.savefig(io.BytesIO(), format="svg")  # Math that does not parse would raise here.
    return figure.axes[0]


def test_the_tree_shows_kept_pruned_and_finished_branches():
    model = by_step([[0.6, 0.4, 0, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]], eos_id=3)
    result = jb.beam_search(
        model, [[0]], num_beams=2, num_decodes=1, max_new_tokens=4, return_tree=True
    )
    texts = drawn(jb.plot.search_tree(result, HOSTILE.__getitem__)).texts
    colours = {text.get_text(): text.get_bbox_patch().get_edgecolor() for text in texts}
    assert colours.keys() == {
        "start",
        "$\\nonsense$\n-0.51",
        "<script>\n-0.92",
        "a\\nb\n-0.62",
        "a\\nb\n-1.02",
        "end\n-0.62\nscore -0.21",
    }
    assert colours["start"] == colours["a\\nb\n-0.62"] != colours["a\\nb\n-1.02"]
    assert len(set(colours.values())) == 3
    assert len({text.get_position() for text in texts}) == len(texts)
    with pytest.raises(ValueError, match="return_tree"):
        jb.plot.search_tree(result.replace(tree=None))


def test_the_attention_map_has_a_cell_for_each_pair(tiny_model):
    result = jb.greedy(tiny_model("t5"), [[4, 5, 6], [7] * 9], max_new_tokens=5)
    axes = drawn(jb.plot.attention(result, [4, 5, 6], lambda token: HOSTILE[token % 4]))
    assert axes.images[0].get_array().shape == (5, 3)
    assert [label.get_text() for label in axes.get_xticklabels()] == [*HOSTILE[:2], "a\\nb"]
