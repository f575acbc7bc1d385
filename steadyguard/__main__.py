"""The `steadyguard` command: run_all.py, which a wheel carries inside the package and a checkout keeps beside it."""

import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent


def main() -> None:
    sys.path.insert(0, str(SCRIPTS))
    runpy.run_path(str(SCRIPTS / "run_all.py"), run_name="__main__")


if __name__ == "__main__":
    main()
