"""Writing the pages of an experiment."""

from pathlib import Path

from fltest._base.files import write_atomically
from fltest.records.reports import PAGES
from fltest.reporting.exports import junit_xml, summary_csv, tidy_csv
from fltest.reporting.overview import Overview
from fltest.reporting.page import html_page


def write_pages(name: str, overview: Overview, stem: str) -> None:
    """The HTML page, the CSV files and the JUnit XML, at `stem` with their suffixes."""
    contents: tuple[str | bytes, ...] = (
        html_page(name, overview, Path(stem).parent),
        tidy_csv(overview),
        junit_xml(name, overview),
        summary_csv(overview),
    )
    for suffix, content in zip(PAGES, contents, strict=True):
        write_atomically(Path(stem + suffix), content)
