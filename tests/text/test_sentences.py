import pathlib
import random

import pytest

import jaxbeam as jb
from jaxbeam.text import layers, sentences
from jaxbeam.text.hypotheses import Hypothesis
from tests.text.samples import PARAGRAPH

TEXT = "One. Two!\nThree?"


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return jb.Pipeline.load(checkpoint("t5"), max_new_tokens=12, split_sentences=True)


def test_splitting_loses_no_character():
    assert sentences.split("1. Ask Mr. Li.  Go... 2.\n今日は。明日も。", None) == (
        ["1. Ask Mr. Li.", "Go... 2.", "今日は。", "明日も。"],
        ["", "  ", "\n", "", ""],
    )
    assert sentences.split("7\n list\r\napples\n\n***\n\nBye. \n42\n", None) == (
        ["list", "apples", "Bye."],
        ["7\n ", "\r\n", "\n\n***\n\n", " \n42\n"],
    )
    rng, words = random.Random(0), ["Ab", "c", ".", "?", " ", " ", "\n", '"', "(", "。", "😀", "3"]
    for _ in range(500):
        text = "".join(rng.choices(words, k=20))
        pieces, gaps = sentences.split(text, rng.choice(["de_DE", "jpn_Jpan", None]))
        assert "".join(map(str.__add__, gaps, [*pieces, ""])).strip() == text.strip()


def test_constraints_hold_across_sentences():
    def joined(**settings):
        lists = [["A.", "B."], ["C."], ["今。"], ["D."]]
        outputs = [[Hypothesis(x, [], -1.0, jb.Status.EOS) for x in own] for own in lists]
        return [
            x.text
            for x in sentences.join(outputs, ["", "\n", "", "", ""], layers.resolve(settings))
        ]

    assert joined() == ["A.\nC. 今。D.", "B.\nC. 今。D."]
    assert joined(suppress=["A.\nC"]) == ["B.\nC. 今。D."]
    assert joined(stop=["\n"]) == ["A.\n", "B.\n"]
    assert joined(stop=["\n"], require=["D"]) == []


@pytest.mark.slow
def test_the_nth_hypothesis_joins_each_sentences_nth(pipe):
    (whole,), apart = pipe(TEXT), pipe(TEXT.split())
    for x, a, b, c in zip(whole, *apart, strict=True):
        assert (x.text, x.tokens) == (
            f"{a.text} {b.text}\n{c.text}",
            a.tokens + b.tokens + c.tokens,
        )
        assert x.score == pytest.approx(a.score + b.score + c.score)
    assert "".join(pipe.stream(TEXT)) == whole[0].text


@pytest.mark.slow
def test_what_is_demanded_comes_once(pipe):
    best = pipe(TEXT, forced_prefix="Hi", require=["qx"])[0][0].text
    assert (best[:2], best.count("Hi"), best.count("qx")) == ("Hi", 1, 1)
    assert list(pipe.stream(TEXT, choices=["a"])) == ["a"]


@pytest.mark.slow
def test_lines_without_letters_are_copied(pipe):
    text, alone = "***\nHi\n\n42", pipe("Hi")[0][0].text
    assert pipe(text)[0][0].text == "".join(pipe.stream(text)) == f"***\n{alone}\n\n42"


def test_what_only_looks_blank_is_blank(pipe):
    assert [own[0].text for own in pipe(["\u200b", "\ufeff ", "\x1a"])] == [""] * 3
    with pytest.raises(ValueError, match=r"texts\[0\] holds .* no character"):
        pipe("Bad \ud83d half.")


def test_what_cannot_be_split_is_refused(pipe):
    with pytest.raises(ValueError, match="several sentences"):
        pipe.search(TEXT)
    with pytest.raises(ValueError, match="forced_prefix cannot hold more than one"):
        pipe(TEXT, forced_prefix="Eins. Zwei")


@pytest.mark.download
def test_the_translate_preset_keeps_every_sentence():
    pipe = jb.Pipeline.load(config=pathlib.Path(__file__).parents[2] / "configs/translate.toml")
    translated, _ = sentences.split(pipe(PARAGRAPH)[0][0].text, "de")
    words = ["Montag", "März", "Fischer", "Zeitplan", "Ministerium", "Protest", "Mai"]
    assert all(word in sentence for word, sentence in zip(words, translated, strict=True))
    assert pipe("Open the door.", stop="xyz")[0][0].text == "<unk>ffnen Sie die Tür."
    (best,) = pipe("This is my car. The house is big.", suppress=". Das", num_decodes=1)[0]
    assert best.text.startswith("Das ist mein Auto.")
    assert ". Das" not in best.text
    assert "groß" in best.text
