import gc
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from bayes_cardio.cli import GC_THRESHOLD  # imports no NumPy

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests themselves run in parallel
# A shell's background job ignores Ctrl-C, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(GC_THRESHOLD)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def is_xdist_worker(config):
    return hasattr(config, "workerinput")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_file: xdist starts this test's file before the others")
    config.option.loadscopereorder = False  # xdist would sort the files by test count alone


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Start the slowest files first, so that the workers finish at about the same time."""
    if is_xdist_worker(config):
        slow_files = {item.path for item in items if item.get_closest_marker("slow_file")}
        test_counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path not in slow_files, -test_counts[item.path]))


@pytest.fixture(scope="session", autouse=True)
def shared_compilation(pytestconfig, tmp_path_factory):
    if not is_xdist_worker(pytestconfig):
        yield
        return
    from tests import compilation  # imports NumPy, so it must follow the settings above

    shared_directory = tmp_path_factory.getbasetemp().parent  # of this run's workers
    with compilation.lock_density_compilation(shared_directory):
        compilation.run_unclaimed_warm_ups(shared_directory)
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of reference data that is stored next to the checkout."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs ../shared/data")
    return directory


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI: {report.longrepr}"
    return report
