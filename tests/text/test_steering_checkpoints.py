"""Cases from the bug reports of other decoders, on real checkpoints."""

import functools
import json
import pathlib

import pytest

import jaxbeam as jb

pytestmark = pytest.mark.download

# What transformers 5.27's `generate` gives for distilgpt2, with `stop_strings` and 12 new tokens.
STOPS = json.loads((pathlib.Path(__file__).parents[1] / "data/stop_strings.json").read_text())


@pytest.fixture(scope="module")
def load():
    return functools.cache(functools.partial(jb.Pipeline.load, bake_weights=False))


@pytest.fixture
def gpt2(load):
    return load("distilbert/distilgpt2", max_new_tokens=12)


@pytest.fixture
def t5(load):
    return load("google-t5/t5-small", task_prefix="translate English to German: ")


@pytest.fixture
def chat(load):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return load(name, chat=True, strategy="greedy", max_new_tokens=24)


def test_stop_strings_give_transformers_tokens(gpt2):
    for case in STOPS:
        beams = case["num_beams"]
        how = {"num_beams": beams, "num_decodes": beams} if beams > 1 else {"strategy": "greedy"}
        (found,) = gpt2(case["prompt"], stop=case["stop"], **how)
        assert [x.tokens for x in found] == case["tokens"]
        for x in found:
            assert x.text.endswith(tuple(case["stop"])) == (x.status == jb.Status.STOP_SEQUENCE)


def test_a_suppressed_word_does_not_come_back_in_other_tokens(chat):
    text = chat("Who wrote Hamlet?", suppress=["Shakespeare"])[0][0].text
    assert "Hamlet" in text
    assert "Shakespeare" not in text


def test_bounds_of_a_schema_hold(chat):
    rating = {"type": "integer", "minimum": 1, "maximum": 5}
    schema = {"type": "object", "required": ["rating"], "properties": {"rating": rating}}
    text = chat("Extract as JSON: I rate it 87 out of 100.", json_schema=schema)[0][0].text
    assert json.loads(text)["rating"] in range(1, 6)


def test_what_t5_cannot_spell_is_refused(t5):
    with pytest.raises(ValueError, match=r"choices: .* cannot spell '<'"):
        t5("It is under fifty.", choices=["<50", ">50"])
    with pytest.raises(ValueError, match=r"require: .* cannot spell 'ã'"):
        t5("He lives in Sao Paulo.", require=["São Paulo"])


def test_a_required_word_that_does_not_fit_gives_a_short_output(t5):
    best = t5("The house is wonderful.", require=["Überweisung"])[0][0]
    assert "Überweisung" in best.text
    assert len(best.tokens) < 20
    assert (
        t5("The house is wonderful.", require=["Gebäude"])[0][0].text
        == "Das Gebäude ist wunderbar."
    )


def test_patterns_hold_in_any_script(gpt2):
    (found,) = gpt2("Cities: Łódź, Łódź, Łódź, Łódź,", regex=" (Łódź|Oslo)", num_decodes=4)
    assert [x.text for x in found] in ([" Łódź"], [" Łódź", " Oslo"])
    assert gpt2("City:", regex="東京", num_decodes=4)[0][0].text == "東京"
    year = gpt2("Year:", regex=r"^\d{4}$", num_decodes=4)[0][0].text
    assert len(year) == 4
    assert year.isdecimal()


def test_white_space_at_the_end_of_a_prompt_spoils_nothing(gpt2):
    prompts = ["Review: I loved it.\nSentiment: ", "Review: I loved it.\nSentiment:"]
    spaced, bare = (
        gpt2(x, choices=["positive", "negative"], strategy="greedy")[0] for x in prompts
    )
    assert spaced == bare
    assert spaced[0].text == "positive"
    assert gpt2("Title:\n", forced_prefix="Dear", strategy="greedy")[0][0].text.startswith("Dear")


def test_a_healed_prompt_goes_on_as_one_token(gpt2):
    best = gpt2("The link is http:", heal_prompt=True, strategy="greedy")[0][0]
    assert best.text.startswith("//www")


def test_a_streamed_choice_loses_no_character(gpt2):
    assert "".join(gpt2.stream("The city is", choices=["Łódź"], strategy="greedy")) == "Łódź"
