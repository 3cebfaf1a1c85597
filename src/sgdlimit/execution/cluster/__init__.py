"""Running tasks on Dask. `connect` gives a pool of workers, and `execute` runs tasks on it."""
