"""`load`: from a checkpoint's name to a model."""

import os

from jaxbeam.core import checks
from jaxbeam.core.model import Traits
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.config import Config
from jaxbeam.models.families import FAMILIES
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Table
from jaxbeam.models.transformer import Transformer
from jaxbeam.models.weights import DTYPES, read_weights


def load(
    name: str | os.PathLike[str] | Checkpoint,
    dtype: str = "float32",
    *,
    revision: str | None = None,
    bake_weights: bool | None = None,
    attention_window: int | None = None,
) -> Transformer:
    """Loads a checkpoint of a known family from a folder or the Hugging Face hub.

    Args:
        name: A folder, or a name such as "openai-community/gpt2". Weights must be safetensors.
            They are downloaded only once the config has been accepted.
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

    Example:
        model = jb.models.load("google-t5/t5-small", "int8")
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}; got {dtype!r}.")
    window = None if attention_window is None else checks.size("attention_window", attention_window)
    checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name, revision)
    if revision not in (None, checkpoint.revision):
        raise ValueError("With a Checkpoint, give the revision to it and not to load.")
    config, blueprint = describe(checkpoint)
    traits = _traits(checkpoint, config, blueprint, bake_weights)
    params = read_weights(blueprint, checkpoint, dtype)
    return Transformer(params, traits, dtype, blueprint.output_scale, blueprint.logit_cap, window)


def register(model_type: str, family: Family) -> None:
    """Lets `load`, and so `Pipeline.load`, take the checkpoints of another family.

    Args:
        model_type: As in their config.json. A family already known under it is replaced.
        family: How to build the model from that file.

    Returns:
        None.

    Example:
        jb.models.register("my_llama", jb.models.Family(describe, ["MyLlamaForCausalLM"]))
    """
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise TypeError("register takes a model_type, which is a string, and a jb.models.Family.")
    FAMILIES[model_type] = family


def describe(checkpoint: Checkpoint) -> tuple[Config, Blueprint]:
    """Returns a checkpoint's config, with defaults, and its blueprint. It needs no weights."""
    config = Config(checkpoint.name, checkpoint.json("config.json"))
    family = FAMILIES[config.one_of("model_type", FAMILIES)]
    classes = [[name] for name in family.architectures]
    config.one_of("architectures", [*classes, []], [])
    config.expect(quantization_config=None, auto_map=None)
    # A multimodal checkpoint may name its special tokens only in the part on text.
    text = config.section("text_config").fields
    token_ids = {name: x for name, x in text.items() if name.endswith("_token_id")}
    config = Config(checkpoint.name, {**family.defaults, **token_ids, **config.fields})
    return config, family.describe(config)


def _traits(
    checkpoint: Checkpoint, config: Config, blueprint: Blueprint, bake_weights: bool | None
) -> Traits:
    generation = checkpoint.json("generation_config.json", required=False)
    tokens = Config(
        checkpoint.name, config.fields | {k: v for k, v in generation.items() if v is not None}
    )
    pad_id, encoder, source = (
        tokens.get("pad_token_id", 0),
        blueprint.encoder,
        blueprint.source_embedding,
    )
    start_id = tokens.get("decoder_start_token_id", tokens.get("bos_token_id", pad_id))
    return Traits(
        eos_id=tokens.get("eos_token_id", None),
        pad_id=pad_id,
        start_id=start_id if encoder else None,
        vocab_size=blueprint.head.vocab_size,
        source_vocab_size=source.vocab_size if isinstance(source, Table) else None,
        max_length=blueprint.decoder.max_length,
        max_source_length=encoder.max_length if encoder and isinstance(source, Table) else None,
        # An encoder-decoder's prompt is mostly one token, which is cheaper to read in the loop.
        predicts=encoder is None,
        bake_weights=bake_weights,
    )
