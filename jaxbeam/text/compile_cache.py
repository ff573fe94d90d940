"""Keeps the command's compiled programs on disk, for its next run."""

import os
import pathlib
import re
import warnings
from typing import Any

import jax

_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


def keep_programs() -> None:
    """Turns JAX's cache on, unless the user has. It changes settings of the whole process."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxbeam"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning

    # JAX compiles again if an entry was cut short, but never writes over it. Its warning names
    # only the function, so all entries of that function make way.
    def heal_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (match := re.match(_UNREADABLE, str(message))):
            return show(message, *details, **more)
        for entry in folder.glob(f"{match[1]}-*"):
            entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = heal_or_show
