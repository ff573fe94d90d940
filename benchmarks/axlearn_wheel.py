"""Imports the decoding module of axlearn's wheel, whose other modules no longer import."""

import importlib
import sys
import types

import jax
import numpy as np


def decoding():
    utils = types.ModuleType("axlearn.common.utils")
    vars(utils).update(Tensor=jax.Array, NestedTensor=dict, vectorized_tree_map=jax.tree.map)
    sys.modules[utils.__name__] = utils
    vars(np).setdefault("NINF", -np.inf)  # The wheel predates NumPy 2.
    return importlib.import_module("axlearn.common.decoding")
