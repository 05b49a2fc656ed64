"""What users stored with a released FLTest. The fixtures are never regenerated."""

import json

import pytest
from helpers import FIXTURES, data_of

from fltest import FLTestError, read_cell, read_report
from fltest.records.stored import is_intact
from fltest.reporting.overview import Overview
from fltest.reporting.page import html_page
from fltest.trace.stored import open_trace

VERSION_1 = FIXTURES / "format_1"


@pytest.mark.parametrize(("version", "counts"), [(1, (4, 3)), (2, (5, 5))])
def test_each_version_opens_whole(version, counts):
    folder = FIXTURES / f"format_{version}"
    cells, reports = list(folder.glob("results/cells/*/*.json")), list(folder.glob("reports/*.json"))
    assert (len(cells), len(reports)) == counts
    for read, files in ((read_cell, cells), (read_report, reports)):
        for file in files:
            assert read(file).model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())
            assert is_intact(file)


@pytest.mark.parametrize(("version", "shown"), [(1, "rounds_monotonic"), (2, "the plain mean")])
def test_each_version_still_renders(tmp_path, version, shown):
    reports = sorted(FIXTURES.glob(f"format_{version}/reports/*.json"))
    page = data_of(html_page("stored", Overview([read_report(file) for file in reports]), tmp_path))
    assert "weighted by examples" in page
    assert shown in page


def test_a_stored_trace_opens_whole():
    (round,) = open_trace(FIXTURES / "format_2" / "trace").rounds()
    assert [(reply.client, reply.weight, reply.arrays["w"].tolist()) for reply in round.replies] == [
        (0, 3, [2, 2, 2]),
        ("site b", 1, [6, 2, -2]),
    ]
    assert (round.model["w"].tolist(), round.result["w"].tolist(), round.result["count"]) == ([1, 2, 3], [3, 2, 1], 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99, "history": "new"}, "later FLTest"),
        ({"history": {}}, "damaged"),
        ({"final": 3}, "damaged"),
        ({"final": {"weights_digest": "a"}}, "accuracy is missing"),
    ],
)
def test_what_cannot_be_read_is_refused(change, message, tmp_path):
    stored = json.loads(next(VERSION_1.glob("results/cells/*/metrics.json")).read_bytes())
    (tmp_path / "metrics.json").write_text(json.dumps(stored | change))
    with pytest.raises(FLTestError, match=message):
        read_cell(tmp_path / "metrics.json")
