"""Which exact weights a name stands for, found without loading them."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from steadyguard import UserError
from steadyguard.files import jobs

WAITS = (2, 10)  # seconds before each new try. The hub's client retries a lost connection, but not every 5xx reply.


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def fetch(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """`load(name, **options)`, tried again while the hub is at fault. A failure becomes a message with the fix."""
    waits = list(WAITS)
    while True:
        try:
            return load(name, **options)
        except (OSError, ValueError, HfHubHTTPError) as error:
            refusals = [cause for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)]
            if waits and any(refusal.response.status_code >= 500 for refusal in refusals):
                time.sleep(waits.pop(0))
                continue
            if any(isinstance(refusal, GatedRepoError) for refusal in refusals):
                raise UserError(
                    f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
                ) from error
            raise UserError(
                f"Cannot load {name}. Check the name, your connection and `hf auth login`, or give a local folder "
                f"with safetensors weights. ({first_line(error)})"
            ) from error


def revision(name: str) -> str:
    """A hub model's commit, or the hash of a folder."""
    return jobs.digest(Path(name)) if Path(name).is_dir() else _commit(name)


def at_revision(name: str, wanted: str) -> str:
    """What to load to get `name` as it was when `revision` gave `wanted`."""
    if Path(name).is_dir() and not jobs.unchanged(Path(name), wanted):
        raise UserError(f"{name} has changed since the adapter was trained. Give the earlier one with --weights.")
    if Path(name).is_dir() or _commit(name) == wanted:
        return name
    patterns = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
    return fetch(snapshot_download, name, revision=wanted, allow_patterns=patterns)


@cache
def _commit(name: str) -> str:
    return Path(fetch(hf_hub_download, name, filename="config.json")).parent.name
