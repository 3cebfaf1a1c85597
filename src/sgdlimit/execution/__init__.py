"""Running studies: what is stale, the workflow's jobs, and the Dask clusters that they use."""
