"""Running work on Dask: which cluster, which tasks, and their progress."""
