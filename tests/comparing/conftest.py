from tests.kinds.conftest import one_thread  # noqa: F401
