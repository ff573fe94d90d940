"""T5, with its gated v1.1 and FLAN variants, and mT5."""

from jaxbeam.models.blocks import (
    Attention,
    CrossAttention,
    FeedForward,
    Layer,
    Norm,
    Norms,
    RelativeBias,
    Stack,
)
from jaxbeam.models.config import Config
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Dense, Table, Tensor

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


def _stack(config: Config, side: str, num_layers: int) -> Stack:
    kind = config.one_of("feed_forward_proj", _ACTIVATIONS)
    activation, gated = _ACTIVATIONS[kind], kind.startswith("gated")
    config.expect(dense_act_fn=activation, is_gated_act=gated, is_encoder_decoder=True)
    d_model, d_ff, heads, head_dim = map(config.size, ("d_model", "d_ff", "num_heads", "d_kv"))

    def norm(name: str) -> Norm:
        epsilon = config.number("layer_norm_epsilon", 1e-6)
        return Norm(Tensor(f"{name}.weight", (d_model,)), epsilon=epsilon)

    def projections(name: str, *groups: str) -> list[Dense]:
        """Returns one into the heads for each group of letters, then the one out of them."""
        inner = heads * head_dim
        into = [Dense(d_model, {f"{name}.{part}": inner for part in group}) for group in groups]
        return [*into, Dense(inner, {f"{name}.o": d_model})]

    def layer(name: str) -> Layer:
        norms = [Norms(before=norm(f"{name}.{index}.layer_norm")) for index in range(3)]
        qkv, out = projections(f"{name}.0.SelfAttention", "qkv")
        attention = Attention(norms[0], qkv, out, heads, heads, head_dim, query_scale=1.0)
        last = 1 if side == "encoder" else 2
        mlp = f"{name}.{last}.DenseReluDense"
        up = Dense(d_model, {f"{mlp}.{x}": d_ff for x in (["wi_0", "wi_1"] if gated else ["wi"])})
        down = Dense(d_ff, {f"{mlp}.wo": d_model})
        feed_forward = FeedForward(norms[last], up, down, activation, gated)
        if side == "encoder":
            return Layer(attention, feed_forward)
        query, kv, out = projections(f"{name}.1.EncDecAttention", "q", "kv")
        cross = CrossAttention(norms[1], query, kv, out, head_dim, query_scale=1.0)
        return Layer(attention, feed_forward, cross)

    buckets = Tensor(
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        (config.size("relative_attention_num_buckets", 32), heads),
    )
    return Stack(
        tuple(layer(f"{side}.block.{index}.layer") for index in range(num_layers)),
        final_norm=norm(f"{side}.final_layer_norm"),
        relative_bias=RelativeBias(buckets, config.size("relative_attention_max_distance", 128)),
    )


def _describe(config: Config, scales_output: bool = False) -> Blueprint:
    shape, layers = (config.size("vocab_size"), config.size("d_model")), config.size("num_layers")
    shared = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"]
    is_tied = config.flag("tie_word_embeddings", True)
    tied = [*shared, "lm_head"] if is_tied else shared
    return Blueprint(
        source_embedding=Table(["encoder.embed_tokens", *tied], *shape),
        encoder=_stack(config, "encoder", layers),
        embedding=Table(["decoder.embed_tokens", *tied], *shape),
        decoder=_stack(config, "decoder", config.size("num_decoder_layers", layers)),
        head=Table(["lm_head", *shared] if is_tied else ["lm_head"], *shape),
        output_scale=shape[1] ** -0.5 if scales_output else 1.0,
        prefixes=["transformer."],
    )


def _t5(config: Config) -> Blueprint:
    # transformers 5 saves every T5 as tied, and so gives the scaling a field of its own.
    is_tied = config.flag("tie_word_embeddings", True)
    return _describe(config, config.flag("scale_decoder_outputs", is_tied))


_SHARED = {"d_model": 512, "d_kv": 64, "eos_token_id": 1, "pad_token_id": 0}
T5 = Family(
    _t5,
    ["T5ForConditionalGeneration", "T5WithLMHeadModel"],
    _SHARED
    | {"vocab_size": 32128, "d_ff": 2048, "num_layers": 6, "num_heads": 8}
    | {"feed_forward_proj": "relu"},
)
MT5 = Family(
    _describe,
    ["MT5ForConditionalGeneration", "T5ForConditionalGeneration"],
    _SHARED
    | {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
    | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
)
