"""Targets, one file each. A file's `PART` is a `Target`."""
