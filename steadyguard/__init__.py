"""The machinery behind the five numbered scripts."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
DATA = PACKAGE / "data"
# A wheel carries the scripts inside the package; a checkout keeps them beside it.
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent
__path__.append(str(SCRIPTS))  # so that `from steadyguard import common` works in both


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and what to do."""
