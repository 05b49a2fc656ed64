"""The figures of `fltest hunt`: what it finds, how fast, and whether it raises false alarms.

python benchmarks/hunt.py [findings] [planted] [classes] [schedulers] [peers] [speed] [share] [alarms]
"""

import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from harness import BIN, machine, timed

import fltest
from fltest.commands.selftest import FAULTS, KNOBS_FOR, PLANTED_IN, planted_cases
from fltest.config.environments import folder_of
from fltest.strategies import STRATEGIES
from fltest.testing.known import known_findings

HERE = Path(__file__).parent
SEEDS = (1, 2, 3)
PEERS = ("ring", "random_ring", "swarm", "slow_swarm")
QUIET_ROUNDS = 100_000
SPEED_ROUNDS = 3000


def hunted(folder: Path, *flags: object) -> tuple[dict[str, Any], float]:
    seconds = timed(folder, "fltest", "hunt", *flags, allow_failure=True).seconds
    return json.loads((folder / "reports" / "hunt_hunt.json").read_bytes()), seconds


def failures(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [outcome for outcome in report["outcomes"] if outcome["status"] == "FAIL"]


def counted(report: dict[str, Any], key: str) -> int:
    if crashed := [(run["folder"], run["error"]) for run in report["runs"] if run["error"]]:
        sys.exit(f"cells did not finish: {crashed}")
    return sum(run["audit"]["hunt"][inputs][key] for run in report["runs"] for inputs in ("ordinary", "hostile"))


def findings(folder: Path) -> bool:
    is_met = True
    for seed in SEEDS:
        report, seconds = hunted(folder, "--seed", seed)
        found = failures(report)
        hunted_for = {key for key, known in known_findings().items() if known.is_hunted}
        missed = hunted_for - {key for one in found for key in one["evidence"].get("known", [])}
        shown = {key for one in found if "reproducer" in one["evidence"] for key in one["evidence"].get("known", [])}
        new = [one["name"] for one in found if "known" not in one["evidence"]]
        bare = [one["name"] for one in found if "reproducer" not in one["evidence"]]
        print(f"seed {seed}: {seconds:.0f} s, {counted(report, 'rounds'):,} rounds, {len(found)} failures")
        print(f"  of {len(hunted_for)} findings, missed: {sorted(missed)}; new: {new}; no reproducer: {bare}")
        print(f"  findings with no reproducer at all: {sorted(hunted_for - shown)}")
        is_met &= hunted_for <= shown
    return is_met


def planted(folder: Path) -> bool:
    backends = {f"{PLANTED_IN[framework]}:{fault}": fault for framework, fault in planted_cases()}
    by_strategy: dict[str, list[str]] = defaultdict(list)
    for backend, fault in backends.items():
        strategy = KNOBS_FOR.get(fault, {}).get("strategy", "fedavg")
        by_strategy[json.dumps(strategy)] += ["--framework", backend]
    reports = [hunted(folder, "--strategy", strategy, *flags)[0] for strategy, flags in by_strategy.items()]
    causes: dict[str, list[str]] = {backend: [] for backend in backends}
    for outcome in (one for report in reports for one in failures(report)):
        causes[outcome["evidence"]["framework"]].append(outcome["evidence"]["cause"])
    missed = {backend: found for backend, found in causes.items() if FAULTS[backends[backend]][2] not in found}
    print(f"{len(backends) - len(missed)} of {len(backends)} planted faults named; not named: {missed}")
    return not missed


def classes(folder: Path) -> bool:
    """Hunt the asynchronous and cyclic classes that the default hunt does not run."""
    alone, constant = "{name: fedbuff, params: {buffer_size: 1}}", "{name: fedbuff, params: {staleness: constant}}"
    appfl = {
        "FedCompassAggregator": ["fedasync", "fedbuff"],
        "FedQueueAggregator": [constant],
        "ServerFedAsynchronous": [alone],
        **{f"ServerFed{name}": ["fedbuff", constant] for name in ("Buffer", "Compass", "CompassMom", "CompassNova")},
    }
    hunts = [("appfl", f"{HERE / 'appfl_classes.py'}:{name}", strategies) for name, strategies in appfl.items()]
    hunts += [
        ("nvflare", "nvflare.app_common.workflows.cyclic:Cyclic", ["cyclic"]),
        ("flwr_legacy", f"{HERE / 'flower_classes.py'}:FedXgbCyclic", ["cyclic"]),
        ("fluke", f"{HERE / 'fluke_classes.py'}:Aggregate", ["{name: fedasync, params: {staleness: constant}}"]),
        *(("fluke", f"{HERE / 'fluke_classes.py'}:{policy}", ["cyclic"]) for policy in ("Last", "Random")),
    ]
    for framework, name, strategies in hunts:
        flags = [word for strategy in strategies for word in ("--strategy", strategy)]
        (own := folder / name.rpartition(":")[2]).mkdir()  # another class's report would get another name
        report, _ = hunted(own, "--framework", framework, "--implementation", name, *flags)
        print(f"{name.rpartition(':')[2]}: {counted(report, 'passed')} of {counted(report, 'rounds')} rounds passed")
        for one in failures(report):
            script = "" if "reproducer" in one["evidence"] else " (no reproducer)"
            print(f"  {one['name'].rpartition(':' + name.rpartition(':')[2])[2]}{script}")
    return True


def schedulers(folder: Path) -> bool:
    """Hunt APPFL's schedulers that follow the clock."""
    subprocess.run([folder_of("appfl") / "bin" / "python", HERE / "appfl_schedulers.py"], cwd=folder, check=True)
    return True


def peers(folder: Path) -> bool:
    """Audit NVFlare's swarm and its ring among the sites, on its simulator and with replies that are made up."""
    for seed, (kind, transfer) in enumerate(itertools.product(PEERS, ("FULL", "DIFF"))):
        command = [sys.executable, "job.py", kind, transfer, str(seed)]
        strategy = "cyclic" if kind.endswith("ring") else "fedavg"
        result = fltest.audit(HERE / "peer_job", command=command, strategy=strategy, output=folder / str(seed))
        print(f"{kind}, {transfer}: {len(result.runs[0].audit.error_over_bound)} rounds judged")
        for failure in result.failures:
            print(f"  {failure.detail.splitlines()[0]}")
    return True


def speed(folder: Path) -> bool:
    report, _ = hunted(folder, "--framework", "flwr", "--strategy", "fedavg", "--rounds", SPEED_ROUNDS)
    rate = counted(report, "rounds") / report["runs"][0]["audit"]["seconds"]
    timed(folder, "python", HERE / "flower_floor.py", SPEED_ROUNDS)
    floor = float((folder / "benchmark.log").read_text().split()[-1])
    print(
        f"Flower's FedAvg: {rate:.0f} audited rounds a second on a core; Flower alone {floor:.0f} ({rate / floor:.2f})"
    )
    return rate >= 200


def share(folder: Path) -> bool:
    """Sample a default hunt's stacks. Each belongs to FLTest or to a framework, whichever has the innermost frame."""
    stacks, owners = folder / "stacks", Counter[str]()
    profile = (
        "record",
        "--subprocesses",
        "--nonblocking",
        "--full-filenames",
        "--rate=5",
        "--format=raw",
        "-o",
        stacks,
    )
    timed(folder, "py-spy", *profile, "--", BIN / "fltest", "hunt", allow_failure=True)
    own = re.escape(str(Path(fltest.__file__).parent))
    for line in stacks.read_text().splitlines():
        if found := re.findall(rf"\((?:{own}/|[^;]*/site-packages/(flwr|nvflare|appfl|pfl|fluke)/)", line):
            owners[found[-1] or "fltest"] += int(line.split()[-1])
    print(f"FLTest's own share of a default hunt: {owners['fltest'] / owners.total():.2f} of {dict(owners)}")
    return bool(owners)  # a figure, which must not keep `make benchmark` from the others


def alarms(folder: Path) -> bool:
    is_met = True
    for backend in ("reference", f"{HERE / 'plain.py'}:run"):
        names = [name for name, one in STRATEGIES.items() if backend == "reference" or one.timing == "rounds"]
        strategies = [word for name in names for word in ("--strategy", name)]
        report, _ = hunted(
            folder, "--framework", backend, *strategies, "--rounds", math.ceil(QUIET_ROUNDS / len(names))
        )
        for outcome in failures(report):
            print(outcome["name"], outcome["detail"], sep="\n")
        reasons: Counter[str] = Counter()
        for run in report["runs"]:
            for inputs in ("ordinary", "hostile"):
                reasons.update(run["audit"]["hunt"][inputs]["unjudged"])
        print(f"{Path(backend).name}: {len(failures(report))} alarms in {counted(report, 'rounds'):,} rounds")
        print(f"  {counted(report, 'passed'):,} passed; not judged: {reasons.most_common(4)}")
        is_met &= not failures(report)
    return is_met


if __name__ == "__main__":
    print(machine())
    parts = [
        part
        for part in (findings, planted, classes, schedulers, peers, speed, share, alarms)
        if part.__name__ in (sys.argv[1:] or [part.__name__])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if all([part(Path(scratch)) for part in parts]) else 1)  # noqa: C419  every part runs
