"""T5 checkpoints, the gated v1.1 and FLAN variants too, as the shared blocks see them."""

from typing import Any

from jaxbeam.models.architecture import Architecture
from jaxbeam.models.config import Config
from jaxbeam.models.weights import Weights

CLASSES = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


def architecture(config: Config) -> Architecture:
    feed_forward = config.one_of("feed_forward_proj", _ACTIVATIONS, "relu")
    activation, gated = _ACTIVATIONS[feed_forward], feed_forward.startswith("gated")
    config.expect(dense_act_fn=activation, is_gated_act=gated, is_encoder_decoder=True)
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return Architecture(
        vocab_size=config.size("vocab_size"),
        d_model=config.size("d_model"),
        d_ff=config.size("d_ff"),
        num_layers=config.size("num_decoder_layers", config.size("num_layers")),
        encoder_layers=config.size("num_layers"),
        num_heads=config.size("num_heads"),
        num_kv_heads=config.size("num_heads"),
        head_dim=config.size("d_kv"),
        activation=activation,
        gated=gated,
        centered_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        query_scale=1.0,
        output_scale=config.size("d_model") ** -0.5 if scaled else 1.0,
        relative_buckets=config.size("relative_attention_num_buckets", 32),
        relative_distance=config.size("relative_attention_max_distance", 128),
    )


def parameters(config: Config, arch: Architecture, weights: Weights) -> dict[str, Any]:
    d_model, inner = arch.d_model, arch.num_heads * arch.head_dim

    def into_heads(name: str, parts: str) -> Any:
        return weights.dense(d_model, [(f"{name}.{part}", inner) for part in parts])

    def layer(name: str, cross: bool) -> dict[str, Any]:
        mlp = f"{name}.{2 if cross else 1}"
        ups = ("wi_0", "wi_1") if arch.gated else ("wi",)
        own = {
            "attention_norm": weights.norm(f"{name}.0.layer_norm", d_model),
            "qkv": into_heads(f"{name}.0.SelfAttention", "qkv"),
            "out": weights.dense(inner, [(f"{name}.0.SelfAttention.o", d_model)]),
            "mlp_norm": weights.norm(f"{mlp}.layer_norm", d_model),
            "up": weights.dense(d_model, [(f"{mlp}.DenseReluDense.{up}", arch.d_ff) for up in ups]),
            "down": weights.dense(arch.d_ff, [(f"{mlp}.DenseReluDense.wo", d_model)]),
        }
        if not cross:
            return own
        return own | {
            "cross_norm": weights.norm(f"{name}.1.layer_norm", d_model),
            "cross_q": into_heads(f"{name}.1.EncDecAttention", "q"),
            "cross_kv": into_heads(f"{name}.1.EncDecAttention", "kv"),
            "cross_out": weights.dense(inner, [(f"{name}.1.EncDecAttention.o", d_model)]),
        }

    def stack(name: str, layers: int) -> dict[str, Any]:
        bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return {
            "relative_bias": weights.array(bias, arch.relative_buckets, arch.num_heads),
            "norm": weights.norm(f"{name}.final_layer_norm", d_model),
            **{
                f"layer_{i}": layer(f"{name}.block.{i}.layer", name == "decoder")
                for i in range(layers)
            },
        }

    # transformers 5 saves every T5 as tied, and keeps the head of those that are not.
    own_head = weights.has("lm_head.weight") or not config.get("tie_word_embeddings", True)
    norm = weights.norm("decoder.final_layer_norm", d_model)
    return {
        "embedding": weights.embedding("shared", arch.vocab_size, d_model),
        "head": weights.head("lm_head" if own_head else "shared", arch.vocab_size, norm),
        "encoder": stack("encoder", arch.encoder_layers),
        "decoder": stack("decoder", arch.num_layers),
    }
