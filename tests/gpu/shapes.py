"""Models of real widths whose weights are only shapes, and so take no memory."""

import json
import pathlib
import tempfile
from unittest import mock

import jax
import numpy as np

import jaxbeam as jb
from jaxbeam.models import loading
from jaxbeam.models.tensors import Dense, Table, Tensor

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "eos_token_id": 128001,
}
WHISPER_LARGE = {
    "model_type": "whisper",
    "vocab_size": 51866,
    "num_mel_bins": 128,
    "d_model": 1280,
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 5120),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 20),
}


def llama(layers=2, dtype="bfloat16"):
    return model(LLAMA_8B | {"num_hidden_layers": layers}, dtype)


def whisper(layers=2, dtype="bfloat16"):
    return model(WHISPER_LARGE | {"encoder_layers": layers, "decoder_layers": layers}, dtype)


def model(config, dtype):
    """Returns what `load` would for this config.json, with `ShapeDtypeStruct`s for its arrays."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(loading, "read_weights", _shapes),
    ):
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        return jb.models.load(folder, dtype)


def _shapes(blueprint, checkpoint, dtype):
    def shape(described):
        if isinstance(described, Dense):
            outputs = sum(described.parts.values())
            bias = {"bias": jax.ShapeDtypeStruct((outputs,), "float32")} if described.biased else {}
            return {"kernel": jax.ShapeDtypeStruct((described.inputs, outputs), dtype)} | bias
        if isinstance(described, Table):
            return jax.ShapeDtypeStruct((described.vocab_size, described.d_model), dtype)
        if isinstance(described, Tensor):
            described = described.convert(np.zeros(described.shape, np.float32))
        return jax.ShapeDtypeStruct(described.shape, "float32")

    names = ("embedding", "decoder", "source_embedding", "encoder")
    parts = {name: x for name in names if (x := getattr(blueprint, name)) is not None}
    head = Dense(blueprint.head.d_model, {"head": blueprint.head.vocab_size})
    return jax.tree.map(shape, parts | {"head": head})
