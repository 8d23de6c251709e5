import shutil

import pytest

from tests.support.faults import in_small_steps
from tests.support.instruments import SHORT, build_instruments, fit_and_run


@pytest.fixture(scope="session")
def instruments(tmp_path_factory):
    return build_instruments(tmp_path_factory.mktemp("instruments"))


@pytest.fixture(scope="session")
def small_run(instruments):
    """Eight questions on the planner, with no experiment yet."""
    with in_small_steps():
        return fit_and_run(instruments, "planner", instruments / "small", "--limit", 8, *SHORT)


@pytest.fixture
def run(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "run")
