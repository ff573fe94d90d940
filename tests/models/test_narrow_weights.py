"""Weights that lose nothing in bfloat16 stay so, and are multiplied with float32's accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxbeam as jb
from jaxbeam.core import machine
from jaxbeam.models import products
from tests import tiny
from tests.tables import assert_same


def rounded(folder, name, stored_as=np.float32, but=None):
    for path in tiny.write(folder, name).glob("*.safetensors"):
        tensors = {
            key: x.astype(jnp.bfloat16).astype(stored_as) for key, x in load_file(path).items()
        }
        if but in tensors:
            tensors[but][-1, -1] = 1 + 2**-9
        save_file(tensors, path)
    return folder


@pytest.fixture
def load(monkeypatch):
    def load(folder, is_fast, memory=2**40, **options):
        monkeypatch.setattr(machine, "multiplies_bfloat16", lambda: is_fast)
        monkeypatch.setattr(machine, "memory_bytes", lambda: memory)
        return jb.models.load(folder, **options)

    return load


def dtypes(model):
    return [x.dtype.name for x in jax.tree.leaves(model) if x.ndim == 2]


@pytest.mark.parametrize("stored_as", [np.float32, np.float16, jnp.bfloat16])
def test_they_stay_narrow_where_that_is_faster_or_memory_is_short(tmp_path, load, stored_as):
    folder = rounded(tmp_path, "llama3", stored_as)
    assert set(dtypes(load(folder, is_fast=False))) == {"float32"}
    assert set(dtypes(load(folder, is_fast=False, memory=1000))) == {"bfloat16"}
    model = load(folder, is_fast=True)
    assert set(dtypes(model)) == {"bfloat16"}
    assert model.params["head"]["exact"] is model.params["embedding"]


def test_one_weight_that_needs_more_bits_keeps_its_matrix_wide(tmp_path, load):
    folder = rounded(tmp_path, "llama", but="model.layers.1.self_attn.v_proj.weight")
    assert dtypes(load(folder, is_fast=True)).count("float32") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gated-t5", "llama3"])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_beams": 12}, {"shortlist": range(0, 200, 3)}],
    ids=["few", "many", "shortlist"],
)
def test_results_are_those_of_float32(tmp_path, load, name, keywords):
    folder = rounded(tmp_path, name)
    narrow, wide = (
        jb.beam_search(load(folder, x, bake_weights=x), tiny.PROMPTS, max_new_tokens=8, **keywords)
        for x in (True, False)
    )
    assert_same(narrow, wide, 2e-4)


def test_a_product_and_its_gradient_keep_sixteen_bits():
    rng = np.random.default_rng(0)
    x, by_output = rng.normal(size=(3, 500)), rng.normal(size=(40, 500)).astype(jnp.bfloat16)
    expected = x @ by_output.astype(float).T

    def loss(x):
        y = products.project(x, {"exact": jnp.asarray(by_output)})
        return (y**2).sum() / 2, y

    gradient, _ = jax.jit(jax.grad(loss, has_aux=True))(np.float32(x))
    for ours, exact in (
        (jax.jit(loss)(np.float32(x))[1], expected),
        (gradient, expected @ by_output.astype(float)),
    ):
        assert np.abs(ours - exact).max() < 1e-5 * np.abs(exact).max()
