# The same as the profile slurm. With either, a study that has `device: cuda` asks for a GPU.
executor: slurm
jobs: 100
max-threads: 16
# A retried job goes on from its checkpoints.
retries: 2
slurm-requeue: true
rerun-incomplete: true
latency-wait: 60
show-failed-logs: true
