"""Rules, one file each. A file's `PART` is a `Rule`."""
