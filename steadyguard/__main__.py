"""The `steadyguard` commands."""

import runpy
import sys

from steadyguard import SCRIPTS


def main(script: str = "run_all.py") -> None:
    sys.path.insert(0, str(SCRIPTS))
    runpy.run_path(str(SCRIPTS / script), run_name="__main__")


def export() -> None:
    main("export_adapter.py")


if __name__ == "__main__":
    main()
