"""Records transformers' outputs in data/checkpoints.json. Run it where transformers is installed:

python -m tests.record
"""

import json
import pathlib
import tempfile

import torch
import transformers

from tests import tiny

TRANSLATIONS = [
    "translate English to German: The house is wonderful.",
    (
        "translate English to German: Although the train was late, we reached the museum "
        "before it closed for the evening."
    ),
    "translate English to French: Thanks!",
    (
        "summarize: The river rose all night. By morning the lower streets were under water, "
        "and the council had opened the school as a shelter for forty families."
    ),
]
OPENINGS = [
    "Once upon a time",
    "The",
    "In the middle of the night, the old lighthouse keeper heard a",
    "Q: What is 2 + 2?\nA:",
]
REAL = {
    "google-t5/t5-small": TRANSLATIONS,
    "google/flan-t5-small": TRANSLATIONS,
    "distilbert/distilgpt2": OPENINGS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": OPENINGS,
}


def generate(source, prompts, limit):
    seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(source, dtype=torch.float32)
    eos, recorded = (
        model.config.eos_token_id,
        {"prompts": prompts, "limit": limit, "beams": [], "scores": [], "greedy": []},
    )
    for prompt in prompts:
        ids = torch.tensor([prompt])
        common = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": limit,
            "return_dict_in_generate": True,
        }
        beams = model.generate(
            ids, num_beams=4, num_return_sequences=4, output_scores=True, **common
        )
        rows = [
            row[1 if seq2seq else len(prompt) :]
            for row in (
                *beams.sequences.tolist(),
                *model.generate(ids, **common).sequences.tolist(),
            )
        ]
        rows = [row[: row.index(eos) + 1] if eos in row else row for row in rows]
        recorded["beams"].append(rows[:4])
        recorded["greedy"].append(rows[4:])
        recorded["scores"].append([round(x, 5) for x in beams.sequences_scores.tolist()])
    return recorded


def main():
    cases = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in tiny.CONFIGS:
            cases[name] = generate(tiny.write(pathlib.Path(folder, name), name), tiny.PROMPTS, 20)
    for name, texts in REAL.items():
        cases[name] = generate(
            name, transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids, 40
        ) | {"texts": texts}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    source = f"transformers {transformers.__version__}, generate"
    (pathlib.Path(__file__).parent / "data/checkpoints.json").write_text(
        f'{{"source": "{source}", "cases": {{\n{lines}\n}}}}\n'
    )


if __name__ == "__main__":
    main()
