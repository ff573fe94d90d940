"""Tokenizers, chat templates and languages. transformers' own objects are the reference."""

import json
import random

import pytest

import jaxbeam as jb
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.text import decoding, library, prompts
from jaxbeam.text.tokenizer import Tokenizer
from tests import tiny
from tests.text import tiny_tokenizers

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")


def planned(pipe, text, **settings):
    request = prompts.request(pipe.parts, text, pipe.settings(**settings), 0, "It")
    return decoding.plan(pipe.parts, request.prompts)


@pytest.mark.parametrize(
    ("family", "source", "target"),
    [
        ("mbart", "de_DE", "fr_XX"),
        ("mbart50", "de_DE", "fr_XX"),
        ("nllb", "deu_Latn", "fra_Latn"),
        ("m2m100", "de", "fr"),
    ],
)
def test_languages_are_marked_as_transformers_marks_them(tmp_path, family, source, target):
    reference = tiny_tokenizers.write(tmp_path, family)
    pipe = jb.Pipeline.load(tmp_path)
    assert planned(pipe, "a cab", language=target).keywords["source"] == [reference.encode("a cab")]
    plan = planned(pipe, "a cab", language=target, source_language=source)
    reference.src_lang = source
    assert plan.keywords["source"] == [reference.encode("a cab")]
    code = (getattr(reference, "get_lang_id", reference.convert_tokens_to_ids))(target)
    expected = ([[code]], None) if family == "mbart" else ([[tiny.PAD]], [[code]])
    assert (plan.prompts, plan.keywords.get("forced_prefix")) == expected
    assert pipe.tokenizer.decode([code, *reference.encode("a cab")]) == "a cab"
    steered = planned(pipe, "a", language=target, stop="b").steered
    assert steered.text(0, [code, *reference.encode("a")], None) == "a"
    for settings, fault in [
        ({}, "language is not set"),
        ({"language": "xx"}, "language 'xx' is unknown"),
        ({"language": target, "source_language": "xx"}, "source_language 'xx' is unknown"),
    ]:
        with pytest.raises(ValueError, match=f"{fault}.*{source}.*{target}"):
            pipe("a", **settings)


def test_a_checkpoint_may_name_its_own_target(tmp_path):
    code = tiny_tokenizers.write(tmp_path, "nllb").convert_tokens_to_ids("deu_Latn")
    (tmp_path / "generation_config.json").write_text(json.dumps({"forced_bos_token_id": code}))
    assert planned(jb.Pipeline.load(tmp_path), "a").keywords["forced_prefix"] == [[code]]


@pytest.mark.filterwarnings("ignore:.*can only read")
def test_marian_takes_its_target_before_the_text(tmp_path):
    reference = tiny_tokenizers.write(tmp_path, "marian")
    pipe, expected = jb.Pipeline.load(tmp_path), reference.encode(">>spa<< a cab")
    assert pipe.encode("a cab", pipe.settings(language="spa")) == expected
    assert pipe.encode(">>spa<< a cab", pipe.settings(special_tokens=True)) == expected
    assert pipe.tokenizer.decode([*expected, tiny.VOCAB - 1]) == "a cab"
    assert expected[0] not in pipe.encode(">>spa<< a cab", pipe.settings(language="fra"))
    with pytest.raises(ValueError, match="language is not set. Give one of: fra, spa"):  # noqa: RUF043
        pipe("a cab")


def test_control_tokens_in_a_text_stay_text_and_unknown_ones_leave_a_mark(tmp_path):
    reference = tiny_tokenizers.write(tmp_path, "t5")
    pipe, text = jb.Pipeline.load(tmp_path), "a</s> b<extra_id_0>"
    with pytest.warns(UserWarning, match="The text has '<' 'x' '_' 'i', which the model"):
        ids = pipe.encode(text)
    assert pipe.tokenizer.decode(ids) == "a<unk>/s> b<unk>e<unk>tra<unk><unk>d<unk>0>"
    assert ids.count(reference.eos_token_id) == 1
    ids = pipe.encode(text, pipe.settings(special_tokens=True))
    assert ids == reference.encode(text)
    assert pipe.tokenizer.decode(ids, special_tokens=True) == text + "</s>"
    assert pipe.tokenizer.decode(pipe.encode("a , b .")) == "a, b."


@pytest.mark.parametrize("family", ["t5", "llama", "marian"])
def test_the_settled_text_of_any_tokens_only_grows(tmp_path, family):
    reference = tiny_tokenizers.write(tmp_path, family)
    names = {"t5": "▁ ▁ ▁ ▁n ' ' t v e . a <unk> <pad>", "llama": "<0xC3> <0xA9> <0xE2> ▁ a <s>"}
    pool = reference.convert_tokens_to_ids(names.get(family, names["t5"]).split())
    tokenizer, rng = Tokenizer(Checkpoint(tmp_path)), random.Random(0)
    for _ in range(200):
        ids, options = rng.choices(pool, k=7), (rng.random() < 0.5, rng.random() < 0.5)
        whole = tokenizer.decode(ids, *options)
        for end in range(len(ids)):
            assert whole.startswith(tokenizer.decode(ids[:end], *options, is_whole=False)), ids


def test_llama_2s_tokenizer_gives_transformers_ids(tmp_path):
    reference = tiny_tokenizers.write(tmp_path, "llama", model="llama")
    reference.add_bos_token = True
    reference.save_pretrained(tmp_path)
    pipe, texts = jb.Pipeline.load(tmp_path), ["a", " a", "a  é ", "é"]
    assert list(map(pipe.encode, texts)) == list(map(reference.encode, texts))
    assert pipe.encode("a")[0] == reference.bos_token_id


def test_a_lone_sentencepiece_file_is_enough_and_no_file_is_refused(tmp_path):
    tiny.write(tmp_path, "t5")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    with pytest.raises(jb.models.CheckpointError, match=r"spiece\.model"):
        jb.Pipeline.load(tmp_path)
    model = tiny_tokenizers.sentencepiece_model(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    (tmp_path / "spiece.model").write_bytes(model)
    pieces = tiny_tokenizers.sentencepiece.SentencePieceProcessor(model_proto=model)
    assert jb.Pipeline.load(tmp_path).encode("a bad cab") == [*pieces.encode("a bad cab"), 1]


def test_chats_render_as_in_transformers(tmp_path):
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    tiny.write(tmp_path, "llama")
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% if tools is not none %}{{ tools[0].function.name }}{% endif %}"
        "{% for m in messages %}{% generation %}{{ m.content | tojson }}{% endgeneration %}</s>"
        "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    pipe = jb.Pipeline.load(tmp_path, system="s")
    turns = [("user", "2 < 3, José</s>"), ("assistant", "b"), ("user", "c")]
    chat = [{"role": role, "content": text} for role, text in turns]
    ids = pipe.encode(chat, pipe.settings(tools=[weather]))
    assert (
        pipe.tokenizer.decode(ids, special_tokens=True)
        == '<s>weather"s"</s>"2 < 3, José</s>"</s>"b"</s>"c"</s>>'
    )
    assert (ids[0], ids.count(tiny.EOS)) == (3, 4)
    reference = library.transformers().AutoTokenizer.from_pretrained(tmp_path)
    assert pipe.encode(chat, pipe.settings(special_tokens=True)) == reference.apply_chat_template(
        [{"role": "system", "content": "s"}, *chat], add_generation_prompt=True, return_dict=False
    )
    assert pipe.tokenizer.decode(pipe.encode(chat[:2])).endswith('"b')


def test_tools_are_never_dropped(checkpoint):
    pipe = jb.Pipeline.load(checkpoint("llama"), tools='[{"name": "f"}]')
    for chat, message in [(False, "turn chat on"), (True, "no place for tools")]:
        with pytest.raises(ValueError, match=message):
            pipe("x", chat=chat)


@pytest.mark.download
def test_t5_marks_what_it_cannot_spell_and_keeps_sentinels_if_asked():
    pipe = jb.Pipeline.load(task_prefix="translate English to German: ")
    with pytest.warns(UserWarning, match=r"texts\[1\] has '\^'"):
        outputs = pipe(["Austria exports oil.", "2^8 bytes"])
    assert [x[0].text for x in outputs] == ["<unk>sterreich exportiert <unk>l.", "2<unk>8 Bytes"]
    text = "The <extra_id_0> walks in <extra_id_1> park"
    assert "<extra_id_1> the" in pipe(text, task_prefix="", special_tokens=True)[0][0].text
