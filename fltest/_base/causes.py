"""The catalogue of causes: for each way of failing, what it means, why it matters and how to fix it.

A cause is declared once, in the file of the check or the definition that finds it, and that puts it into the catalogue.
Advice, `fltest explain`, the manual's list and the validation of `testing.expected` all come from here.
"""

from typing import Self

CATALOGUE: dict[str, "Cause"] = {}
# Why it matters, for the many causes that matter in the same way.
WRONG_MODEL = "The global model is silently not the algorithm's, so its results and guarantees do not hold."
WRONG_BUFFERS = "Buffers such as BatchNorm's statistics are silently wrong, which shows most in evaluation."
WRONG_TRAINING = "The clients do not train what the experiment says that they train."
LOST_PRIVACY = "The privacy that is claimed is not given."
NO_LEARNING = "The federation learns little or nothing from its clients, and no error says so."


class Cause(str):
    """A cause's stable name, as reports store it, with its explanation.

    `is_never_meant` marks a result that no algorithm would want, so it fails a strategy that has no definition too.
    `is_vague` marks one that describes a result, and that many different faults can give.
    """

    means: str
    matters: str
    fix: str
    is_never_meant: bool
    is_vague: bool
    family: "Cause | None"  # the entry that stands for this one and its like in the manual

    def __new__(
        cls,
        name: str,
        means: str,
        matters: str,
        fix: str,
        *,
        is_never_meant: bool = False,
        is_vague: bool = False,
        family: "Cause | None" = None,
    ) -> Self:
        """Make the cause, and enter it into the catalogue."""
        if name in CATALOGUE:
            raise ValueError(f"the cause {name} is declared twice")
        cause = CATALOGUE[name] = super().__new__(cls, name)
        cause.means, cause.matters, cause.fix = means, matters, fix
        cause.is_never_meant, cause.is_vague, cause.family = is_never_meant, is_vague, family
        return cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy is the plain name, since the catalogue holds each cause once."""
        return str, (str.__str__(self),)
