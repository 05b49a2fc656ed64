"""Errors whose message is meant for the user, with no traceback."""

CANNOT_RUN, INTERRUPTED = 2, 130  # exit statuses; 1 is a failed check or cell


class FLTestError(Exception):
    """Something that the user can fix."""


class CannotRunError(FLTestError):
    """A user's code could not be tried, for a reason that says nothing against that code."""

    cannot_run = True


class PlannedFailureError(Exception):
    """A client fails because the config asks for it. The framework has to deal with that."""

    def __init__(self, text: str = "this client fails on purpose") -> None:
        super().__init__(text)


class ConfigError(FLTestError):
    """A config that cannot run. `problems` holds one line for each thing to fix."""

    def __init__(self, source: object, *problems: str) -> None:
        super().__init__(source, *problems)
        self.source = str(source)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "\n".join(f"{self.source}: {problem}" for problem in self.problems)


def plain_message(error: FLTestError | OSError) -> str:
    """The error as a line for the user."""
    if isinstance(error, FLTestError):
        return str(error)
    place = f"cannot use {error.filename}: " if error.filename else "cannot write: "
    return place + (error.strerror or str(error))
