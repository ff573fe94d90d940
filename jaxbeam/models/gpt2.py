"""GPT-2 checkpoints, as the shared blocks see them."""

from typing import Any

from jaxbeam.models.architecture import ACTIVATIONS, Architecture
from jaxbeam.models.config import Config
from jaxbeam.models.weights import Weights

CLASSES = ("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model")


def architecture(config: Config) -> Architecture:
    config.expect(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    d_model, heads = config.size("n_embd"), config.size("n_head")
    return Architecture(
        vocab_size=config.size("vocab_size"),
        d_model=d_model,
        d_ff=config.size("n_inner", 4 * d_model),
        num_layers=config.size("n_layer"),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=d_model // heads,
        activation=config.one_of("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        centered_norm=True,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        query_scale=(d_model // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0,
        max_length=config.size("n_positions", 1024),
    )


def parameters(config: Config, arch: Architecture, weights: Weights) -> dict[str, Any]:
    root, d_model = "transformer." if weights.has("transformer.wte.weight") else "", arch.d_model

    def layer(name: str) -> dict[str, Any]:
        def dense(part: str, inputs: int, outputs: int) -> Any:
            return weights.dense(
                inputs, [(f"{name}.{part}", outputs)], bias=True, inputs_first=True
            )

        return {
            "attention_norm": weights.norm(f"{name}.ln_1", d_model, bias=True),
            "qkv": dense("attn.c_attn", d_model, 3 * d_model),
            "out": dense("attn.c_proj", d_model, d_model),
            "mlp_norm": weights.norm(f"{name}.ln_2", d_model, bias=True),
            "up": dense("mlp.c_fc", d_model, arch.d_ff),
            "down": dense("mlp.c_proj", arch.d_ff, d_model),
        }

    norm = weights.norm(f"{root}ln_f", d_model, bias=True)
    head = f"{root}wte" if config.get("tie_word_embeddings", True) else "lm_head"
    return {
        "embedding": weights.embedding(f"{root}wte", arch.vocab_size, d_model),
        "head": weights.head(head, arch.vocab_size, norm),
        "decoder": {
            "positions": weights.array(
                f"{root}wpe.weight", config.size("n_positions", 1024), d_model
            ),
            "norm": norm,
            **{f"layer_{i}": layer(f"{root}h.{i}") for i in range(arch.num_layers)},
        },
    }
