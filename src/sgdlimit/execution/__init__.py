"""Running studies: the workflow's jobs, the Dask clusters that they use, and what is up to date.

Snakemake runs a few jobs for each study (`jobs/`). A job that computes cuts its work into `tasks`,
which run in its own process or on a `cluster`. `in_memory` runs the same work for `sl.sweep`, with
no Snakemake and no files. The other modules serve the `sgdlimit` command and the Snakefile.
"""
