"""Records transformers' outputs in data/. Run it where transformers and torch are installed:

python -m tests.record [NAME ...]
"""

import copy
import functools
import json
import pathlib
import sys
import tempfile

import torch
import transformers

from tests import tiny

DATA, FILES = pathlib.Path(__file__).parent / "data", ("checkpoints.json", "configs.json")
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
    "facebook/bart-large-cnn": [TRANSLATIONS[3].removeprefix("summarize: "), OPENINGS[2]],
}
WHISPER_PROMPTS = [[50258, 50259, 50359, 50363], [50258]]


def model_class(config):
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load(source):
    """Returns the model without its generation config, which only the text layer applies."""
    config = transformers.AutoConfig.from_pretrained(source)
    model, report = model_class(config).from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    # A tensor that is missing would be random, and one that is unexpected would be ignored.
    strays = {*report["missing_keys"], *report["unexpected_keys"]}
    assert all("vision_tower" in x or "projector" in x or "attn.bias" in x for x in strays), strays
    ids = ("eos_token_id", "pad_token_id", "decoder_start_token_id")
    model.generation_config = transformers.GenerationConfig(
        **{name: getattr(model.generation_config, name) for name in ids}
    )
    return model


def record(source, prompts, limit):
    """With Whisper, `prompts` are the decoder's, and the source is `tiny.features`."""
    model = load(source)
    config, eos = model.config, model.generation_config.eos_token_id
    recorded = {"prompts": prompts, "limit": limit, "beams": [], "scores": [], "greedy": []}
    recorded["log_probs"] = []  # of each token of the best beam, in a pass without a cache
    for index, prompt in enumerate(prompts):
        ids = torch.tensor([prompt])
        inputs, own = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, prompt
        if config.model_type == "whisper":
            features = tiny.features(
                len(prompts), config.num_mel_bins, 2 * config.max_source_positions
            )
            inputs = {"input_features": torch.tensor(features[[index]]), "decoder_input_ids": ids}
        elif config.is_encoder_decoder:
            own = [model.generation_config.decoder_start_token_id]
        key = "decoder_input_ids" if config.is_encoder_decoder else "input_ids"
        generate = functools.partial(
            transformers.GenerationMixin.generate,
            model,
            **inputs,
            max_new_tokens=limit,
            return_dict_in_generate=True,
        )
        beams = generate(num_beams=4, num_return_sequences=4, output_scores=True)
        rows = [row[len(own) :] for x in (beams, generate()) for row in x.sequences.tolist()]
        rows = [row[: row.index(eos) + 1] if eos in row else row for row in rows]
        recorded["beams"].append(rows[:4])
        recorded["greedy"].append(rows[4:])
        recorded["scores"].append([round(x, 5) for x in beams.sequences_scores.tolist()])
        forced = inputs | {key: torch.tensor([own + rows[0][:-1]]), "attention_mask": None}
        log_probs = model(**forced).logits[0, len(own) - 1 :].log_softmax(-1)
        recorded["log_probs"].append(
            [round(x[i].item(), 5) for x, i in zip(log_probs, rows[0], strict=True)]
        )
    return recorded


def outline(fields):
    """Returns what transformers builds from a config.json, without making any weights."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    left_out = ("shared", "vision_tower", "projector")
    used = [x for name, x in model.state_dict().items() if not any(y in name for y in left_out)]
    attention = [x for name, x in model.named_modules() if name.endswith("self_attn")]
    window = getattr(config, "sliding_window", None)
    return {
        "config": fields,
        "weights": sum(x.numel() for x in used),
        "windows": sum(getattr(x, "sliding_window", window) or 0 for x in attention),
        "eos": model.generation_config.eos_token_id,
    }


def save(name, cases):
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    source = f"transformers {transformers.__version__}"
    (DATA / name).write_text(f'{{"source": "{source}", "cases": {{\n{lines}\n}}}}\n')


def main():
    cases, configs = (json.loads((DATA / name).read_text())["cases"] for name in FILES)
    for name in sys.argv[1:] or [*tiny.CONFIGS, *REAL, "openai/whisper-tiny"]:
        if name in tiny.CONFIGS:
            with tempfile.TemporaryDirectory() as folder:
                cases[name] = record(tiny.write(pathlib.Path(folder), name), tiny.PROMPTS, 20)
        elif name in REAL:
            prompts = transformers.AutoTokenizer.from_pretrained(name)(REAL[name]).input_ids
            limit = 16 if "large" in name else 40
            cases[name] = record(name, prompts, limit) | {"texts": REAL[name]}
        else:
            cases[name] = record(name, WHISPER_PROMPTS, 12)
    save(FILES[0], cases)
    save(FILES[1], {name: outline(case["config"]) for name, case in configs.items()})


if __name__ == "__main__":
    main()
