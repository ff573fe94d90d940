"""Llama and its near relatives: Mistral, Qwen2 and Qwen3. Gemma builds on the same parts."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxbeam.models.blocks import ACTIVATIONS, Attention, FeedForward, Layer, Norm, Norms, Stack
from jaxbeam.models.config import Config
from jaxbeam.models.families import rotary
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Dense, Table, Tensor


def head_dim(config: Config) -> int:
    """Returns the size of an attention head."""
    return config.size("head_dim", None) or config.quotient("hidden_size", "num_attention_heads")


def attention(config: Config, layer: str, norms: Norms, biased: str, **settings: Any) -> Attention:
    """Returns a layer's attention. `biased` has the letters of the projections with a bias."""
    d_model, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, size = config.size("num_key_value_heads", heads), head_dim(config)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"which does not divide the {heads} heads")

    def dense(inputs: int, **outputs: int) -> Dense:
        names = {part: f"{layer}.self_attn.{part}_proj" for part in outputs}
        with_bias = [names[part] for part in outputs if part in biased]
        return Dense(inputs, {names[part]: outputs[part] for part in outputs}, with_bias)

    qkv = dense(d_model, q=heads * size, k=kv_heads * size, v=kv_heads * size)
    return Attention(norms, qkv, dense(heads * size, o=d_model), heads, kv_heads, size, **settings)


def feed_forward(
    config: Config, layer: str, norms: Norms, activation: str, bias: bool = False
) -> FeedForward:
    """Returns a layer's gated feed-forward block."""
    d_model, d_ff = config.size("hidden_size"), config.size("intermediate_size")
    up = Dense(d_model, {f"{layer}.mlp.{part}_proj": d_ff for part in ("gate", "up")}, bias)
    down = Dense(d_ff, {f"{layer}.mlp.down_proj": d_model}, bias)
    return FeedForward(norms, up, down, activation, gated=True)


def sliding_layers(config: Config, slides: Callable[[int], bool]) -> list[bool]:
    """Says which layers have a window: by "layer_types" or, without it, by `slides(index)`."""
    layers, kinds = config.size("num_hidden_layers"), ["full_attention", "sliding_attention"]
    given = config.get("layer_types", [kinds[slides(index)] for index in range(layers)])
    if not isinstance(given, list) or len(given) != layers or any(x not in kinds for x in given):
        config.refuse("layer_types", f"but it must give one of {kinds} for each of {layers} layers")
    return [kind == "sliding_attention" for kind in given]


def blueprint(
    config: Config, layers: Sequence[Layer], final_norm: Norm, input_scale: float = 1.0
) -> Blueprint:
    """Returns the model around these layers."""
    shape = config.size("vocab_size"), config.size("hidden_size")
    names, is_tied = ["embed_tokens", "lm_head"], config.flag("tie_word_embeddings")
    length = config.size("max_position_embeddings")
    return Blueprint(
        embedding=Table(names if is_tied else ["embed_tokens"], *shape),
        decoder=Stack(tuple(layers), final_norm, input_scale, max_length=length),
        head=Table(names[::-1] if is_tied else ["lm_head"], *shape),
    )


def _describe(
    config: Config,
    is_sliding: Sequence[bool],
    biased: str = "",
    mlp_bias: bool = False,
    has_head_norms: bool = False,
) -> Blueprint:
    size, activation = head_dim(config), config.one_of("hidden_act", ACTIVATIONS, "silu")
    frequencies = rotary.from_config(config, size)

    def norm(name: str, size: int = config.size("hidden_size")) -> Norm:
        return Norm(Tensor(f"{name}.weight", (size,)), epsilon=config.number("rms_norm_eps", 1e-6))

    def layer(name: str, slides: bool) -> Layer:
        first, second = (norm(f"{name}.{x}_layernorm") for x in ("input", "post_attention"))
        settings = {
            "rotary_frequencies": frequencies,
            "window": config.size("sliding_window") if slides else None,
            "query_norm": norm(f"{name}.self_attn.q_norm", size) if has_head_norms else None,
            "key_norm": norm(f"{name}.self_attn.k_norm", size) if has_head_norms else None,
        }
        return Layer(
            attention(config, name, Norms(before=first), biased, **settings),
            feed_forward(config, name, Norms(before=second), activation, mlp_bias),
        )

    layers = [layer(f"layers.{index}", slides) for index, slides in enumerate(is_sliding)]
    return blueprint(config, layers, norm("norm"))


def _llama(config: Config) -> Blueprint:
    config.expect(sliding_window=None)
    biased = "qkvo" if config.flag("attention_bias") else ""
    is_sliding = [False] * config.size("num_hidden_layers")
    return _describe(config, is_sliding, biased, config.flag("mlp_bias"))


def _mistral(config: Config) -> Blueprint:
    has_window = config.size("sliding_window", None) is not None
    return _describe(config, sliding_layers(config, lambda _: has_window))


def _qwen_sliding_layers(config: Config) -> list[bool]:
    has_window = config.flag("use_sliding_window") and bool(config.size("sliding_window", None))
    first = config.size("max_window_layers", least=0)
    is_sliding = sliding_layers(config, lambda index: has_window and index >= first)
    if any(is_sliding) and not has_window:
        config.refuse("layer_types", "which needs use_sliding_window and a sliding_window")
    return is_sliding


def _qwen2(config: Config) -> Blueprint:
    return _describe(config, _qwen_sliding_layers(config), biased="qkv")


def _qwen3(config: Config) -> Blueprint:
    biased = "qkvo" if config.flag("attention_bias") else ""
    return _describe(config, _qwen_sliding_layers(config), biased, has_head_norms=True)


_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA = _SIZES | {"vocab_size": 32000, "eos_token_id": 2}
_QWEN = _SIZES | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
LLAMA = Family(
    _llama,
    ["LlamaForCausalLM", "LLaMAForCausalLM"],
    _LLAMA | {"intermediate_size": 11008, "max_position_embeddings": 2048},
)
MISTRAL = Family(
    _mistral,
    ["MistralForCausalLM"],
    _LLAMA
    | {"intermediate_size": 14336, "max_position_embeddings": 131072}
    | {"num_key_value_heads": 8, "sliding_window": 4096},
)
QWEN2 = Family(_qwen2, ["Qwen2ForCausalLM"], _QWEN)
QWEN3 = Family(_qwen3, ["Qwen3ForCausalLM"], _QWEN | {"head_dim": 128})
