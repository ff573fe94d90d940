"""CTranslate2 and transformers. This runs in the peers' own environment."""

import json
import os
import pathlib
import sys

from benchmarks.workloads import in_calls, measure, serve

CORES = os.cpu_count()
SMOL_LM = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def import_ctranslate2_alone():
    """It imports torch and transformers if it can, which would count as its time and memory."""
    sys.modules.update(torch=None, transformers=None)
    import ctranslate2

    return ctranslate2, "cuda" if ctranslate2.get_cuda_device_count() else "cpu"


def _model_class(kind):
    import transformers

    return transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM


def prepare(kind, name, folder):
    """Saves one set of weights in both formats: those of `name`, or random ones of its shapes."""
    import ctranslate2
    import torch
    import transformers

    folder = pathlib.Path(folder)
    config = {
        "gpt2": transformers.GPT2Config(),
        "t5": transformers.T5Config(decoder_start_token_id=0),
        "llama": transformers.LlamaConfig(**SMOL_LM),
    }[kind]
    torch.manual_seed(0)
    model = (
        _model_class(kind).from_pretrained(name, dtype=torch.float32)
        if name
        else _model_class(kind).from_config(config)
    )
    model.save_pretrained(folder / "checkpoint")

    class Converter(ctranslate2.converters.TransformersConverter):
        """Names each token by its id, so that no tokenizer is needed."""

        def load_tokenizer(self, *_, **__):
            return NumberedTokens(model.config)

    Converter(str(folder / "checkpoint")).convert(str(folder / "ctranslate2"), force=True)
    return {"versions": {x.__name__: x.__version__ for x in (ctranslate2, transformers, torch)}}


class NumberedTokens:
    def __init__(self, config):
        self.size, self.eos_token = config.vocab_size, str(config.eos_token_id)
        self.bos_token = self.pad_token = "0"
        self.unk_token = "2"

    def get_vocab(self):
        return {str(i): i for i in range(self.size)}

    def convert_ids_to_tokens(self, token):
        return str(token)


def with_ctranslate2(kind, folder, dtype, prompts, beams, limit, minimum, repeats, one_by_one):
    ctranslate2, device = import_ctranslate2_alone()
    tokens = [list(map(str, prompt)) for prompt in prompts]
    runs = []
    # One batch on all cores, or a batch on each, in a few sizes: the best counts.
    settings = [(1, CORES, 32)]
    if len(prompts) >= CORES and not one_by_one:
        settings += [(CORES, 1, min(32, len(prompts) // CORES))] + [(CORES, 1, 16)] * (kind == "t5")
    for inter, intra, size in settings:
        engine = (ctranslate2.Translator if kind == "t5" else ctranslate2.Generator)(
            f"{folder}/ctranslate2",
            device,
            compute_type=dtype,
            inter_threads=inter,
            intra_threads=intra,
        )

        def decode(tokens, limit=limit, engine=engine, size=size):
            common = {"beam_size": beams, "max_batch_size": size}
            if kind == "t5":
                lengths = {"max_decoding_length": limit, "min_decoding_length": min(minimum, limit)}
                results = engine.translate_batch(tokens, return_end_token=True, **lengths, **common)
                return [list(map(int, result.hypotheses[0])) for result in results]
            lengths = {"max_length": limit, "min_length": min(minimum, limit)}
            results = engine.generate_batch(
                tokens, include_prompt_in_result=False, **lengths, **common
            )
            return [result.sequences_ids[0] for result in results]

        output, seconds, _ = measure(
            lambda decode=decode: in_calls(decode, tokens, one_by_one),
            repeats,
            warm_up=lambda decode=decode: decode(tokens[:8], 4),
        )
        runs.append(
            {"tokens": output, "seconds": seconds, "setting": f"{inter} x {intra}, batch {size}"}
        )
        del engine, decode
    return min(runs, key=lambda run: run["seconds"])


def with_transformers(kind, folder, dtype, prompts, beams, limit, minimum, repeats, one_by_one):
    import torch

    device, size = "cuda" if torch.cuda.is_available() else "cpu", 1 if one_by_one else 16
    model = (
        _model_class(kind)
        .from_pretrained(f"{folder}/checkpoint", dtype=getattr(torch, dtype))
        .to(device)
    )
    eos = json.loads(pathlib.Path(folder, "checkpoint/config.json").read_text())["eos_token_id"]
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))

    def decode(order=order, limit=limit):
        outputs = {}
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            rows = [torch.tensor(prompts[index]) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
            generated = model.generate(
                ids,
                attention_mask=ids != 0,
                num_beams=beams,
                max_new_tokens=limit,
                min_new_tokens=min(minimum, limit),
                pad_token_id=eos,
            )
            for index, row in zip(
                batch, generated[:, 1 if kind == "t5" else ids.shape[1] :].tolist(), strict=True
            ):
                outputs[index] = row[: row.index(eos) + 1] if eos in row else row
        return [outputs[index] for index in sorted(outputs)]

    output, seconds, _ = measure(decode, repeats, warm_up=lambda: decode(order[:8], 4))
    return {"tokens": output, "seconds": seconds}


if __name__ == "__main__":
    serve({"prepare": prepare, "CTranslate2": with_ctranslate2, "transformers": with_transformers})
