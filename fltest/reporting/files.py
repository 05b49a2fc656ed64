"""Writing the pages of an experiment."""

from pathlib import Path

from fltest.records.reports import PAGES
from fltest.reporting.exports import junit_xml, summary_csv, tidy_csv
from fltest.reporting.folder import PAGES_GROUP, ReportFolder
from fltest.reporting.overview import Overview
from fltest.reporting.page import html_page


def write_pages(name: str, overview: Overview, folder: ReportFolder) -> None:
    """Write the HTML page, the CSV files and the JUnit XML."""
    contents: tuple[str | bytes, ...] = (
        html_page(name, overview, Path(folder.stem).parent),
        tidy_csv(overview),
        junit_xml(name, overview),
        summary_csv(overview),
    )
    folder.withdraw(PAGES_GROUP)
    for suffix, content in zip(PAGES, contents, strict=True):
        folder.write(folder.page(suffix), content, PAGES_GROUP)
