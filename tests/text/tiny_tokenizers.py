"""Gives a tiny checkpoint the tokenizer of a real family, with a vocabulary of a few letters."""

import functools
import io
import json

import sentencepiece

from jaxbeam.text import library
from tests import tiny

LETTERS = "abcdenrtv.,'/>s0"
PIECES = ["▁", *LETTERS, "▁a", "▁b", "▁n"]
FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


@functools.cache
def sentencepiece_model(**options):
    model, lines = io.BytesIO(), iter(["a bad cab. never, den't /s>0"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=model,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _from_files(folder, names):
    (folder / "pieces").write_bytes(sentencepiece_model())
    (folder / "ids").write_text(json.dumps({name: i for i, name in enumerate(names)}))
    return str(folder / "pieces"), str(folder / "ids")


def _make(family, folder):
    hf = library.transformers()
    scored = [(name, -1.0) for name in FAIRSEQ + PIECES]
    if family == "t5":
        names = ["<pad>", "</s>", "<unk>", *PIECES, "<extra_id_0>"]
        vocab = [(name, -1.0) for name in names]
        return hf.T5Tokenizer(vocab=vocab, extra_ids=1, clean_up_tokenization_spaces=True)
    if family == "llama":
        names = ["<unk>", "<s>", "</s>", "▁", "a", *(f"<0x{x:02X}>" for x in range(128, 256))]
        return hf.LlamaTokenizer(vocab={name: i for i, name in enumerate(names)}, merges=[])
    if family == "nllb":
        vocab = {name: i for i, name in enumerate(FAIRSEQ + PIECES)}
        return hf.NllbTokenizer(
            vocab, [], extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"]
        )
    if family == "m2m100":
        pieces, ids = _from_files(folder, FAIRSEQ + PIECES)
        return hf.M2M100Tokenizer(ids, pieces)
    if family == "marian":
        pieces, ids = _from_files(folder, [*FAIRSEQ, *PIECES, ">>fra<<", ">>spa<<"])
        return hf.MarianTokenizer(pieces, pieces, ids)
    return {"mbart": hf.MBartTokenizer, "mbart50": hf.MBart50Tokenizer}[family](vocab=scored)


def write(folder, family, model="t5", **changes):
    """Writes a checkpoint with the tokenizer of `family`, and returns that tokenizer."""
    tiny.write(folder, model, **changes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    tokenizer = _make(family, folder)
    tokenizer.save_pretrained(folder)
    return tokenizer
