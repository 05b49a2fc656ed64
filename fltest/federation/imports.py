"""Users' files that a cell loads although no import statement names them, as through importlib or sys.path."""

import sys
from collections.abc import Iterator
from pathlib import Path

from fltest._base.sources import file_digest, is_installed, own_package
from fltest.config.backends import known_packages
from fltest.config.job import Job
from fltest.config.spec import code_references


class ImportWatcher:
    """Looks at the modules that this process has loaded since it last looked."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch = job, scratch
        self._references = code_references(job.spec)
        self._seen = {"__main__", "__mp_main__"}

    def new_files(self) -> Iterator[tuple[str, str]]:
        """Each one's path, from the config's folder if it lies there, and its digest."""
        if not self._references:
            return
        job, known, own = self._job, known_packages(), set(map(own_package, self._references))
        for name in list(sys.modules.keys() - self._seen):
            self._seen.add(name)
            top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if (
                top in known
                or not isinstance(file, str)
                or (is_installed(file) and top not in own)
                or file in job.user_files
            ):
                continue
            path = Path(file).absolute()
            if path.is_file() and not path.is_relative_to(self._scratch):
                was_edited = job.fingerprinted_at is not None and path.stat().st_ctime_ns > job.fingerprinted_at
                shown = path.relative_to(job.spec.base_dir) if path.is_relative_to(job.spec.base_dir) else path
                yield str(shown), "edited while it ran" if was_edited else file_digest(path)
