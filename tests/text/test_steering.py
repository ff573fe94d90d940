"""Each promise, checked on the text of a random model's outputs, for each kind of tokenizer."""

import functools
import io
import json
import random
import re

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers, trainers

import jaxbeam as jb
from jaxbeam.text import steering

SIZE, LIMIT = 400, 24
TEXT = 'the cat sat on a mat. that hat, "tan" (ant); été Łódź 東京 {"n": [10, 25]}.'
WORDS = TEXT.split()
CORPUS = [" ".join(random.Random(line).choices(WORDS, k=8)) for line in range(60)]
CONTROLS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
EOS = 1


def byte_level():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet, controls = pre_tokenizers.ByteLevel.alphabet(), list(CONTROLS.values())
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 8, initial_alphabet=alphabet, special_tokens=controls, show_progress=False
    )
    inner.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **CONTROLS)


def trained_pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=SIZE - 8, model_type="bpe",
        hard_vocab_limit=False, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2, **options,
    )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), [(pieces.id_to_piece(x), -1.0) for x in range(len(pieces))]


def with_byte_fallback():
    pieces = trained_pieces(byte_fallback=True)[1]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **CONTROLS)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    folder, (model, pieces) = tmp_path_factory.mktemp("marian"), trained_pieces()
    (folder / "target").write_bytes(model)
    (folder / "source").write_bytes(trained_pieces(max_sentencepiece_length=1)[0])
    (folder / "ids").write_text(json.dumps({name: i for i, (name, _) in enumerate(pieces)}))
    made = {
        "byte-level": byte_level(),
        "fallback": with_byte_fallback(),
        "t5": transformers.T5Tokenizer(vocab=pieces, extra_ids=2),
        "marian": transformers.MarianTokenizer(
            *(str(folder / x) for x in ("source", "target", "ids"))
        ),
    }
    return {name: steering.Vocabulary(tokenizer, SIZE) for name, tokenizer in made.items()}


@pytest.fixture(params=["byte-level", "fallback", "t5", "marian"])
def vocabulary(request, vocabularies):
    return vocabularies[request.param]


def by_step(table, tokens, lengths):
    last = jnp.take_along_axis(tokens, lengths[:, None] - 1, axis=1)[:, 0]
    return table[(7 * last + lengths) % len(table)]


def model_of(table):
    return jb.from_function(jax.tree_util.Partial(by_step, jnp.float32(table)), eos_id=EOS)


@functools.cache
def random_model(seed):
    """It likes control tokens, which must not get through."""
    return model_of(
        2 * np.random.default_rng(seed).normal(size=(64, SIZE)) + 3 * (np.arange(SIZE) < 3)
    )


def run(
    vocabulary,
    search=jb.beam_search,
    prompts=("the cat",),
    continues=True,
    model=None,
    options=None,
    **asked,
):
    """Returns the text and status of every hypothesis, having checked what a stream would say."""
    tokenizer = vocabulary.tokenizer
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in prompts]
    steered = steering.steer(vocabulary, steering.Constraints(**asked), prompts, continues)
    options = {"max_new_tokens": LIMIT, **steered.keywords, **(options or {})}
    result = search(
        model or random_model(0), steered.prompts, processors=steered.processors, **options
    )
    plain, found = functools.partial(tokenizer.decode, skip_special_tokens=True), []
    for index, hypotheses in enumerate(result.to_lists()):
        assert hypotheses
        for ids, status in zip(hypotheses, np.asarray(result.status)[index], strict=False):
            text = steered.text(index, ids, plain)
            for end in range(len(ids) + 1):
                assert text.startswith(steered.settled_text(index, ids[:end], plain))
            found.append((text, jb.Status(status), steered.prompts[index] + ids))
    return found


def samples(model, prompts, **options):
    return jb.sample(model, prompts, prng_key=jax.random.key(0), num_decodes=8, **options)


SCHEMA = {"properties": {"n": {"type": "integer", "minimum": 1, "maximum": 5}}, "required": ["n"]}
PROMISES = [
    {"suppress": ["a", "t t", "é"]},
    {"regex": r"(Łódź|東京|[a-t]{2,5})(, [0-2]+)?\."},
    {"regex": "[act ]{9,}", "suppress": ["at", "  "]},
    {"regex": "[act .]+", "stop": [".", "ta"]},
    {"json_schema": SCHEMA},
    {"json_schema": SCHEMA, "forced_prefix": '{"n": '},
    {"forced_prefix": "the ca. été", "stop": [".", "a"], "suppress": ["s"]},
    {"require": ["東京", "cat sat"], "stop": ["a "], "suppress": ["m"]},
    {"choices": ["cat", "Łódź", " on", "that hat", "mat."], "suppress": ["th"]},
]


def check(text, status, asked):
    prefix = asked.get("forced_prefix", "")
    assert status in (jb.Status.EOS, jb.Status.LENGTH, jb.Status.STOP_SEQUENCE)
    assert text.startswith(prefix)
    assert "\ufffd" not in text
    assert text in asked.get("choices", [text])
    assert re.fullmatch(asked.get("regex", "(?s).*"), text)
    assert not any(x in text for x in asked.get("suppress", ()))
    assert all(x in text for x in asked.get("require", ()))
    if "json_schema" in asked:
        jsonschema.validate(json.loads(text), asked["json_schema"])
    stops, free = tuple(asked.get("stop", ())), text[len(prefix) :]
    assert not any(x in free[:-1] for x in stops)
    assert free.endswith(stops) == (status == jb.Status.STOP_SEQUENCE)


@pytest.mark.parametrize("search", [samples, pytest.param(jb.beam_search, marks=pytest.mark.slow)])
def test_every_promise_holds_on_the_text(vocabulary, search):
    prompts = ["the cat", "a hat, ", "that (", "été"]
    for seed, asked in enumerate(PROMISES):
        for continues in (True, False):
            for text, status, ids in run(
                vocabulary, search, prompts, continues, random_model(seed), **asked
            ):
                check(text, status, asked)
                # The tokenizer's own decoding is the judge of our bytes.
                whole = vocabulary.tokenizer.decode(
                    [x for x in ids if x != EOS], clean_up_tokenization_spaces=False
                )
                assert text.strip() in whole or status == jb.Status.STOP_SEQUENCE
                assert "<unk>" not in whole
                assert "<pad>" not in whole


def test_stop_strings_end_an_output_where_it_first_has_one(vocabulary):
    stops = ["at", ". ", "é", "t t"]
    free = run(vocabulary, samples, stop=["東京東京"])
    stopped = run(vocabulary, samples, stop=stops)
    for (whole, *_), (text, status, _) in zip(
        *(sorted(x, key=lambda x: x[2]) for x in (free, stopped)), strict=True
    ):
        ends = [whole.index(x) + len(x) for x in stops if x in whole]
        assert text == whole[: min(ends, default=None)]
        assert (status == jb.Status.STOP_SEQUENCE) == bool(ends)
    assert any(status == jb.Status.STOP_SEQUENCE for _, status, _ in stopped)


def test_a_plain_stream_takes_nothing_back(vocabulary, monkeypatch):
    tokenizer, rng = vocabulary.tokenizer, random.Random(0)
    monkeypatch.setattr(tokenizer, "clean_up_tokenization_spaces", True)
    steered = steering.steer(vocabulary, steering.Constraints(), [[3]], False)
    pool = [*tokenizer.encode("a n ' t . , 😀 ß", add_special_tokens=False), 0]
    plain = functools.partial(tokenizer.decode, skip_special_tokens=True)
    for ids in (rng.choices(pool, k=6) for _ in range(100)):
        assert steered.text(0, ids, plain) == plain(ids)
        assert all(plain(ids).startswith(steered.settled_text(0, ids[:n], plain)) for n in range(7))


def test_new_strings_or_none_compile_nothing(vocabularies, compiled):
    vocabulary = vocabularies["byte-level"]
    run(vocabulary, samples, stop=["a"])
    run(vocabulary, samples, regex="a+")
    compiled.clear()
    for asked in (
        {},
        {"stop": ["\n\n", "the end", "東"]},
        {"regex": r"\d{4}-[a-z]+", "stop": ["x"]},
    ):
        run(vocabulary, samples, **asked)
    assert not compiled


def test_a_prompt_that_ends_in_a_space_gives_what_it_would_without(vocabulary):
    bare, spaced = (
        run(vocabulary, samples, [x], choices=["cat", "Łódź"]) for x in ("a hat,", "a hat, ")
    )
    assert bare == spaced


def favouring(vocabulary, *texts):
    """Returns a model that gives the tokens with these bytes 9, 8, ... and all others 0."""
    logits = np.zeros((64, SIZE))
    for rank, text in enumerate(texts):
        logits[:, EOS if text is None else vocabulary.pieces.index(text.encode())] = 9 - rank
    return model_of(logits)


def test_the_model_finishes_a_prefix_or_a_healed_prompt(vocabularies):
    vocabulary = vocabularies["byte-level"]
    given = {"model": favouring(vocabulary, " ", "h", " the"), "options": {"max_new_tokens": 1}}
    assert run(vocabulary, jb.greedy, ["a t"], heal_prompt=True, **given)[0][0] == "he"
    given["options"] = {"max_new_tokens": 2}
    ((text, _, ids),) = run(vocabulary, jb.greedy, ["a"], forced_prefix="cat t", **given)
    assert (text, ids) == ("cat the", vocabulary.tokenizer.encode("a cat the"))


def test_a_required_word_follows_at_once_when_the_model_would_end(vocabularies):
    vocabulary = vocabularies["byte-level"]
    model = favouring(vocabulary, None, " the", " cat")
    assert run(vocabulary, jb.greedy, model=model, require=["mat"])[0][:2] == (
        " mat",
        jb.Status.EOS,
    )


def test_a_boost_goes_by_whole_words_and_not_by_their_spelling(vocabularies):
    vocabulary = vocabularies["byte-level"]
    settings = steering.Constraints(boost=["cat sat", "Łódź"], boost_bonus=2.0)
    (reward,) = steering.steer(
        vocabulary, settings, [[vocabulary.pieces.index(b"a")]], True
    ).processors
    reward = reward.replace(start=reward.start[0])

    def bonus(*pieces):
        ids = [*(vocabulary.pieces.index(x.encode()) for x in pieces), EOS]
        model = model_of(np.zeros((64, SIZE)))
        options = {"processors": [reward, jb.processors.choices([ids[:-1]])], "max_new_tokens": 16}
        total = jb.beam_search(model, [[3]], brevity_penalty=0, **options).scores[0, 0]
        return float(total) + len(ids) * np.log(SIZE)

    assert bonus(" cat", " sat") == pytest.approx(4, abs=1e-3)
    assert bonus(*" cat sat.") == pytest.approx(4, abs=1e-3)
    for spoiled in ([" cat", " sat", "s"], [*"cat", " sat"], [" cat", " "]):
        assert bonus(*spoiled) == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"rule": jb.rules.axlearn()},
        {"rule": jb.rules.in_beam()},
        {"num_groups": 2, "diversity_penalty": 1.0},
        {"min_new_tokens": 6},
    ],
    ids=["axlearn", "in_beam", "groups", "min_new_tokens"],
)
def test_promises_hold_under_other_rules(vocabularies, options):
    asked = {"require": ["mat"], "stop": ["t."], "regex": "[amt .]+"}
    for text, status, ids in run(vocabularies["byte-level"], options=options, **asked):
        check(text, status, asked)
        assert len(ids) - 2 > options.get("min_new_tokens", 0)


@pytest.mark.slow
def test_a_long_list_is_split_and_all_of_it_holds(vocabularies, monkeypatch):
    monkeypatch.setattr(steering.phrases, "_BYTES_PER_LOT", 2)
    asked = {"suppress": ["a", "e", "t", " "], "forced_prefix": "Łó", "stop": ["."]}
    for text, status, _ in run(vocabularies["fallback"], samples, **asked):
        check(text, status, asked)


@pytest.mark.slow
def test_control_tokens_are_text_only_when_asked(vocabularies):
    asked = {"regex": "<extra_id_0> cat", "continues": False}
    assert run(vocabularies["t5"], samples, special_tokens=True, **asked)[0][0] == asked["regex"]
    with pytest.raises(ValueError, match="cannot spell '<'"):
        run(vocabularies["t5"], samples, **asked)


@pytest.mark.slow
def test_whisper_may_put_a_space_first_and_times_in_free_text():
    inner = json.loads(byte_level().backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, inner["merges"]))
    tokenizer = transformers.WhisperTokenizer(inner["vocab"], merges, **CONTROLS)
    tokenizer.add_tokens(["<|notimestamps|>"], special_tokens=True)
    tokenizer.add_tokens(["<|0.00|>"])
    time, logits = len(tokenizer) - 1, np.zeros((64, SIZE))
    logits[:, time] = 3
    for asked in ({"choices": ["the cat"]}, {"regex": "the cat"}):
        vocabulary, model = steering.Vocabulary(tokenizer, SIZE), model_of(logits)
        found = run(vocabulary, samples, continues=False, model=model, **asked)
        assert {text for text, *_ in found} == {"the cat"}
        assert not any(time in ids for *_, ids in found)
        assert any(vocabulary.read(ids[2:]) == b" the cat" for *_, ids in found)
    found = run(vocabulary, samples, continues=False, model=model, suppress=["cat"])
    assert any(time in ids for *_, ids in found)


@pytest.mark.slow
def test_alternatives_branch_after_a_prefix_is_finished(vocabularies):
    vocabulary = vocabularies["byte-level"]
    given = {"model": favouring(vocabulary, " the", " cat", " sat"), "forced_prefix": "t"}
    found = run(
        vocabulary, jb.alternatives, options={"num_decodes": 3, "max_new_tokens": 2}, **given
    )
    assert [text for text, *_ in found] == ["the the", "the cat", "the sat"]


@pytest.mark.slow
def test_many_required_words(vocabularies):
    for words in (WORDS[:5], WORDS[:8]):
        for text, status, _ in run(vocabularies["byte-level"], require=words):
            check(text, status, {"require": words})


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        *(
            ({name: ["a < 5"]}, f"{name}: .* cannot spell '<'")
            for name in ("choices", "require", "stop", "boost", "suppress")
        ),
        ({"forced_prefix": "São"}, "forced_prefix: .* cannot spell 'S'"),
        ({"regex": "cat|<50"}, "regex: .* cannot spell '<'"),
        ({"regex": "[<>]"}, "regex: .* cannot spell '<'"),
        ({"regex": "a", "suppress": ["a"]}, "No text fits regex and suppress"),
        ({"choices": ["cat"], "forced_prefix": "m"}, "No text fits choices and forced_prefix"),
        ({"choices": ["a"], "regex": "a"}, "cannot be combined"),
        ({"regex": "a{99}"}, "regex has 99 tokens, more than max_new_tokens=24"),
        ({"stop": [""]}, "stop holds an empty string"),
        ({"heal_prompt": True, "continues": False}, "heal_prompt needs"),
    ],
)
def test_what_cannot_hold_is_refused_by_name(vocabularies, asked, message):
    with pytest.raises(ValueError, match=message):
        run(vocabularies["t5"], **asked)
