import pytest


@pytest.fixture(params=["at once", "late"])
def reading(request, monkeypatch):
    """Numbers are read as on the CPU, and then late as on a device."""
    if request.param == "late":
        monkeypatch.setattr("gradviz.capture.measure.numbers.reads_at_once", lambda tensor: False)
    return request.param
