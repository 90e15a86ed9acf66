"""Format 2."""

import base64
import json
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradviz
from gradviz.model import packing, storage
from tests.render.samples import overwritten_weight
from tests.test_storage import is_refused_or_can_be_shown, json_values, seeded, slots

SAMPLES = Path(__file__).parent / "samples"
PACKED = packing.pack(storage.to_json_data(overwritten_weight()))
BULK = zlib.decompress(base64.b64decode(PACKED["packed"]))


def holding(bulk):
    return json.dumps(PACKED | {"packed": base64.b64encode(zlib.compress(bulk, 1)).decode()}).encode()


def test_the_two_samples_are_one_trace():
    assert json.loads((SAMPLES / "format-2.gradtrace").read_text())["format"] == 2
    plain, packed = (gradviz.load(SAMPLES / f"format-{number}.gradtrace").to_dict() for number in (1, 2))
    assert packed == plain
    assert packed["findings"][0]["graph"]["nodes"][0]["op"]


def test_a_packed_trace_reads_back_the_same_and_its_findings_stay_readable():
    assert storage.decode(storage.encode(PACKED)) == overwritten_weight()
    assert PACKED["findings"][0]["title"] == overwritten_weight().findings[0].title


@settings(seeded, max_examples=80)
@given(st.data(), json_values)
def test_one_wrong_packed_value_never_crashes_the_reader(choices, value):
    bulk = json.loads(BULK)
    holder, key = choices.draw(st.sampled_from(list(slots(bulk))))
    holder[key] = value
    assert is_refused_or_can_be_shown(holding(json.dumps(bulk).encode()))


@pytest.mark.parametrize(
    ("bulk", "cause"),
    [
        (lambda: b" " * (packing.MAX_UNPACKED_BYTES + 1) + BULK, "beyond the limit"),
        (lambda: b"[" + b"{}," * (packing.MAX_UNPACKED_VALUES // 2) + b"{}]", "beyond the limit"),
        (lambda: b'{"fields": {"extra": ' + b"[" * 10**6, "damaged"),
        (lambda: BULK[:-1], "damaged"),
    ],
    ids=["bytes", "values", "depth", "truncated"],
)
def test_expansion_is_bounded(bulk, cause):
    with pytest.raises(gradviz.TraceFileError, match=cause):
        storage.decode(holding(bulk()))
