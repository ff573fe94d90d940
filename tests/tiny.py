"""Writes tiny checkpoints with seeded weights, in the layout that transformers saves."""

import json

import numpy as np
from safetensors.numpy import save_file

VOCAB, WIDTH, HIDDEN, LAYERS = 260, 16, 24, 2
PAD, EOS = 0, 1
MEL_BINS, FRAMES = 6, 600
PROMPTS = [[5, 9, 200, 31, 7, 44, 8, 90, 17, 3, 66], [12], [70, 71, 72, 73]]

_SHARED = {"vocab_size": VOCAB, "eos_token_id": EOS, "pad_token_id": PAD}
_T5 = {
    "model_type": "t5",
    "d_model": WIDTH,
    "d_ff": HIDDEN,
    "d_kv": 4,
    "num_heads": 3,
    "num_layers": LAYERS,
    "decoder_start_token_id": PAD,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
}
_LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_BART = {
    "model_type": "bart",
    "d_model": WIDTH,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 20,
    "decoder_layers": LAYERS,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": HIDDEN,
    "max_position_embeddings": 64,
    "decoder_start_token_id": 2,
    "bos_token_id": 3,
    "forced_eos_token_id": None,
}
_WINDOWED = _LLAMA | {"sliding_window": 5, "rope_theta": 30.0}
_GEMMA3 = _WINDOWED | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 5,
    "rope_local_base_freq": 7.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    "sliding_window_pattern": 2,
}
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": WIDTH,
        "n_inner": HIDDEN,
        "n_layer": LAYERS,
        "n_head": 2,
        "n_positions": 1024,
        "bos_token_id": EOS,
    },
    "t5": _T5,
    "gated-t5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "llama3": _LLAMA | {"rope_scaling": _LLAMA3, "rope_theta": 100.0, "tie_word_embeddings": True},
    "llama": _LLAMA
    | {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
        "attention_bias": True,
    },
    "mt5": _T5 | {"model_type": "mt5"},
    "bart": _BART,
    "mbart": _BART | {"model_type": "mbart", "scale_embedding": True},
    "marian": _BART
    | {"model_type": "marian", "scale_embedding": True, "activation_function": "swish"},
    "marian-two-vocabularies": _BART
    | {
        "model_type": "marian",
        "share_encoder_decoder_embeddings": False,
        "decoder_vocab_size": 230,
    },
    # The prompts hold this pad token, which has no position.
    "m2m100": _BART | {"model_type": "m2m_100", "pad_token_id": 7},
    "whisper": _BART
    | {"model_type": "whisper", "num_mel_bins": MEL_BINS, "begin_suppress_tokens": None}
    | {"max_source_positions": FRAMES // 2, "max_target_positions": 64},
    "mistral": _WINDOWED | {"model_type": "mistral"},
    "qwen2": _WINDOWED
    | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _WINDOWED
    | {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True}
    | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": _WINDOWED
    | {"model_type": "gemma2", "query_pre_attn_scalar": 5}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
    "gemma3": _GEMMA3 | {"final_logit_softcapping": 6.0},
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _SHARED
        | _LLAMA
        | {"model_type": "gemma3_text", "sliding_window": 4}
        | {"layer_types": ["full_attention", "sliding_attention"]}
        | {
            "rope_parameters": {
                "full_attention": {"rope_theta": 40.0},
                "sliding_attention": {"rope_theta": 9.0},
            }
        },
        "vision_config": {
            "hidden_size": 4,
            "intermediate_size": 4,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
    },
}
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[model]"
)


def _gpt2_shapes(config):
    yield from {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (1024, WIDTH)}.items()
    parts = {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, HIDDEN),
        "mlp.c_proj": (HIDDEN, WIDTH),
    }
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        yield from {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}.items()


def _t5_shapes(config):
    gated = "feed_forward_proj" in config or config["model_type"] == "mt5"
    shapes = dict.fromkeys(["shared", "lm_head"][: 1 + gated], (VOCAB, WIDTH))
    attention = dict.fromkeys("qkv", (12, WIDTH)) | {"o": (WIDTH, 12)}
    mlp = dict.fromkeys(["wi_0", "wi_1"] if gated else ["wi"], (HIDDEN, WIDTH)) | {
        "wo": (WIDTH, HIDDEN)
    }
    for stack, kinds in {
        "encoder": ["SelfAttention"],
        "decoder": ["SelfAttention", "EncDecAttention"],
    }.items():
        shapes[f"{stack}.final_layer_norm"] = (WIDTH,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = (8, 3)
        for i in range(LAYERS):
            for j, kind in enumerate([*kinds, "DenseReluDense"]):
                name, parts = f"{stack}.block.{i}.layer.{j}", attention if kind in kinds else mlp
                shapes[f"{name}.layer_norm"] = (WIDTH,)
                shapes |= {f"{name}.{kind}.{part}": shape for part, shape in parts.items()}
    return ((f"{name}.weight", shape) for name, shape in shapes.items())


def _llama_shapes(config):
    yield from {"model.embed_tokens.weight": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}.items()
    kind = config["model_type"]
    if not config.get("tie_word_embeddings", kind.startswith("gemma")):
        yield "lm_head.weight", (VOCAB, WIDTH)
    parts = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (32, WIDTH),
        "self_attn.k_proj": (16, WIDTH),
        "self_attn.v_proj": (16, WIDTH),
        "self_attn.o_proj": (WIDTH, 32),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    if kind.startswith("gemma"):
        parts |= {f"{x}_feedforward_layernorm": (WIDTH,) for x in ("pre", "post")}
    if kind in ("qwen3", "gemma3_text"):
        parts |= {f"self_attn.{x}_norm": (8,) for x in "qk"}
    biased = "qkvo" if config.get("attention_bias") else "qkv" if kind == "qwen2" else ""
    for i in range(LAYERS):
        for name, shape in parts.items():
            yield f"model.layers.{i}.{name}.weight", shape
            if name in [f"self_attn.{x}_proj" for x in biased]:
                yield f"model.layers.{i}.{name}.bias", shape[:1]


def _multimodal_shapes(config):
    yield "vision_tower.vision_model.post_layernorm.weight", (4,)
    for name, shape in _llama_shapes(config["text_config"]):
        yield f"language_model.{name}", shape


def _bart_shapes(config):
    kind, vocab = config["model_type"], config.get("decoder_vocab_size", VOCAB)
    tables, layers = {"shared": VOCAB}, {}
    if kind == "whisper":
        tables = {"decoder.embed_tokens": VOCAB}
        tables |= {"encoder.embed_positions": FRAMES // 2, "decoder.embed_positions": 64}
        layers = {"encoder.conv1": (WIDTH, MEL_BINS, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    elif vocab != VOCAB:
        tables = {"encoder.embed_tokens": VOCAB, "decoder.embed_tokens": vocab}
        tables["encoder.embed_positions"] = 64  # Marian's may be stored, or be left out.
    if kind not in ("whisper", "m2m_100"):
        yield "final_logits_bias", (1, vocab)
    for side, blocks in {
        "encoder": ["self_attn"],
        "decoder": ["self_attn", "encoder_attn"],
    }.items():
        if kind.endswith("bart"):
            tables[f"{side}.embed_positions"] = 66
            layers[f"{side}.layernorm_embedding"] = (WIDTH,)
        if kind not in ("bart", "marian"):
            layers[f"{side}.layer_norm"] = (WIDTH,)
        hidden = config[f"{side}_ffn_dim"]
        parts = {f"{x}.{y}_proj": (WIDTH, WIDTH) for x in blocks for y in ("q", "k", "v", "out")}
        parts |= {f"{x}_layer_norm": (WIDTH,) for x in (*blocks, "final")}
        parts |= {"fc1": (hidden, WIDTH), "fc2": (WIDTH, hidden)}
        for i in range(config[f"{side}_layers"]):
            layers |= {f"{side}.layers.{i}.{name}": shape for name, shape in parts.items()}
    for name, shape in (layers | {x: (rows, WIDTH) for x, rows in tables.items()}).items():
        yield f"model.{name}.weight", shape
        if name in layers and not (kind == "whisper" and name.endswith("k_proj")):
            yield f"model.{name}.bias", shape[:1]


_SHAPES = {
    "gpt2": _gpt2_shapes,
    "gemma3": _multimodal_shapes,
    **dict.fromkeys(["t5", "mt5"], _t5_shapes),
    **dict.fromkeys(["bart", "mbart", "marian", "m2m_100", "whisper"], _bart_shapes),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"], _llama_shapes),
}


def features(batch, bins=MEL_BINS, frames=FRAMES):
    """Returns seeded noise in the shape of a spectrogram."""
    return np.random.RandomState(0).normal(size=(batch, bins, frames)).astype(np.float32)


def _byte_tokenizer():
    """Token 4 + b is the byte b, in the printable alphabet that byte-level tokenizers use."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    names = ["<pad>", "</s>", "<unk>", "<s>"] + [
        chr(b if b in printable else next(others)) for b in range(256)
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "truncation": {
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "added_tokens": [
            {"id": i, "content": name, "special": True, **flags} for i, name in enumerate(names[:4])
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {name: i for i, name in enumerate(names)}, "merges": []},
    }


def write(folder, name, **changes):
    """Writes the checkpoint `name`, in two shards for Llama, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    config, rng = _SHARED | CONFIGS[name], np.random.RandomState(0)
    shapes = _SHAPES[config["model_type"]]
    tensors = {
        key: np.float32(rng.normal(len(shape) == 1 and key.endswith("weight"), 0.4, shape))
        for key, shape in shapes(config)
    }
    files = {
        "config.json": config | changes,
        "tokenizer.json": _byte_tokenizer(),
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE, "eos_token": "</s>"},
    }
    shards = dict.fromkeys(tensors, "model.safetensors")
    if config["model_type"] == "llama":
        shards = {
            key: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, key in enumerate(tensors)
        }
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": shards}
    for shard in set(shards.values()):
        save_file(
            {key: x for key, x in tensors.items() if shards[key] == shard},
            folder / shard,
            {"format": "pt"},
        )
    for filename, content in files.items():
        (folder / filename).write_text(json.dumps(content))
    return folder
