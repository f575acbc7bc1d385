"""The machinery behind the five numbered scripts."""

from pathlib import Path

DATA = Path(__file__).parent / "data"


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and what to do."""
