"""The `steadyguard` commands. A wheel carries the scripts inside the package; a checkout keeps them beside it."""

import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent


def main(script: str = "run_all.py") -> None:
    sys.path.insert(0, str(SCRIPTS))
    runpy.run_path(str(SCRIPTS / script), run_name="__main__")


def export() -> None:
    main("export_adapter.py")


if __name__ == "__main__":
    main()
