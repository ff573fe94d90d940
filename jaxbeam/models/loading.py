"""`load`: from a checkpoint's name to a model."""

import dataclasses
import os

from jaxbeam.core import checks
from jaxbeam.core.model import Traits
from jaxbeam.models import gpt2, llama, t5
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.config import Config
from jaxbeam.models.transformer import Transformer
from jaxbeam.models.weights import DTYPES, Weights

_FAMILIES = {"gpt2": gpt2, "llama": llama, "t5": t5}


def load(
    name: str | os.PathLike[str] | Checkpoint,
    dtype: str = "float32",
    *,
    revision: str | None = None,
    bake_weights: bool | None = None,
    attention_window: int | None = None,
) -> Transformer:
    """Loads a GPT-2, T5 or Llama checkpoint from a folder or the Hugging Face hub.

    Args:
        name: A folder, or a name such as "openai-community/gpt2". Weights must be safetensors.
        dtype: "float32", "bfloat16" or "int8". The last two are approximate. On a CPU, int8 is
            faster from JAX 0.10 on, and bfloat16 from 0.12 unless there is only one row. On JAX
            0.7 both take three to four times as long as float32.
        revision: A branch, tag or commit on the hub. By default, "main".
        bake_weights: Compile the weights into the decoding loop, which on a CPU with JAX 0.12 is
            about 1.3 times as fast, and takes more memory. True waits for that in the first call,
            and False never does it. By default it is done in the background, for steady loops.
        attention_window: Lets a token attend to only this many decoder positions, its own
            included, and bounds the cache likewise.

    Returns:
        The model, for any search.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}; got {dtype!r}.")
    window = None if attention_window is None else checks.size("attention_window", attention_window)
    checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name, revision)
    config = Config(checkpoint.name, checkpoint.json("config.json"))
    family = _FAMILIES[config.one_of("model_type", _FAMILIES)]
    config.one_of("architectures", [[name] for name in family.CLASSES], [family.CLASSES[0]])
    config.expect(quantization_config=None, auto_map=None)
    arch = dataclasses.replace(family.architecture(config), window=window)

    generation = checkpoint.json("generation_config.json", required=False)
    tokens = Config(
        checkpoint.name, config.fields | {k: v for k, v in generation.items() if v is not None}
    )
    pad_id = tokens.get("pad_token_id", 0)
    traits = Traits(
        eos_id=tokens.get("eos_token_id", None),
        pad_id=pad_id,
        start_id=tokens.get("decoder_start_token_id", pad_id) if arch.encoder_layers else None,
        vocab_size=arch.vocab_size,
        source_vocab_size=arch.vocab_size,
        max_length=arch.max_length,
        # An encoder-decoder's prompt is mostly one token, which is cheaper to read in the loop.
        predicts=not arch.encoder_layers,
        bake_weights=bake_weights,
    )
    weights = Weights(checkpoint, dtype)
    return Transformer(family.parameters(config, arch, weights), arch, traits, dtype)
