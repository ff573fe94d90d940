"""A checkpoint's files, in a folder or on the Hugging Face hub. Only data is read, never code."""

import contextlib
import functools
import json
import math
import os
import pathlib
from typing import Any

import numpy as np
import safetensors

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or not supported."""


class Checkpoint:
    """Finds and reads the files of `name`, a folder or a hub repository."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._folder = pathlib.Path(name).expanduser()
        if not self._folder.is_dir():
            self._folder = self._download()

    def path(self, filename: str) -> pathlib.Path:
        """Returns a file that the checkpoint must have."""
        if not (path := self._folder / filename).is_file():
            raise CheckpointError(f"Checkpoint {self.name!r} has no {filename}.")
        return path

    def has(self, filename: str) -> bool:
        """Says whether the checkpoint has this file."""
        return (self._folder / filename).is_file()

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
        """Maps each tensor's name to its file."""
        if self.has(_INDEX) and not self.has(_WEIGHTS):
            files = set(self.json(_INDEX).get("weight_map", {}).values())
        elif self.has(_WEIGHTS):
            files = {_WEIGHTS}
        else:
            raise CheckpointError(
                f"Checkpoint {self.name!r} has no {_WEIGHTS}; pickle files such as "
                "pytorch_model.bin can run code and are never read, so convert it to safetensors."
            )
        return {name: file for file in files for name in self._open(file).keys()}  # noqa: SIM118

    @property
    def num_weights(self) -> int:
        """Counts the numbers in all tensors, without reading them."""
        files = {file: self._open(file) for file in set(self.tensors.values())}
        return sum(
            math.prod(files[file].get_slice(name).get_shape())
            for name, file in self.tensors.items()
        )

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads one tensor. The file is opened anew, so that no more of it stays in memory."""
        if name not in self.tensors:
            raise CheckpointError(f"Checkpoint {self.name!r} lacks the tensor {name!r}.")
        with self._open(self.tensors[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape or tensor.dtype.kind in "iub":
            raise CheckpointError(
                f"Tensor {name!r} of {self.name!r} is {tensor.dtype}{list(tensor.shape)}, but "
                f"config.json calls for floats of shape {list(shape)}."
            )
        return tensor

    def _open(self, filename: str) -> Any:
        try:
            return safetensors.safe_open(self.path(pathlib.Path(filename).name), "numpy")
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{filename} of {self.name!r} is truncated or damaged ({error}); fetch it again."
            ) from None

    def _download(self) -> pathlib.Path:
        import huggingface_hub  # Slow to import, and a folder does not need it.

        files = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]
        fetch = functools.partial(
            huggingface_hub.snapshot_download,
            self.name,
            allow_patterns=files,
            ignore_patterns=["*/*"],
        )
        # A complete earlier download needs neither the network nor a progress bar.
        with contextlib.suppress(OSError, ValueError):
            cached = pathlib.Path(fetch(local_files_only=True))
            if all(
                (cached / name).is_file() for name in ("config.json", "tokenizer.json", _WEIGHTS)
            ):
                return cached
        try:
            return pathlib.Path(fetch())
        except Exception as error:  # The hub's client raises several unrelated families.
            raise CheckpointError(
                f"Checkpoint {self.name!r} is not a folder, and could not be fetched from the hub "
                f"({type(error).__name__}); check the name and the network."
            ) from error
