import os
import signal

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
