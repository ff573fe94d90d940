"""A checkpoint loads as transformers loads it, or is refused by name."""

import json
import math

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxbeam as jb
from jaxbeam.models import Checkpoint, CheckpointError, Dense, Table, Tensor, families, loading
from tests import tiny
from tests.tables import assert_same, recorded

_, CONFIGS = recorded("configs")


def edited(folder, name, edit, **changes):
    """Writes a tiny checkpoint in one file, with the tensors that `edit` makes of its own."""
    tensors = {}
    for path in list(tiny.write(folder, name, **changes).glob("model*")):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    save_file(edit(tensors), folder / "model.safetensors")
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): x for name, x in tensors.items()}


def with_copies(name, *others):
    return lambda tensors: tensors | {f"{x}.weight": tensors[f"{name}.weight"] for x in others}


def with_unused(name):
    return lambda tensors: tensors | {name: np.ones(3, np.int64)}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("t5", renamed("shared", "decoder.embed_tokens")),
        ("gated-t5", renamed("shared", "decoder.embed_tokens")),
        ("t5", with_copies("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")),
        (
            "t5",
            with_unused("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
        ),
        ("gpt2", renamed("", "transformer.")),
        ("gpt2", with_unused("h.0.attn.bias")),
        ("llama3", renamed("model.embed_tokens", "lm_head")),
        ("llama3", with_unused("model.layers.1.self_attn.rotary_emb.inv_freq")),
        ("bart", renamed("model.", "")),
        ("m2m100", renamed("model.shared", "lm_head")),
        ("marian", with_copies("model.shared", "model.encoder.embed_tokens", "lm_head")),
        ("whisper", with_copies("model.decoder.embed_tokens", "proj_out")),
        ("gemma3-multimodal", renamed("language_model.model.", "model.language_model.")),
    ],
)
def test_other_layouts_of_the_same_weights_give_the_same_model(tmp_path, tiny_model, name, edit):
    assert_same(jb.models.load(edited(tmp_path, name, edit)), tiny_model(name), atol=0)


def test_a_head_in_the_file_is_used_even_if_the_config_says_tied(tmp_path, tiny_model):
    tied = jb.models.load(tiny.write(tmp_path, "llama", tie_word_embeddings=True))
    assert_same(tied, tiny_model("llama"), atol=0)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type='bert'"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "architectures"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_embd": 32}, "calls for floats of shape"),
        ("gpt2", {"n_layer": 3}, "lacks the tensor"),
        ("gpt2", {"n_layer": 1}, "more layers"),
        ("gpt2", {"n_head": None}, "lacks 'n_head'"),
        ("gpt2", {"n_head": 0}, "n_head=0"),
        ("gpt2", {"n_head": 3}, "n_head=3"),
        ("llama", {"hidden_size": "16"}, "hidden_size='16'"),
        ("t5", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("t5", {"num_decoder_layers": 1}, "more layers"),
        ("llama3", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.type='yarn'"),
        ("llama3", {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps='1e-5'"),
        ("bart", {"decoder_layers": 1}, "more layers"),
        ("mbart", {"is_encoder_decoder": False}, "is_encoder_decoder"),
        ("whisper", {"num_mel_bins": 128}, "conv1.weight"),
        ("qwen2", {"max_window_layers": "all"}, "max_window_layers='all'"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3", {"use_sliding_window": False}, "use_sliding_window"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3-multimodal", {"text_config": {"head_dim": -1}}, "text_config.head_dim=-1"),
    ],
)
def test_bad_configs(tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        jb.models.load(tiny.write(tmp_path, name, **changes))


def test_bad_files(tmp_path):
    edited(tmp_path, "gpt2", lambda x: x | {"wte.weight": x["wte.weight"].astype(np.int8)})
    with pytest.raises(CheckpointError, match="quantised"):
        jb.models.load(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match="truncated"):
        jb.models.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        jb.models.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({})[:-1])
    with pytest.raises(CheckpointError, match="not a JSON object"):
        jb.models.load(tmp_path)
    with pytest.raises(CheckpointError, match="not a folder"):
        jb.models.load(tmp_path / "missing")
    with pytest.raises(CheckpointError, match="is a folder, and has no revision"):
        jb.models.load(tmp_path, revision="main")
    with pytest.raises(ValueError, match="dtype"):
        jb.models.load(tmp_path, "float8")


def test_a_registered_family_loads(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "mine", None)  # so that it is forgotten afterwards
    describe = families.FAMILIES["gpt2"].describe
    jb.models.register("mine", jb.models.Family(describe, ["Mine"]))
    model = jb.models.load(tiny.write(tmp_path, "gpt2", model_type="mine", architectures=["Mine"]))
    assert jax.tree.structure(model) == jax.tree.structure(tiny_model("gpt2"))
    with pytest.raises(TypeError, match="Family"):
        jb.models.register("mine", describe)


def num_weights(described):
    if isinstance(described, Dense):
        parts = described.parts
        return described.inputs * sum(parts.values()) + sum(parts[x] for x in described.biased)
    if isinstance(described, Table):
        return described.vocab_size * described.d_model
    return math.prod(described.shape) if isinstance(described, Tensor) else 0


@pytest.mark.parametrize("name", CONFIGS)
def test_published_configs_and_defaults_describe_the_model_of_transformers(tmp_path, name):
    case = CONFIGS[name]
    (tmp_path / "config.json").write_text(json.dumps(case["config"]))
    config, blueprint = loading.describe(Checkpoint(tmp_path))
    assert sum(map(num_weights, jax.tree.leaves(vars(blueprint)))) == case["weights"]
    assert sum(x.attention.window or 0 for x in blueprint.decoder.layers) == case["windows"]
    assert config.get("eos_token_id", None) == case["eos"]
