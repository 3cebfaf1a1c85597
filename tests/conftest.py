import contextlib
import os
import signal
import sys

# Before NumPy loads: tests run side by side, and more threads would only contend.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Before Dask loads, for the workers that tests start: its profiler can deadlock Python 3.11.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"

import hypothesis
import pytest

# A shell starts a job in the background with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("helpers", "against_plain")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

# No cache in these modules depends on which means are closed, and their kernels are slow to trace.
_KEPT_CACHES = tuple(
    f"sgdlimit.theory.means.{name}"
    for name in ("averages", "closed_forms", "quadrature", "recognition", "sobol")
)


def _forget_how_means_are_taken():
    for name, module in list(sys.modules.items()):
        if name.startswith("sgdlimit.theory"):
            for value in vars(module).values():
                is_own_cache = hasattr(value, "cache_clear") and value.__module__ == name
                if is_own_cache and not name.startswith(_KEPT_CACHES):
                    value.cache_clear()


@contextlib.contextmanager
def _closed_forms_off():
    from sgdlimit.theory.means.closed_forms.expansion import Expansion
    from sgdlimit.theory.means.closed_forms.terms import TooLargeError

    def refuse(*_):
        raise TooLargeError("this test has switched the closed forms off")

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Expansion, "value", refuse)
            _forget_how_means_are_taken()
            yield
    finally:
        _forget_how_means_are_taken()


@pytest.fixture
def no_closed_forms():
    """Make this process sample every mean that the rules of `closed_forms` would give. Factored
    steps and the labels' series stay as they are."""
    with _closed_forms_off():
        yield


@pytest.fixture
def closed_forms_off():
    """Return a context manager that does what `no_closed_forms` does, for a part of a test."""
    return _closed_forms_off


@pytest.fixture(params=["closed", "sampled"])
def with_and_without_closed_forms(request):
    """Run a test as it is, and again with `no_closed_forms`."""
    if request.param == "sampled":
        request.getfixturevalue("no_closed_forms")
