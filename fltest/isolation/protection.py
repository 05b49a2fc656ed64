"""The strongest protection of the user's files that this kernel offers, and what a replay adds to it.

With an overlay, the code sees the whole file system and changes only a layer of its own. With Landlock, it runs in a
mirror of the file system, and the kernel refuses a write that goes around the mirror. With neither, an app still runs
from a copy of its folder, and is given no made-up input.
"""

import errno
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from fltest.isolation import landlock, network, overlay, seccomp
from fltest.isolation.downloads import CACHE_VARIABLES, Downloads
from fltest.isolation.mirror import Mirror
from fltest.isolation.monitor import CHANGES, Use

NO_PROTECTION = (
    "this system offers neither an overlay in a user namespace nor Landlock, so made-up inputs could reach your "
    "files; run FLTest on Linux 5.19 or later"
)
_END_OF_RUN = "end-of-run"  # in the scratch folder; its time parts the real run from the probes
_CLOCK_TICK = 0.011  # seconds; files that change within one have the same time
_OVERLAYS_LIMITS = (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY)


class Means(Enum):
    """How the kernel keeps a process from the user's files."""

    OVERLAY = auto()
    LANDLOCK = auto()
    NONE = auto()


def _works_in_a_fork(attempt: Callable[[], object]) -> bool:
    """A refusal may come halfway, when a process has already lost its old rights."""
    if (child := os.fork()) == 0:
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _strongest_means(scratch: Path, layer: Path) -> Means:
    """Try each. If it is the overlay, this process then has mounts of its own, and `layer` can hold one."""

    def in_view() -> None:
        overlay.enter_namespace()
        overlay.mount_memory(layer)
        overlay.try_overlay_in(layer)
        overlay.View(layer, [scratch]).enter(scratch)
        network.forbid_connections()

    def in_landlock() -> None:
        landlock.forbid_writes([])
        seccomp.listen([])

    if not _works_in_a_fork(in_view):
        return Means.LANDLOCK if _works_in_a_fork(in_landlock) else Means.NONE
    overlay.enter_namespace()
    try:
        overlay.try_overlay_in(layer)
    except OSError:
        overlay.mount_memory(layer)
    return Means.OVERLAY


class Protection:
    """A cell's supervisor makes it, and its fork enters it. `app` is the app's folder, if the code is an app."""

    entered: "Protection | None" = None  # by this process, or by the one that it was forked from

    def __init__(self, scratch: Path, app: Path | None = None) -> None:
        self._scratch, self._layer, self._app = scratch.resolve(), scratch.resolve() / "layer", app
        self._layer.mkdir()
        self.means = _strongest_means(self._scratch, self._layer)
        self._home = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111  never raises
        self._downloads = Downloads(app) if app else None
        self._shared_before = set(map(str, landlock.SHARED_MEMORY.glob("*")))
        self._refused: list[str] = []
        needed = [self._scratch, *([app, self._home] if app else [])]
        self._tree = overlay.View(self._layer, needed) if self.means is Means.OVERLAY else Mirror(self._layer)

    def lay_out(self, app_files: Iterable[Path], *, with_own_downloads: bool) -> bool:
        """Prepare the layer for the app, and return whether it holds downloads that an earlier audit of it kept."""
        assert self._app and self._downloads
        self._tree.open_way(self._app)
        if isinstance(self._tree, overlay.View):
            self._tree.open_way(self._home)
            self._tree.adopt(self._app)
        else:
            # A script's own path must not lead out of the mirror. Without Landlock, no other file's may.
            for path in app_files:
                is_needed = self.means is Means.NONE or path.suffix == ".py" or path.is_dir()
                if is_needed and not (path.is_symlink() and path.is_dir()):
                    self._tree.make_own(self._tree.twin_of(path))
        return self._downloads.lay_out(self._tree.open_way, with_own=with_own_downloads)

    def seen(self, real: Path) -> Path:
        """Return the path under which the protected code finds a file."""
        return self._tree.twin_of(real) if isinstance(self._tree, Mirror) and self._app else real

    def with_real_paths(self, text: str) -> str:
        """Return a path or a message of the protected code's, with the user's files named as the user knows them."""
        return text.replace(str(self._tree.files), "")

    def enter(self) -> None:
        """Protect the user's files from this process and all its descendants, for good."""
        if isinstance(self._tree, overlay.View):
            here = Path.cwd()
            self._tree.enter(self._scratch)
            os.chdir(here)
        elif self.means is Means.LANDLOCK:
            landlock.forbid_writes([self._scratch])
        if self._app:
            self._move_to_app(self._app)
        Protection.entered = self

    def _move_to_app(self, app: Path) -> None:
        os.chdir(self.seen(app))
        os.environ["PWD"] = str(self.seen(app))
        if self.means is Means.LANDLOCK:
            named = {name: Path(os.environ[name]).expanduser() for name in CACHE_VARIABLES if os.environ.get(name)}
            twins = {name: self.seen(folder.resolve()) for name, folder in (named | {"HOME": self._home}).items()}
            os.environ.update({name: str(twin) for name, twin in twins.items()})
        elif self.means is Means.OVERLAY:
            folder = overlay.temporary_folder_near(app)
            if folder and re.fullmatch(r"[\w/.-]{1,40}", str(folder), re.ASCII):  # sockets need a short path
                folder.mkdir(exist_ok=True)
                os.environ["TMPDIR"], tempfile.tempdir = str(folder), None

    @property
    def uses_to_observe(self) -> tuple[Use, ...]:
        """Under Landlock, the mirror must hear of a change before it is made."""
        return (*CHANGES, Use.LOOK) if self.means is Means.LANDLOCK else ()

    def observe(self, use: Use, path: str) -> int:
        """Make room in the mirror for a use of a path. Return an errno if Landlock would wrongly allow it, or 0."""
        if not isinstance(self._tree, Mirror) or use is Use.READ:
            return 0
        is_twin, file = path.startswith(f"{self._tree.files}/"), Path(path)
        with suppress(OSError):
            # A folder that is looked at gets a twin, so that a path which is resolved stays in the mirror.
            if is_twin and (use is not Use.LOOK or (file.is_symlink() and file.is_dir())):
                self._tree.make_own(file, follows_last=use is not Use.ENTRY)
        if use is Use.LOOK or path.startswith("/dev/std") or not path.startswith("/"):
            return 0
        real = Path(os.path.realpath(file.parent), file.name) if use is Use.ENTRY else Path(os.path.realpath(file))
        if real.is_relative_to(self._scratch) or real.is_relative_to("/proc") or real.is_char_device():
            return 0
        if real.is_relative_to(landlock.SHARED_MEMORY):
            if self._shared_before.isdisjoint(map(str, (real, *real.parents))):
                return 0
        elif use is Use.ENTRY and real.is_dir():  # Landlock lets `mkdir -p` learn that it exists
            return 0
        self._refused.append(str(real))
        return errno.EACCES

    def obstacle(self, error: str) -> str | None:
        """Say how the protection itself has caused the code's error, if it has."""
        if self.means is Means.OVERLAY and any(os.strerror(number) in error for number in _OVERLAYS_LIMITS):
            return "FLTest's overlay cannot take that change; let the app write it inside its own folder"
        if path := next((path for path in reversed(self._refused) if Path(path).name in error), None):
            return (
                f"FLTest did not let it change {path}, since this system allows no user namespace for an overlay; "
                "give the app a relative path, or allow user namespaces"
            )
        return None

    def close(self) -> None:
        """Keep what the app has downloaded. All protected processes must have ended."""
        if self._downloads:
            mark = self._scratch / _END_OF_RUN
            before = mark.stat().st_ctime_ns if mark.exists() else math.inf
            self._downloads.keep(self._tree.files, self._scratch, before)
        if self._layer.is_mount():
            overlay.unmount(self._layer)


def allows_made_up_inputs() -> bool:
    """Whether the kernel keeps this process from the user's files."""
    return Protection.entered is not None and Protection.entered.means is not Means.NONE


def end_real_run() -> None:
    """From now on, this process may be given made-up inputs: it reaches no service, and no download is kept."""
    assert Protection.entered and allows_made_up_inputs()
    time.sleep(_CLOCK_TICK)
    (Protection.entered._scratch / _END_OF_RUN).touch()
    network.cut_off()


def isolate_fork(pipes: Collection[int]) -> None:
    """Make this fork fit for made-up inputs while the real run goes on. It keeps only these pipes."""
    assert Protection.entered and allows_made_up_inputs()
    if Protection.entered.means is Means.OVERLAY:
        overlay.add_throwaway_layer(Protection.entered._scratch)
    network.cut_off(pipes_but=pipes)
