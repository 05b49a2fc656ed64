"""Which combinations of the lists are run: all, a covering set, or a random draw."""

import itertools
import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fltest._base.errors import ConfigError
from fltest._base.seeds import derive_seed
from fltest.config.knobs import written
from fltest.config.resolve import CONSTRAINED_KNOBS, build_spec, problems_of
from fltest.config.schema import Config, axes, first_values

MAX_CELLS = 100_000
MAX_TUPLES = 20_000  # covering more takes minutes

Row = dict[str, int]  # for each listed knob, the place of its value


class Space:
    """The product of a config's lists, which is never built unless it is asked for."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.axes = axes(config)
        if config.fuzz.method != "grid":
            # A sample must not depend on the order in which values were written.
            self.axes = {name: sorted(values, key=_canonical) for name, values in self.axes.items()}
        self.size = math.prod(map(len, self.axes.values()))
        self.strength = min(config.fuzz.strength, len(self.axes))
        self.constrained = [name for name in self.axes if name in CONSTRAINED_KNOBS]
        self._shared = first_values(config)
        self._problems: dict[tuple[int, ...], list[str]] = {}

    def knobs(self, row: Row) -> dict[str, Any]:
        """The knob values of one row."""
        return self._shared | {name: self.axes[name][place] for name, place in row.items()}

    def product(self, names: list[str] | tuple[str, ...]) -> Iterator[Row]:
        """Every combination of these knobs."""
        for places in itertools.product(*(range(len(self.axes[name])) for name in names)):
            yield dict(zip(names, places, strict=True))

    def problems(self, row: Row) -> list[str]:
        """Why a row cannot run; empty if it can."""
        key = tuple(row[name] for name in self.constrained)
        if key not in self._problems:
            knobs = self.knobs({name: row[name] for name in self.constrained})
            found = [problems_of(self.config, run, knobs | run.overrides()) for run in self.config.runs]
            self._problems[key] = list(dict.fromkeys(itertools.chain(*found)))
        return self._problems[key]

    def size_problem(self) -> str | None:
        """Why the space is too large to expand, if it is."""
        fuzz = self.config.fuzz
        runs = sum(math.prod(map(len, run.run_config.values())) for run in self.config.runs)
        if runs > MAX_CELLS:
            return f"runs: their lists make {runs:,} cells and the limit is {MAX_CELLS:,}"
        if fuzz.method == "pairwise":
            combined = math.prod(len(self.axes[name]) for name in self.constrained)
            if self.tuple_count > MAX_TUPLES or combined > MAX_CELLS:
                return "fuzz: there are too many combinations to cover; lower strength or use method random"
        elif (cells := min(self.size, fuzz.budget or self.size) * runs) > MAX_CELLS:
            fix = "lower fuzz.budget" if fuzz.budget else "sample them with `fuzz: {method: pairwise}`"
            return f"the lists make {cells:,} cells and the limit is {MAX_CELLS:,}; {fix}"
        return None

    @cached_property
    def rows(self) -> list[Row]:
        """The combinations to run."""
        if self.config.fuzz.method == "grid" or not self.axes:
            return list(self.product(list(self.axes)))
        rows = self._covering() if self.config.fuzz.method == "pairwise" else self._drawn()
        rows = list(itertools.islice(rows, self.config.fuzz.budget))
        if not rows:
            reasons = self.problems(dict.fromkeys(self.axes, 0))
            raise ConfigError(self.config._source, *(f"no combination can run: {why}" for why in reasons))
        return rows

    def _drawn(self) -> Any:
        """A Fisher-Yates shuffle of the product's indices, carried out only as far as it is read."""
        moved: dict[int, int] = {}
        seen = set()
        for draw in range(min(self.size, 1000 + 100 * (self.config.fuzz.budget or 0))):
            number = sum(derive_seed(self.config.fuzz.seed, "draw", draw, word) << 63 * word for word in range(4))
            place = draw + number % (self.size - draw)
            index, moved[place] = moved.get(place, place), moved.get(draw, draw)
            row = {}
            for name, values in self.axes.items():
                index, row[name] = divmod(index, len(values))
            if not self.problems(row):
                knobs = self.knobs(row)
                specs = [build_spec(self.config, "", run, knobs | run.overrides()) for run in self.config.runs]
                if (ids := tuple(spec.run_id for spec in specs)) not in seen:
                    seen.add(ids)
                    yield row

    def _covering(self) -> Any:
        import covertable

        rule = {"operator": "fn", "requires": self.constrained, "evaluate": lambda row: not self.problems(row)}
        has_clashes = len(self._possible_parts) < len(list(self.product(self.constrained)))
        made = covertable.make(
            {name: list(range(len(values))) for name, values in self.axes.items()},
            strength=self.strength,
            salt=str(self.config.fuzz.seed),
            constraints=[rule] if has_clashes and self._possible_parts else None,
        )
        rows = [row for row in made if not self.problems(row)]
        # The library's greedy search can give up on a tuple that few rows may hold.
        covered = {part for row in rows for part in self._tuples_of(row)}
        for part, row in self._possible_tuples.items():
            if part not in covered:
                rows.append(row)
                covered.update(self._tuples_of(row))
        return rows

    @cached_property
    def tuple_count(self) -> int:
        """How many tuples of values a covering set must hold at most."""
        sizes = [len(values) for values in self.axes.values()]
        return sum(map(math.prod, itertools.combinations(sizes, self.strength)))

    def _tuples_of(self, row: Row) -> Iterator[tuple[tuple[str, int], ...]]:
        return itertools.combinations([(name, row[name]) for name in self.axes], self.strength)

    @cached_property
    def _possible_parts(self) -> list[Row]:
        return [row for row in self.product(self.constrained) if not self.problems(row)]

    @cached_property
    def _possible_tuples(self) -> dict[tuple[tuple[str, int], ...], Row]:
        """Each tuple of values that some possible config holds, with one such config."""
        found = {}
        for names in itertools.combinations(self.axes, self.strength):
            bound = [name for name in names if name in self.constrained]
            parts = {tuple(part[name] for name in bound): part for part in self._possible_parts}
            for row in self.product(names):
                part = parts.get(tuple(row[name] for name in bound))
                if part is not None:
                    found[tuple(row.items())] = dict.fromkeys(self.axes, 0) | part | row
        return found

    def coverage(self) -> str:
        """A sentence on how much of the space the rows cover."""
        method = self.config.fuzz.method
        text = f"{method}: {len(self.rows):,} of {self.size:,} configs"
        if method == "grid" or not self.axes:
            return text
        covered = len({part for row in self.rows for part in self._tuples_of(row)})
        kind = "value pairs" if self.strength == 2 else f"{self.strength}-tuples of values"
        if method == "pairwise":
            return f"{text}, covering {covered:,} of {len(self._possible_tuples):,} possible {kind}"
        return f"{text}, covering {covered:,} of {self.tuple_count:,} {kind}"


def _canonical(value: Any) -> str:
    return json.dumps(written(value), sort_keys=True)
