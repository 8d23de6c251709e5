import os
from pathlib import Path

import pytest

PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"
LONGEST_FILES = ("test_ray_pool.py", "test_kills.py", "test_manual.py", "test_resuming.py")


@pytest.fixture(scope="session", autouse=True)
def own_record_of_locations(tmp_path_factory):
    """The hub's cache stays where it is."""
    import huggingface_hub.constants

    os.environ["HF_HOME"] = huggingface_hub.constants.HF_HOME
    os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(Path.home() / ".cache/ms-playwright"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    elif item.get_closest_marker("slow") and not os.environ.get("FORELENS_SLOW_TESTS"):
        pytest.skip("set FORELENS_SLOW_TESTS=1 to run the slowest tests")
    if item.get_closest_marker("large_model") and not os.environ.get("FORELENS_LARGE_MODELS"):
        pytest.skip("set FORELENS_LARGE_MODELS=1 to download Qwen3-8B")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on a GPU where there is one."""
    return request.param


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return PUBLIC_DATA


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Qwen3 with no thinking mode, on disk."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-qwen3")


@pytest.fixture(scope="session")
def smollm2():
    from forelens import load_model

    return load_model(dtype="float32")


@pytest.fixture(scope="module", autouse=True)
def charts_only_in_their_own_tests(request):
    """Drawing takes most of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("report", "formats"):
            patch.setattr("forelens.report.plots._rendered", lambda _: [])
        yield
