import pytest

from gradviz.scratch.observer import Observer


@pytest.fixture
def observe(tmp_path):
    """Runs code under the scratch process's observer, but in this process, which has torch imported."""

    def run(code):
        path = tmp_path / "train.py"
        path.write_text(code)
        observer, error = Observer((), False, lambda: None), None
        observer.start()
        try:
            exec(compile(code, str(path), "exec"), {"__name__": "__main__"})
        except Exception as raised:
            error = raised
        observer.finish(error)
        return observer

    return run
