"""Which exact weights a name stands for, found without loading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from steadyguard import UserError
from steadyguard.files import jobs


@contextmanager
def reaching(name: str) -> Iterator[None]:
    """Turn a failure to fetch or open the model `name` into a message that says what to do."""
    try:
        yield
    except (OSError, ValueError, HfHubHTTPError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise UserError(
                f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
            ) from error
        raise UserError(
            f"Cannot load {name}. Check the name, your connection and `hf auth login`, or give a local folder "
            f"with safetensors weights. ({str(error).strip().splitlines()[0][:200]})"
        ) from error


def revision(name: str) -> str:
    """A hub model's commit, or the hash of a folder."""
    return jobs.digest(Path(name)) if Path(name).is_dir() else _commit(name)


def at_revision(name: str, wanted: str) -> str:
    """What to load to get `name` as it was when `revision` gave `wanted`."""
    if revision(name) == wanted:
        return name
    if Path(name).is_dir():
        raise UserError(f"{name} has changed since the adapter was trained. Give the earlier one with --weights.")
    with reaching(name):
        return snapshot_download(
            name, revision=wanted, allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
        )


@cache
def _commit(name: str) -> str:
    with reaching(name):
        return Path(hf_hub_download(name, "config.json")).parent.name
