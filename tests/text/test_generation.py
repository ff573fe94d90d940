"""Generation configs, against what transformers made of them in record.py."""

import json
import pathlib

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.text import generation
from tests import tiny
from tests.text.samples import ARTICLES, TEXTS, logits

ROOT = pathlib.Path(__file__).parents[2]
RECORDED = json.loads((ROOT / "tests/data/generation.json").read_text())


def read(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return generation.read(Checkpoint(folder))


@pytest.mark.parametrize(
    ("name", "filename"),
    [
        ("t5, 3 beams", "config.json"),
        pytest.param("t5, 1 beams", "generation_config.json", marks=pytest.mark.slow),
        pytest.param("gpt2, 3 beams", "generation_config.json", marks=pytest.mark.slow),
    ],
)
def test_fields_give_transformers_tokens(tmp_path, name, filename):
    case = RECORDED["configs"][name]
    tiny.write(tmp_path, case["model"], **case["fields"] if filename == "config.json" else {})
    if filename != "config.json":
        read(tmp_path, **case["fields"], eos_token_id=tiny.EOS, decoder_start_token_id=tiny.PAD)
    assert [x[0].tokens for x in jb.Pipeline.load(tmp_path)(TEXTS)] == case["tokens"]


@pytest.mark.slow
def test_a_forced_eos_overrides_the_least_length_and_hides_no_cut(tmp_path):
    fields = {"forced_eos_token_id": tiny.EOS, "forced_bos_token_id": 3, "min_length": 50}
    pipe = jb.Pipeline.load(tiny.write(tmp_path, "t5", **fields), max_new_tokens=4)
    best = pipe("x")[0][0]
    assert (best.tokens[::3], best.status) == ([3, tiny.EOS], jb.Status.LENGTH)
    assert [x.text for x in pipe("x", choices=["ab"])[0]] == ["ab"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_h", 0.4), ("typical_p", 0.4), ("epsilon_cutoff", 0.03), ("eta_cutoff", 0.03)],
)
def test_filters_keep_transformers_tokens(name, value):
    scores = jax.jit(lambda fn, x: fn(x, None))(getattr(jb.processors, name)(value), logits()[None])
    rows = np.asarray(scores[0])
    assert [np.flatnonzero(row > -np.inf).tolist() for row in rows] == RECORDED["kept"][name]
    np.testing.assert_array_equal(rows[rows > -np.inf], logits()[rows > -np.inf])


def test_sampling_is_from_50_tokens_unless_the_checkpoint_says_otherwise(tmp_path):
    assert read(tmp_path, do_sample=True).settings == {"strategy": "sample", "top_k": 50}
    assert read(tmp_path, do_sample=True, top_k=0, typical_p=0.5, num_beams=2).settings == {
        "strategy": "beam-sample",
        "top_k": 0,
        "typical_p": 0.5,
        "num_beams": 2,
    }
    assert read(tmp_path, temperature=0.6, guidance_scale=1.0).settings == {"strategy": "beam"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guidance_scale", 1.5),
        ("penalty_alpha", 0.6),
        ("dola_layers", "high"),
        ("force_words_ids", [[5]]),
        ("max_time", 3.0),
        ("token_healing", True),
        ("remove_invalid_values", True),
        ("watermarking_config", {"bias": 2.0}),
        ("cache_implementation", "quantized"),
        ("bad_words_ids", [5]),
    ],
)
def test_the_other_fields_are_refused_by_name(tmp_path, name, value):
    with pytest.raises(jb.models.CheckpointError, match=name):
        read(tmp_path, **{name: value})
    assert generation.read(Checkpoint(tmp_path), applies=False).settings == {}


def test_a_family_keeps_its_own_fields(tmp_path):
    own = {"lang_to_id": {"<|en|>": 5}, "forced_decoder_ids": [[1, None]], "is_multilingual": True}
    assert read(tmp_path, **own).fields == own


@pytest.mark.download
def test_bart_summarises_as_in_transformers():
    pipe = jb.Pipeline.load(config=ROOT / "configs/summarize-bart.toml")
    assert [x[0].tokens for x in pipe(ARTICLES)] == RECORDED["bart"]
