"""Records what transformers makes of generation configs. Run it where PyTorch is installed:

python -m tests.text.record
"""

import json
import pathlib
import tempfile

import torch
import transformers

from tests import tiny
from tests.text.samples import ARTICLES, TEXTS, logits

# Each field is added to those before it. A function picks its ids from the outputs so far.
FIELDS = {
    "max_length": 24,
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 3.0,
    "encoder_no_repeat_ngram_size": 2,
    "forced_bos_token_id": 3,
    "bad_words_ids": lambda rows: [[tiny.EOS], rows[0][2:4], rows[1][3:4]],
    "suppress_tokens": lambda rows: [rows[2][2], 9999],
    "sequence_bias": lambda rows: [[[tiny.EOS], 1.0], [[rows[0][1], 77], 9.0]],
    "forced_eos_token_id": tiny.EOS,
    "begin_suppress_tokens": lambda rows: [row[row[0] == 3] for row in rows[1:]],
    "exponential_decay_length_penalty": [6, 1.3],
    "min_length": 18,
    "renormalize_logits": True,
    "length_penalty": 2.0,
    "early_stopping": True,
}
FILTERS = {
    "top_h": transformers.TopHLogitsWarper(0.4),
    "typical_p": transformers.TypicalLogitsWarper(0.4),
    "epsilon_cutoff": transformers.EpsilonLogitsWarper(0.03),
    "eta_cutoff": transformers.EtaLogitsWarper(0.03),
}


def generate(source, prompts):
    seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, rows = kind.from_pretrained(source, dtype=torch.float32), []
    for ids in map(torch.tensor, prompts):
        output = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]))
        rows.append(output[0, 1 if seq2seq else len(ids) :].tolist())
    return rows


def stages(name, num_beams):
    """Yields the config and its outputs after each field."""
    prompts = [[4 + byte for byte in text.encode()] for text in TEXTS]
    fields, rows = {"num_beams": num_beams}, None
    for field, value in FIELDS.items():
        fields = fields | {field: value(rows) if callable(value) else value}
        with tempfile.TemporaryDirectory() as folder:
            rows = generate(tiny.write(pathlib.Path(folder), name, **fields), prompts)
        yield {"model": name, "fields": fields, "tokens": rows}


def main():
    bart = "facebook/bart-large-cnn"
    articles = transformers.AutoTokenizer.from_pretrained(bart)(ARTICLES).input_ids
    cases = {
        f"{name}, {beams} beams": list(stages(name, beams))[-1]
        for name, beams in [("t5", 3), ("t5", 1), ("gpt2", 3)]
    }
    kept = {
        name: [row.isfinite().nonzero()[:, 0].tolist() for row in fn(None, torch.tensor(logits()))]
        for name, fn in FILTERS.items()
    }
    source = f"transformers {transformers.__version__}"
    recorded = {"source": source, "configs": cases, "kept": kept, "bart": generate(bart, articles)}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in recorded.items())
    (pathlib.Path(__file__).parents[1] / "data/generation.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
