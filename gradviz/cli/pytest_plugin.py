"""Adds `pytest --gradviz`. Every pytest run loads this file, so it does nothing more until asked."""

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("gradviz").addoption(
        "--gradviz", action="store_true", help="trace each test, and fail it as `gradviz run --strict` would"
    )
    parser.getgroup("gradviz").addoption(
        "--gradviz-deep", action="store_true", help="the same, with the experiments of a deep trace"
    )


def pytest_configure(config: "pytest.Config") -> None:
    if config.getoption("gradviz") or config.getoption("gradviz_deep"):
        from gradviz.cli import pytest_hooks

        config.pluginmanager.register(pytest_hooks, "gradviz-hooks")
