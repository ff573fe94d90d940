"""A checkpoint's files, in a folder or on the Hugging Face hub. Only data is read, never code."""

import functools
import glob
import json
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors

from jaxbeam.models.errors import CheckpointError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ALL_BUT_WEIGHTS = (
    _INDEX,
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "target_vocab.json", "merges.txt", "normalizer.json", "bpe.codes", "dict.txt"),
    *("spiece.model", "sentencepiece*.model", "spm*.model", "source.spm", "target.spm"),
    *("tekken.json", "tiktoken.model", "chat_template.*", "additional_chat_templates/*.jinja"),
)


class Checkpoint:
    """Finds and reads the files of `name`, a folder or a hub repository.

    Args:
        name: A folder, or a name such as "openai-community/gpt2".
        revision: A branch, tag or commit of a repository. By default, "main".

    Attributes:
        folder: Has the config, tokenizer and preprocessor files. The weights are only downloaded
            when they are first read.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self.folder = pathlib.Path(name).expanduser()
        self._is_on_hub = not self.folder.is_dir()
        if self._is_on_hub:
            self.folder = self._fetch(revision, _ALL_BUT_WEIGHTS)
        elif revision is not None:
            raise CheckpointError(f"{self.name!r} is a folder, and has no revision {revision!r}.")

    def path(self, filename: str) -> pathlib.Path:
        """Returns a file that the checkpoint must have."""
        if not (path := self.folder / filename).is_file():
            raise CheckpointError(f"Checkpoint {self.name!r} has no {filename}.")
        return path

    def has(self, filename: str) -> bool:
        """Says whether the checkpoint has this file."""
        return (self.folder / filename).is_file()

    def json(self, filename: str, required: bool = True) -> dict[str, Any]:
        """Returns a JSON file's content, or {} for a missing one that is not required."""
        if not required and not self.has(filename):
            return {}
        content = self.path(filename).read_bytes()
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"{filename} of {self.name!r} is not a JSON object: {error}."
            ) from None

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        """Maps each tensor's name to its file. Where an index says so, no shard is downloaded."""
        self._download([_WEIGHTS])
        if self.has(_WEIGHTS):
            return dict.fromkeys(self._open(_WEIGHTS).keys(), _WEIGHTS)
        if self.has(_INDEX):
            files = self.json(_INDEX).get("weight_map", {})
            return {name: pathlib.Path(file).name for name, file in files.items()}
        advice = (
            'If a pull request on the hub converts it, give its number as revision="refs/pr/N"'
            if self._is_on_hub
            else "Convert it"
        )
        raise CheckpointError(
            f"Checkpoint {self.name!r} has no {_WEIGHTS}; pickle files such as pytorch_model.bin "
            f"can run code and are never read. {advice}, or load it with transformers and call "
            "save_pretrained."
        )

    @property
    def num_weights(self) -> int:
        """Counts the numbers in all tensors."""
        return sum(math.prod(shape) for shape, _ in self._headers.values())

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a tensor of floats. This downloads the weights, but reads none."""
        if name not in self._headers:
            raise CheckpointError(f"Checkpoint {self.name!r} lacks the tensor {name!r}.")
        shape, dtype = self._headers[name]
        if dtype not in ("F64", "F32", "F16", "BF16"):
            raise CheckpointError(
                f"Tensor {name!r} of {self.name!r} is {dtype}; quantised weights are not supported."
            )
        return shape

    def tensor(self, name: str) -> np.ndarray:
        """Reads one tensor. The file is opened anew, so that no more of it stays in memory."""
        self.shape(name)
        with self._open(self.tensors[name]) as file:
            return file.get_tensor(name)

    @functools.cached_property
    def _headers(self) -> dict[str, tuple[tuple[int, ...], str]]:
        filenames = sorted(set(self.tensors.values()))
        self._download(filenames)
        parts = {
            name: file.get_slice(name)
            for filename, file in zip(filenames, map(self._open, filenames), strict=True)
            for name in file.keys()  # noqa: SIM118
            if self.tensors.get(name) == filename
        }
        return {name: (tuple(x.get_shape()), x.get_dtype()) for name, x in parts.items()}

    def _open(self, filename: str) -> Any:
        try:
            return safetensors.safe_open(self.path(filename), "numpy")
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{filename} of {self.name!r} is truncated or damaged ({error}); fetch it again."
            ) from None

    def _download(self, filenames: Sequence[str]) -> None:
        if self._is_on_hub and not all(map(self.has, filenames)):
            # By its commit, so that the weights belong to the config even if the branch has moved.
            self._fetch(self.folder.name, list(map(glob.escape, filenames)))

    def _fetch(self, revision: str | None, patterns: Sequence[str]) -> pathlib.Path:
        from jaxbeam.models import hub  # Slow to import, and a folder does not need it.

        return hub.fetch(self.name, revision, patterns)
