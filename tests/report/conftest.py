import pytest

from tests.report.samples import HOSTILE, HOSTILE_NAMES, reported, with_experiments
from tests.support.browser import chromium
from tests.support.synthetic_runs import write_synthetic_run


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """An ordinary run, with both experiments."""
    folder = write_synthetic_run(tmp_path_factory.mktemp("runs") / "plain", preset="replication")
    return reported(folder, change=with_experiments)


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    folder = write_synthetic_run(
        tmp_path_factory.mktemp("runs") / "=hostile",
        len(HOSTILE) + 8,
        texts=HOSTILE,
        kinds=HOSTILE_NAMES,
        lenses=("logit", *HOSTILE_NAMES),
        layers=2,
    )
    return reported(folder)
