"""Which cells a config needs, where they lie, and which reports they make."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fltest._base.errors import ConfigError, FLTestError
from fltest._base.seeds import stable_hash
from fltest.cell.environment import source_digest
from fltest.config.checks import FEWEST_SEEDS
from fltest.config.data import data_notices
from fltest.config.expansion import specs_in
from fltest.config.job import Job
from fltest.config.metrics import missing_metric
from fltest.config.sampling import Space
from fltest.config.schema import Config, notices
from fltest.config.spec import RunSpec, runs_users_code
from fltest.config.sweeps import sweeps_of
from fltest.pipeline.fingerprint import Fingerprints
from fltest.records.cells import (
    CHECKPOINT_FILE,
    FAILURE_FILE,
    METRICS_FILE,
    PROGRESS_FILE,
    TRACE_FOLDER,
    CellRecord,
    read_cell,
)
from fltest.records.inputs import Inputs
from fltest.records.reports import KINDS
from fltest.records.stored import is_intact
from fltest.reporting.folder import ReportFolder, hunt_subject, subject_of

RESULTS = "results"
OWN_FOLDER = ".snakemake/fltest"
SECRETS = f"{OWN_FOLDER}/secrets"  # a cluster's nodes share it, and no CI publishes it


@dataclass(frozen=True)
class Cell:
    """A spec, and its place under results/."""

    spec: RunSpec
    name: str  # the run_id and the fingerprint
    data_key: str
    audit: bool
    fingerprinted_at: int
    user_files: list[str]
    keep_trace: bool = False
    in_conda: bool = False
    repeat: bool = False
    place: str | None = None  # of a cell that is run alone, and not cached

    @property
    def folder(self) -> str:
        """Where its spec, log and record lie."""
        return self.place or f"{RESULTS}/{'repeats' if self.repeat else 'cells'}/{self.name}"

    @property
    def metrics(self) -> str:
        """The path of its record."""
        return f"{self.folder}/{METRICS_FILE}"

    @property
    def data_folder(self) -> str:
        """Where its prepared data lies."""
        return f"{RESULTS}/data/{self.data_key}"

    def repeated(self) -> "Cell":
        """Its repeat, for determinism."""
        return replace(self, repeat=True)

    def lay_out(self, *, afresh: bool = False, secrets_folder: str = SECRETS) -> None:
        """Write spec.json. An earlier result goes first, so that it can never stand in for this attempt."""
        for name in (METRICS_FILE, FAILURE_FILE, PROGRESS_FILE, *([CHECKPOINT_FILE] if afresh else [])):
            Path(self.folder, name).unlink(missing_ok=True)
        job = Job(
            spec=self.spec,
            data_dir=str(Path(self.data_folder).absolute()),
            audit=self.audit,
            repeat=self.repeat,
            keep_trace=self.keep_trace,
            fingerprinted_at=self.fingerprinted_at,
            user_files=self.user_files,
            in_conda=self.in_conda,
            is_cached=self.place is None,
            secrets_file=str(Path(secrets_folder, self.name).absolute()) if self.spec.secrets else None,
        )
        job.save(Path(self.folder))

    def is_cached(self) -> bool:
        """Whether its record is whole, and every file of the user's that it read is unchanged."""
        if not self.stored():
            return False
        inputs = Inputs.in_folder(Path(self.folder))
        return inputs.are_unchanged(self.spec.base_dir) if inputs else not runs_users_code(self.spec)

    def stored(self, file: str = METRICS_FILE) -> CellRecord | None:
        """None for a file that is absent, damaged, or another cell's, or lacks a wanted trace."""
        try:
            record = read_cell(f"{self.folder}/{file}")
        except (OSError, FLTestError):
            return None
        if self.keep_trace and file == METRICS_FILE and not Path(self.folder, TRACE_FOLDER).exists():
            return None
        is_whole = (record.status == "success") == (file == METRICS_FILE) and (record.audit is not None) == self.audit
        return record if is_whole and record.run_id == self.spec.run_id and is_intact(f"{self.folder}/{file}") else None


class Plan:
    """`command` is "run", "diff", "metamorphic", or "all" for whichever checks the config names.

    For "hunt", `specs` stand in place of the config's own, and `words` are the command that made them.
    With `only`, the runs of these ids alone are trained, and reported under another name.
    """

    def __init__(
        self,
        config: Config,
        command: str,
        output: str | Path = "reports",
        fingerprints: Fingerprints | None = None,
        *,
        keep_trace: bool = False,
        specs: list[RunSpec] | None = None,
        words: str | None = None,
        only: Collection[str] = (),
    ) -> None:
        self.config = config
        self.command, self.words = command, words
        self.config_file = str(config._source) if config._source.is_file() and not words else None
        self._keep_trace = keep_trace
        self._output, self._name = Path(output), config.name + "_only" * bool(only)
        self._fingerprints = fingerprints or Fingerprints(config._source)
        space = Space(config)
        self.specs = specs or specs_in(space)
        self.coverage = space.coverage()
        self.sweeps = [sweep for relation in config.testing.metamorphic for sweep in sweeps_of(config, relation)]
        if only:
            self._narrow(set(only))
        try:
            self.grid = self._cells(self.specs)
            self.points = self._cells(spec for sweep in self.sweeps for spec in sweep.specs)
        except FLTestError as error:
            raise ConfigError(config._source, str(error)) from None

    def _narrow(self, run_ids: set[str]) -> None:
        self.specs = [spec for spec in self.specs if spec.run_id in run_ids]
        self.sweeps = [sweep for sweep in self.sweeps if all(spec.run_id in run_ids for spec in sweep.specs)]
        points = [spec for sweep in self.sweeps for spec in sweep.specs]
        if unknown := run_ids - {spec.run_id for spec in (points if self.command == "metamorphic" else self.specs)}:
            problem = f"--only: it has no run {min(unknown)} to check; ids follow the settings, which may have changed"
            raise ConfigError(self.config._source, problem)

    def _cells(self, specs: Iterable[RunSpec]) -> list[Cell]:
        """Specs that share a run_id train and report once."""
        audit, prints = self.config.testing.audit.enabled, self._fingerprints
        cells: dict[str, Cell] = {}
        for spec in specs:
            if spec.run_id not in cells:
                name = f"{spec.run_id}-{prints.of(spec, audit=audit)}"
                cells[spec.run_id] = Cell(
                    spec,
                    name,
                    prints.data_key(spec),
                    audit,
                    prints.taken_at,
                    prints.user_files(spec),
                    self._keep_trace,
                    prints.in_conda(spec),
                )
        return list(cells.values())

    @cached_property
    def kinds(self) -> list[str]:
        """The reports that the command writes."""
        testing = self.config.testing
        if self.command in ("run", "metamorphic", "hunt"):
            return [self.command]
        parity = testing.differential.enabled and (self._can_compare or "differential" in testing.model_fields_set)
        wanted = {
            "run": True,
            "differential": parity,
            "determinism": testing.determinism.enabled,
            "metamorphic": self.command == "all" and bool(self.sweeps),
        }
        return [kind for kind in KINDS if wanted.get(kind)]

    @cached_property
    def _can_compare(self) -> bool:
        sizes = Counter(cell.spec.logical_key for cell in self.grid)
        return self.config.testing.differential.mode == "determinism" or max(sizes.values()) > 1

    def needs_repeats(self, kind: str) -> bool:
        """Whether that check trains each cell twice."""
        return kind == "determinism" or (
            kind == "differential" and self.config.testing.differential.mode == "determinism"
        )

    def cells_for(self, *kinds: str) -> list[Cell]:
        """The cells that these checks read, each once."""
        cells = list(self.grid) if set(kinds) - {"metamorphic"} else []
        if any(map(self.needs_repeats, kinds)):
            cells += [cell.repeated() for cell in self.grid]
        if "metamorphic" in kinds:
            cells += self.points
        return list({cell.folder: cell for cell in cells}.values())

    @cached_property
    def reports(self) -> ReportFolder:
        """Where its reports go."""
        subject = subject_of("config", self.config_file, self._output)
        if self.command == "hunt":
            subject = hunt_subject(self.specs[0].implementation, self._output)
        return ReportFolder(self._output, self._name, subject)

    @property
    def stem(self) -> str:
        """The start of its reports' paths."""
        return self.reports.stem

    def report_path(self, kind: str) -> str:
        """Where that check's JSON report goes."""
        return f"{self.stem}_{kind}.json"

    @cached_property
    def experiment(self) -> str:
        """Changes whenever a report of this config would."""
        cells = [(cell.name, cell.spec.run_name) for cell in (*self.grid, *self.points)]
        code = source_digest(
            "config/*.py", "pipeline/*.py", "testing/*.py", "reporting/*.py", "reporting/templates/*", "bundled/*.toml"
        )
        return stable_hash([self.config.model_dump_json(warnings=False), self.config_file, cells, code])

    def missing_packages(self) -> list[str]:
        """Advice for each package that a cell lacks."""
        specs = {
            (s.framework, s.python, s.engine, s.model_name, s.lora, s.device): s
            for s in (c.spec for c in self.cells_for(*self.kinds))
        }
        return list(dict.fromkeys(filter(None, map(self._fingerprints.missing_package, specs.values()))))

    def missing_metrics(self) -> list[str]:
        """A line for each comparison whose metric some run would not produce, or whose tolerance nothing gives."""
        problems = []
        for kind in {"differential", "determinism"}.intersection(self.kinds):
            check = getattr(self.config.testing, kind)
            reasons = (missing_metric(cell.spec, check.metric) for cell in self.grid)
            if "metric" in check.model_fields_set and (reason := next(filter(None, reasons), None)):
                problems.append(f"testing.{kind}.metric: {reason}")
        is_auto = "differential" in self.kinds and self.config.testing.differential.limit == "auto"
        if is_auto and len({cell.spec.seed for cell in self.grid}) < FEWEST_SEEDS:
            problems.append(f"testing.differential.tolerance: auto needs {FEWEST_SEEDS} seeds or more, as in [1, 2, 3]")
        return sorted(problems)

    @cached_property
    def merged_runs(self) -> dict[str, list[str]]:
        """By run_id, the names of further entries of `runs` that make the same cell, and so get no row."""
        names = defaultdict(list)
        for spec in self.specs:
            names[spec.run_id].append(spec.run_name)
        return {run_id: others for run_id, found in names.items() if (others := list(dict.fromkeys(found))[1:])}

    def notices(self) -> list[str]:
        """Lines on what the config says to no effect."""
        firsts = {cell.spec.run_id: cell.spec.run_name for cell in self.grid}
        pairs = Counter((other, firsts[run_id]) for run_id, others in self.merged_runs.items() for other in others)
        merged = [
            f"runs: {other} is the same as {first} in {count} cell(s), which train and report once"
            for (other, first), count in pairs.items()
        ]
        by_data = {(cell.data_key, cell.spec.data_distribution, cell.spec.num_clients): cell.spec for cell in self.grid}
        unused = dict.fromkeys(line for spec in by_data.values() for line in data_notices(spec))
        return [*notices(self.config), *unused, *merged]

    def check_runnable(self) -> None:
        """Raises what would make the command pointless, before anything trains."""
        problems = [*self.missing_packages(), *self.missing_metrics()]
        testing = self.config.testing
        if self.command == "metamorphic" and not self.sweeps:
            problems.append("testing.metamorphic: there is no relation to check; add one")
        if self.command == "diff" and not testing.determinism.enabled:
            if not testing.differential.enabled:
                problems.append("nothing to compare: testing.differential is not enabled; use `fltest run`")
            elif not self._can_compare:
                problems.append(
                    "nothing to compare: no two runs differ in framework, engine or interpreter alone; "
                    "add an entry to runs, or use `fltest run`"
                )
        if problems:
            raise ConfigError(self.config._source, *problems)
