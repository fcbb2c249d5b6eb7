import gc
import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test files run side by side, where threads would only get in each other's way.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """As the command line does. Otherwise each collection scans all of TensorFlow, and all earlier tests' graphs."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def small_logs(tmp_path_factory):
    """Simulated logs with times, tags, numbers and a harmful channel."""
    from cctl_tf.dataset.simulator import Simulation

    return Simulation(6000, 2500, users=150, items=60).write(tmp_path_factory.mktemp("logs"))
