"""GPT-2 checkpoints, as the shared blocks see them."""

from typing import Any

from jaxbeam.models.architecture import ACTIVATIONS, Architecture
from jaxbeam.models.config import Config
from jaxbeam.models.weights import Weights

CLASSES = ("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model")


def architecture(config: Config) -> Architecture:
    config.expect(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width, heads = config.get("n_embd"), config.get("n_head")
    return Architecture(
        vocab_size=config.get("vocab_size"),
        width=width,
        hidden=config.get("n_inner", 4 * width),
        layers=config.get("n_layer"),
        heads=heads,
        key_heads=heads,
        depth=width // heads,
        activation=config.one_of("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        centered_norm=True,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        query_scale=(width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0,
        context=config.get("n_positions", 1024),
    )


def parameters(config: Config, arch: Architecture, weights: Weights) -> dict[str, Any]:
    root, width = "transformer." if weights.has("transformer.wte.weight") else "", arch.width

    def layer(name: str) -> dict[str, Any]:
        def dense(part: str, inputs: int, outputs: int) -> Any:
            return weights.dense(
                inputs, [(f"{name}.{part}", outputs)], bias=True, inputs_first=True
            )

        return {
            "attention_norm": weights.norm(f"{name}.ln_1", width, bias=True),
            "qkv": dense("attn.c_attn", width, 3 * width),
            "out": dense("attn.c_proj", width, width),
            "mlp_norm": weights.norm(f"{name}.ln_2", width, bias=True),
            "up": dense("mlp.c_fc", width, arch.hidden),
            "down": dense("mlp.c_proj", arch.hidden, width),
        }

    norm = weights.norm(f"{root}ln_f", width, bias=True)
    head = f"{root}wte" if config.get("tie_word_embeddings", True) else "lm_head"
    return {
        "embedding": weights.embedding(f"{root}wte", arch.vocab_size, width),
        "head": weights.head(head, arch.vocab_size, norm),
        "decoder": {
            "positions": weights.array(f"{root}wpe.weight", config.get("n_positions", 1024), width),
            "norm": norm,
            **{f"layer_{i}": layer(f"{root}h.{i}") for i in range(arch.layers)},
        },
    }
