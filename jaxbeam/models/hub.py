"""Fetches some of a repository's files from the Hugging Face hub, or finds them in its cache."""

import contextlib
import functools
import pathlib
from collections.abc import Sequence

import huggingface_hub
from huggingface_hub import errors

from jaxbeam.models.errors import CheckpointError

_PARTLY_CACHED = "is only partly cached, and the hub cannot be reached; load it once while online"


def fetch(name: str, revision: str | None, patterns: Sequence[str]) -> pathlib.Path:
    """Returns a folder, named after its commit, with every file that matches `patterns`."""
    download = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=list(patterns)
    )
    # A complete earlier download needs neither the network nor a progress bar.
    if _is_listed(name, revision):
        with contextlib.suppress(OSError, ValueError):
            return pathlib.Path(download(local_files_only=True))
    try:
        folder = pathlib.Path(download())
        # Without the hub, its client hands over whatever is cached. Going on without this file
        # could lose the EOS ids.
        if _is_listed(name, revision) or _is_known(name, folder.name, "generation_config.json"):
            return folder
    except Exception as error:  # The hub's client raises several unrelated families.
        raise CheckpointError(f"Checkpoint {name!r} {_reason(error, revision)}.") from error
    raise CheckpointError(f"Checkpoint {name!r} {_PARTLY_CACHED}.")


def _is_listed(name: str, revision: str | None) -> bool:
    """Says whether the cache knows the repository's files, and so can tell which it lacks."""
    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # Older clients keep no such list.
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
            return bool(huggingface_hub.get_cached_repo_tree(name, revision=revision))
    return False


def _is_known(name: str, commit: str, filename: str) -> bool:
    """Says whether a file is cached or, as the client notes when it asks, does not exist."""
    with contextlib.suppress(errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(name, filename, revision=commit)
    return huggingface_hub.try_to_load_from_cache(name, filename, revision=commit) is not None


def _reason(error: Exception, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"is gated: ask for access on its page on the hub, and {log_in}"
        case errors.RepositoryNotFoundError():
            return f"is not a folder, nor on the hub; check the name or, if it is private, {log_in}"
        case errors.RevisionNotFoundError():
            return f"has no revision {revision!r}; give a branch, a tag or a commit"
        case errors.LocalEntryNotFoundError() if hasattr(error, "snapshot_path"):
            return _PARTLY_CACHED
    return (
        f"is not a folder, and could not be fetched from the hub ({type(error).__name__}); check "
        "the name and the network"
    )
