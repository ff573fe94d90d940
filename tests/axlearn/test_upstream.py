"""Runs the decoding tests in axlearn's wheel against ours, where it is installed (--no-deps)."""

import importlib.util
import pathlib
import sys
import types

import jax
import pytest

from jaxbeam.axlearn import decoding

pytestmark = pytest.mark.slow

WHEEL = importlib.util.find_spec("axlearn")
# These call private helpers, pass the older `out_of_prompt`, or need a vocabulary file.
LEFT_OUT = (
    "test_gather_beams",
    "test_beam_init",
    "test_merge_prefixes",
    "test_sample_decode_init",
    "test_sample_decode_with_complex",
)


def upstream_tests():
    utils = types.SimpleNamespace(Tensor=jax.Array, NestedTensor=dict)
    common = types.SimpleNamespace(decoding=decoding, utils=utils)
    stand_ins = {
        "axlearn.common": common,
        "axlearn.common.utils": utils,
        "seqio": None,
        "tensorflow": None,
    }
    path = pathlib.Path(WHEEL.submodule_search_locations[0], "common/decoding_test.py")
    spec = importlib.util.spec_from_file_location("decoding_test", path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in or types.ModuleType(name))
        spec.loader.exec_module(module)
    for name in dir(module.DecodeTest):
        if name.startswith(LEFT_OUT) or name.removeprefix("test_stop_on_subsequence").isdigit():
            delattr(module.DecodeTest, name)
    return module.DecodeTest


if WHEEL is None:
    pytest.skip("axlearn is not installed", allow_module_level=True)
TestUpstream = upstream_tests()
