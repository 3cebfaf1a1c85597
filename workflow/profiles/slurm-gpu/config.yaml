# The slurm profile, for studies with `device: cuda`. See docs/gpu.md.
executor: slurm
jobs: 100
# A simulate job runs one Dask worker for each of its GPUs, and needs a core for each.
max-threads: 4
set-resources:
  simulate:
    gpu: 1
# A retried job goes on from its checkpoints.
retries: 2
slurm-requeue: true
rerun-incomplete: true
latency-wait: 60
show-failed-logs: true
