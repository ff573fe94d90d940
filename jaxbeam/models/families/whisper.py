"""Whisper. Its source is log-mel features [B, num_mel_bins, 3000]."""

import numpy as np

from jaxbeam.models.audio import AudioEmbedding, Convolution
from jaxbeam.models.blocks import Stack
from jaxbeam.models.config import Config
from jaxbeam.models.families import bart
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Table, Tensor


def _describe(config: Config) -> Blueprint:
    config.expect(scale_embedding=False)  # transformers reads it and does not apply it.
    shape = _, d_model = config.size("vocab_size"), config.size("d_model")

    def convolution(name: str, inputs: int, stride: int) -> Convolution:
        kernel = Tensor(f"encoder.{name}.weight", (d_model, inputs, 3), np.transpose)
        return Convolution(kernel, Tensor(f"encoder.{name}.bias", (d_model,)), stride)

    def stack(side: str, length: int) -> Stack:
        positions = Tensor(f"{side}.embed_positions.weight", (length, d_model))
        layers = bart.layers(config, side, norm_first=True, biased="qv")
        return layers.replace(positions=positions, max_length=length)

    length, bins = config.size("max_source_positions"), config.size("num_mel_bins")
    convolutions = convolution("conv1", bins, stride=1), convolution("conv2", d_model, stride=2)
    names, is_tied = ["decoder.embed_tokens", "proj_out"], config.flag("tie_word_embeddings", True)
    return Blueprint(
        source_embedding=AudioEmbedding(convolutions, frames=2 * length),
        encoder=stack("encoder", length),
        embedding=Table(names if is_tied else names[:1], *shape),
        decoder=stack("decoder", config.size("max_target_positions")),
        head=Table(names[::-1] if is_tied else names[1:], *shape),
    )


WHISPER = Family(
    _describe,
    ["WhisperForConditionalGeneration"],
    {
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 4),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 1536),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 6),
        "activation_function": "gelu",
        "max_source_positions": 1500,
        "max_target_positions": 448,
        **dict.fromkeys(["pad_token_id", "eos_token_id"], 50256),
        "decoder_start_token_id": 50257,
    },
)
