import json
import pathlib
import re

import pytest

import jaxbeam as jb
from jaxbeam.engine.batch import Batch
from jaxbeam.text import layers, plans
from tests import tiny

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return jb.Pipeline.load(checkpoint("t5"), max_new_tokens=12)


def test_texts_give_the_native_results_in_order_and_are_never_truncated(pipe):
    texts = ["a text of more than eight bytes", "é"]
    prompts = [[4 + byte for byte in text.encode()] for text in texts]
    result = jb.beam_search(pipe.model, prompts, max_new_tokens=12)
    outputs = pipe(texts)
    assert [[x.tokens for x in hypotheses] for hypotheses in outputs] == result.to_lists()
    assert [[x.score for x in hypotheses] for hypotheses in outputs] == result.scores.tolist()
    assert outputs[0][0].text == bytes(x - 4 for x in outputs[0][0].tokens if x >= 4).decode(
        errors="replace"
    )
    assert pipe([]) == []


def test_constraints_as_text(pipe):
    def texts(**keywords):
        return [x.text for x in pipe("x", **keywords)[0]]

    assert sorted(texts(choices=["yes", "nö"])) == ["nö", "yes"]
    for keywords, pattern in [
        ({"regex": "[a-c]{2}-[0-9]+"}, "[a-c]{2}-[0-9]+"),
        ({"json_schema": '{"enum": [12, "b"]}'}, '12|"b"'),
        ({"require": ["ab", "c"]}, r"(?s)(?=.*\bab\b)(?=.*\bc\b).*"),
        ({"forced_prefix": "Hi", "boost": "zz", "boost_bonus": 20, "stop": "zz"}, r"Hi\Wzz"),
    ]:
        assert re.fullmatch(pattern, texts(**keywords)[0])


def test_a_choice_continues_a_prompt_as_a_word(checkpoint):
    (best,) = jb.Pipeline.load(checkpoint("gpt2"))("It is", choices=["ok"], max_new_tokens=5)[0]
    assert (best.text, best.tokens) == ("ok", [*(4 + byte for byte in b" ok"), tiny.EOS])


def test_streamed_text_never_splits_a_character(pipe):
    assert list(pipe.stream("x", choices=["é€😀"])) == ["é", "€", "😀"]


@pytest.mark.parametrize("strategy", ["sample", "distinct", "beam-sample"])
def test_a_seed_repeats_samples(pipe, strategy):
    first, again, other = (
        pipe(["x", "x"], strategy=strategy, seed=seed, num_decodes=2) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] != first[1]


def test_objects_and_native_keywords_pass_through(pipe):
    assert pipe("x", rule=jb.rules.ctranslate2(2.0), num_decodes=8) == pipe(
        "x", rule="ctranslate2", patience=2, num_decodes=8
    )
    assert pipe.search("x", return_tree=True).tree is not None


def test_fusion(checkpoint):
    alone, fused = (
        jb.Pipeline.load(checkpoint(name), max_new_tokens=3, **more)
        for name, more in [("llama", {}), ("gpt2", {"fuse": checkpoint("llama"), "fuse_weight": 1})]
    )
    assert [x.tokens for x in fused("x")[0]] == [x.tokens for x in alone("x")[0]]


def test_a_chat_template_renders_in_a_sandbox(tmp_path):
    pipe = jb.Pipeline.load(tiny.write(tmp_path, "llama"), chat=True, system="s")
    ids = pipe.encode("{{ 1 + 1 }}")
    assert (pipe.tokenizer.decode(ids), ids.count(tiny.EOS)) == (
        "[system]s[user]{{ 1 + 1 }}[model]",
        2,
    )
    for template, message in [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "failed"),
    ]:
        (tmp_path / "chat_template.jinja").write_text(template)
        with pytest.raises(jb.models.CheckpointError, match=message):
            jb.Pipeline.load(tmp_path, chat=True).encode("x")


def test_settings_are_layered(tmp_path):
    folder, config = tiny.write(tmp_path / "model", "gpt2"), tmp_path / "settings.toml"
    fields = {
        "do_sample": True,
        "temperature": 0.5,
        "top_k": 0,
        "no_repeat_ngram_size": 3,
        "max_new_tokens": 9,
    }
    (folder / "generation_config.json").write_text(json.dumps(fields))
    config.write_bytes(b"\xef\xbb\xbfmax-new-tokens = 7\r\ntop_p = 0.5")
    pipe = jb.Pipeline.load(folder, config=config, top_p=0.6)

    def chosen(**keywords):
        values = pipe.settings(**keywords)
        return [
            values[name]
            for name in (
                "strategy",
                "temperature",
                "top_k",
                "top_p",
                "no_repeat_ngram",
                "max_new_tokens",
            )
        ]

    own = jb.Pipeline.load(folder)
    assert [plans.limit(own.parts, own.settings(), n) for n in (1, 1020)] == [9, 4]
    assert chosen() == ["sample", 0.5, 0, 0.6, 3, 7]
    assert chosen(num_beams=2, max_new_tokens=5) == ["beam", None, None, None, 3, 5]


def test_a_seed_changes_no_strategy_and_a_constraint_is_never_dropped(checkpoint):
    pipe = jb.Pipeline.load(checkpoint("gpt2"), require=["xyz"], num_beams=3)
    for keywords in [{"seed": 0}, {"temperature": 0, "top_p": 0.5}]:
        values = pipe.settings(**keywords)
        assert (values["strategy"], values["num_beams"], values["require"]) == ("beam", 3, ["xyz"])
    values = pipe.settings(temperature=0.5)
    assert (values["strategy"], values["require"]) == ("sample", ["xyz"])
    assert "xyz" in pipe("x", strategy="greedy", max_new_tokens=8)[0][0].text
    assert layers.resolve({"require": ["x"], "strategy": "greedy"}, {})["strategy"] == "greedy"
    with pytest.raises(ValueError, match="7 phrases needs strategy 'beam'"):
        pipe("x", strategy="greedy", require=list("abcdefg"))


def test_zero_turns_sampling_or_a_filter_off(pipe):
    assert pipe.settings(temperature=0) == pipe.settings(strategy="greedy")
    assert pipe.settings(strategy="sample", temperature=0.0, top_k=5)["strategy"] == "greedy"
    sampling = {"strategy": "sample", "seed": 1, "num_decodes": 2}
    assert pipe(["x", "x"], top_k=0, **sampling) == pipe(["x", "x"], **sampling)


def test_the_default_limit_fits_the_context(checkpoint):
    pipe = jb.Pipeline.load(checkpoint("gpt2"))
    assert [plans.limit(pipe.parts, pipe.settings(), n) for n in (1, 801)] == [256, 223]
    assert len(pipe.encode("x" * 801)) == 801
    with pytest.raises(ValueError, match="1024 tokens, which leaves no room"):
        pipe("x" * 1024)


def test_a_revision_reaches_the_checkpoint(checkpoint):
    with pytest.raises(jb.models.CheckpointError, match="has no revision 'v2'"):
        jb.Pipeline.load(checkpoint("t5"), revision="v2")


def test_a_blank_text_gives_a_blank(pipe):
    outputs = pipe(["", "x", " \n"], task_prefix="a: ")
    assert [x[0].text for x in outputs] == ["", pipe("a: x")[0][0].text, ""]
    assert list(pipe.stream("", task_prefix="a: ")) == []
    assert pipe("", choices=["a"]) == [[]]


@pytest.mark.slow
def test_each_input_gets_what_its_own_settings_give_it_alone(pipe, monkeypatch):
    each = [{"max_new_tokens": 5}, None, {"min_new_tokens": 9}, {"top_k": 9, "seed": 3}]
    texts, batches, admit = ["a", "bb", "c", "d"], [], Batch.admit
    alone = [pipe(text, **own or {})[0] for text, own in zip(texts, each, strict=True)]
    monkeypatch.setattr(
        Batch, "admit", lambda batch, queue: batches.append(batch) or admit(batch, queue)
    )
    outputs = pipe(texts, each=each)
    assert [[x.tokens for x in own] for own in outputs] == [
        [x.tokens for x in own] for own in alone
    ]
    assert len(set(batches)) == 2


@pytest.mark.slow
def test_candidates_get_their_total_log_probability_in_the_order_given(pipe, checkpoint):
    def ids(text):
        return [4 + byte for byte in text.encode()]

    language_model = jb.Pipeline.load(checkpoint("gpt2"))
    for own, expected in [
        (pipe, [[*ids("yes"), tiny.EOS], [*ids("!"), tiny.EOS]]),
        (language_model, [ids(" yes"), ids("!")]),
    ]:
        scored, none = own.score(["So", "x"], [["yes", "!"], []])
        totals = jb.score(own.model, [ids("So")] * 2, expected).scores[:, 0].tolist()
        assert ([x.text for x in scored], none) == (["yes", "!"], [])
        assert [x.score for x in scored] == pytest.approx(totals)
    assert language_model.score("So ", ["yes"])[0][0].tokens == ids("yes")


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (None, {}, r"texts\[1\] must be a string"),
        ("x" * 513, {}, r"texts\[1\] has 513 tokens.*max_input_tokens"),
        ("x", {"num_beam": 2}, "Did you mean 'num_beams'"),
        ("x", {"num_beams": "2"}, "num_beams must be an integer"),
        ("x", {"num_beams": 2.5}, "num_beams must be an integer"),
        ("x", {"num_beams": 10**6}, "num_beams"),
        ("x", {"num_beams": 4096, "max_new_tokens": 64}, "num_beams² × max_new_tokens"),
        ("x", {"seed": 10**20}, "seed"),
        ("x", {"top_k": 10**20}, "top_k"),
        ("x", {"max_new_tokens": 10**6}, "max_new_tokens"),
        ("x", {"strategy": "greedy", "top_k": 3}, "top_k cannot be used with strategy 'greedy'"),
        ("x", {"patience": 2}, "patience goes with rule 'ctranslate2'"),
        ("x", {"choices": []}, "empty set"),
        ("x", {"choices": ["a"], "regex": "a"}, "cannot be combined"),
        ("x", {"dtype": "int8"}, "Pipeline.load"),
        ("x", {"do_sample": True}, "Did you mean 'strategy'"),
        ("x", {"beam_size": 2}, "Did you mean 'num_beams'"),
        ("x", {"num_return_sequences": 2}, "Did you mean 'num_decodes'"),
        ("x", {"target_prefix": "a"}, "Did you mean 'forced_prefix'"),
        ("x", {"language": "de"}, "no languages to choose from"),
        ("x", {"timestamps": True}, "timestamps is for speech"),
        ("x", {"each": [{}]}, "a dict for each of the 2 texts"),
        ("x", {"each": [{}, {"top_k": "1"}]}, r"each\[1\]: top_k must be an integer"),
        ("\ud800", {}, r"texts\[1\] holds .*no character"),
        ([{"content": "x"}], {}, r"texts\[1\] must be .* messages"),
    ],
)
def test_mistakes_are_named(pipe, text, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pipe(["fine", text], **keywords)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_preset_makes_a_valid_search(checkpoint, path):
    pipe = jb.Pipeline.load(checkpoint("t5"), config=path)
    assert (layers.read_config(path) | {"model": str(checkpoint("t5"))}).items() <= (
        pipe.settings().items()
    )
    assert pipe("x", max_new_tokens=3, min_new_tokens=0)[0]


@pytest.mark.download
def test_punctuation_stops_a_tokenizer_that_starts_every_text_with_a_space():
    best = jb.Pipeline.load()(
        "translate English to German: Hello. I am here.", stop=",", strategy="greedy"
    )[0][0]
    assert (best.text, best.status) == ("Hallo,", jb.Status.STOP_SEQUENCE)


def test_tables_show_text_as_text(pipe):
    (hypotheses,) = pipe("x", choices=["<script>\x1b\n"])
    assert repr(hypotheses).splitlines()[1].endswith(r"<script>\x1b\n")
    assert r"&lt;script&gt;\x1b\n</code>" in hypotheses._repr_html_()
