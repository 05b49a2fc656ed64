#!/usr/bin/env bash
# Runs a three-way grid with one crashing cell and an app on a one-machine SLURM, on loopback, and checks the report.
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. Starts and stops its own daemons.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
for program in munged slurmctld slurmd sbatch; do
    command -v $program >/dev/null || { echo "apt-get install slurmctld slurmd slurm-client munge" >&2; exit 2; }
done

work=$(mktemp -d)
chmod 755 "$work"
daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null; wait; rm -rf "$work"' EXIT
mkdir "$work"/{state,spool,bin,"my project"}
host=$(hostname -s)

export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=fltest
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
MinJobAge=600
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=4 RealMemory=12000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
EOF
# The executor drops SLURM_CONF before a job's inner srun.
printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$SLURM_CONF" "$(command -v srun)" >"$work/bin/srun"
chmod +x "$work/bin/srun"
export PATH=$work/bin:$PATH

(umask 077 && head -c 128 /dev/urandom >"$work/munge.key")
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" >"$work/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [ -S "$work/munge.socket" ] && break || sleep 0.1; done
slurmctld -D >"$work/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D >"$work/slurmd.log" 2>&1 &
daemons+=($!)
for _ in $(seq 30); do [ "$(sinfo -h -o %t 2>/dev/null)" = idle ] && break || sleep 1; done
[ "$(sinfo -h -o %t)" = idle ] || { tail "$work"/*.log >&2; exit 1; }

cd "$work/my project"
cat >grid.yaml <<EOF
name: grid
dataset: fashion_mnist_mini
dataset_partitions: 12
model_name: MLP
num_clients: 2
num_rounds: 2
client_lr: 0.05
timeout: 600
runs:
  - reference
  - flwr
  - nvflare
  - {name: crashing, attacks: [{name: "$root/tests/fixtures/misbehave.py:Client", params: {how: raises}}]}
  - {app: "$root/tests/fixtures/apps/numpy_app"}
EOF
cp grid.yaml saved.yaml

# The config is broken as soon as jobs are queued; they must not notice.
(until [ -n "$(squeue -h)" ]; do sleep 0.5; done && echo '{ half an edit' >grid.yaml) &
daemons+=($!)
status=0
snakemake --snakefile "$root/Snakefile" --profile "$root/profiles/slurm" --configfile grid.yaml || status=$?
[ $status = 1 ] && grep -q 'half an edit' grid.yaml || { echo "expected exit 1 after an edit, got $status" >&2; exit 1; }

# The same through the command: only the crashed cell is submitted again.
status=0
fltest diff saved.yaml --profile slurm || status=$?
[ $status = 1 ] || { echo "expected exit 1, got $status" >&2; exit 1; }

# Snakemake would submit an interpreter's path unquoted.
ln -s "$(python -c 'import sys; print(sys.prefix)')" "my env"
status=0
"my env/bin/python" -m fltest diff saved.yaml --profile slurm 2>refusal.txt || status=$?
[ $status = 2 ] && grep -q 'has no space' refusal.txt || { echo "expected a refusal, got $status" >&2; exit 1; }

squeue --states all --format '%i %T cpus=%C memory=%m limit=%l' | tee jobs.txt
python - <<'EOF'
from pathlib import Path

from fltest import read_report

report = read_report("reports/grid_differential.json")
assert [run.status for run in report.runs] == ["success"] * 3 + ["failed", "success"]
assert "the client broke" in report.runs[3].error
statuses = [outcome.status for outcome in report.outcomes]
assert statuses[:8] == ["PASS", "FAIL", "SKIP", "PASS", "PASS", "PASS", "FAIL", "PASS"] and "FAIL" not in statuses[8:]
jobs = Path("jobs.txt").read_text()
assert (jobs.count("COMPLETED"), jobs.count("FAILED"), jobs.count("cpus=2")) == (4, 2, 2)
print("the SLURM check passed")
EOF
