"""Losses, one file each. A file's name is the loss's, and its `PART` is a `Loss`."""
