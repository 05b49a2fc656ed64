# Copy this folder and add your site's account and partition under default-resources.
executor: slurm
jobs: 200
latency-wait: 30
slurm-status-command: squeue # works without slurmdbd
slurm-init-seconds-before-status-checks: 5
