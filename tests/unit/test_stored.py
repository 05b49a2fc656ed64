"""What users stored with a released FLTest. The fixtures are never regenerated."""

import json

import pytest
from helpers import FIXTURES

from fltest import FLTestError, read_cell, read_report
from fltest.reporting.overview import Overview
from fltest.reporting.page import html_page

VERSION_1 = FIXTURES / "format_1"
CELLS = sorted(VERSION_1.glob("results/cells/*/*.json"))
REPORTS = sorted(VERSION_1.glob("reports/*.json"))


def test_version_1_opens_whole():
    assert (len(CELLS), len(REPORTS)) == (4, 3)
    for read, files in ((read_cell, CELLS), (read_report, REPORTS)):
        for file in files:
            assert read(file).model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())


def test_version_1_still_renders(tmp_path):
    page = html_page("stored", Overview([read_report(file) for file in REPORTS]), tmp_path)
    assert "weighted by examples" in page
    assert "rounds_monotonic" in page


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
