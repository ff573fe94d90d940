"""GPT-2."""

from jaxbeam.models.blocks import ACTIVATIONS, Attention, FeedForward, Layer, Norm, Norms, Stack
from jaxbeam.models.config import Config
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Dense, Table, Tensor


def _describe(config: Config) -> Blueprint:
    config.expect(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    d_model, heads, length = map(config.size, ("n_embd", "n_head", "n_positions"))
    d_ff, vocab_size = config.size("n_inner", 4 * d_model), config.size("vocab_size")

    def norm(name: str) -> Norm:
        scale, bias = (Tensor(f"{name}.{part}", (d_model,)) for part in ("weight", "bias"))
        return Norm(scale, bias, centered=True, epsilon=config.number("layer_norm_epsilon", 1e-5))

    def dense(name: str, inputs: int, outputs: int) -> Dense:
        return Dense(inputs, {name: outputs}, bias=True, inputs_first=True)

    def layer(name: str) -> Layer:
        attention = Attention(
            Norms(before=norm(f"{name}.ln_1")),
            qkv=dense(f"{name}.attn.c_attn", d_model, 3 * d_model),
            out=dense(f"{name}.attn.c_proj", d_model, d_model),
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=config.quotient("n_embd", "n_head"),
            query_scale=None if config.flag("scale_attn_weights", True) else 1.0,
        )
        feed_forward = FeedForward(
            Norms(before=norm(f"{name}.ln_2")),
            up=dense(f"{name}.mlp.c_fc", d_model, d_ff),
            down=dense(f"{name}.mlp.c_proj", d_ff, d_model),
            activation=config.one_of("activation_function", ACTIVATIONS, "gelu_new"),
        )
        return Layer(attention, feed_forward)

    is_tied = config.flag("tie_word_embeddings", True)
    return Blueprint(
        embedding=Table(["wte", "lm_head"] if is_tied else ["wte"], vocab_size, d_model),
        decoder=Stack(
            tuple(layer(f"h.{index}") for index in range(config.size("n_layer"))),
            final_norm=norm("ln_f"),
            positions=Tensor("wpe.weight", (length, d_model)),
            max_length=length,
        ),
        head=Table(["lm_head", "wte"] if is_tied else ["lm_head"], vocab_size, d_model),
        prefixes=["transformer."],
    )


GPT2 = Family(
    _describe,
    ["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"],
    {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"eos_token_id": 50256},
)
