from tests.tasks.conftest import generate  # noqa: F401
