# Each job of the workflow is a Slurm job. See docs/hpc.md.
executor: slurm
jobs: 100
# Cores for one job, each of which runs a Dask worker. At most what one node has.
max-threads: 16
# A retried job goes on from its checkpoints.
retries: 2
slurm-requeue: true
rerun-incomplete: true
latency-wait: 60
show-failed-logs: true
