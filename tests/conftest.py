from apache_beam.testing.test_stream import TestStream
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.google",
    "tests.support.discovery",
    "tests.support.engines",
    "tests.support.clouds",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
TestStream.__test__ = False
