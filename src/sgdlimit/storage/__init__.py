"""What is stored: variables, provenance, the batch cache and the Zarr store."""
