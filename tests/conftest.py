import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """A folder with `data/` and `guard-files/`: third-party material that is not part of this project."""
    if not os.environ.get("STEADYGUARD_TEST_DATA"):
        pytest.skip("set STEADYGUARD_TEST_DATA to run the tests on third-party data")
    return Path(os.environ["STEADYGUARD_TEST_DATA"])
