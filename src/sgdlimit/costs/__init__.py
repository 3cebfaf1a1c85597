"""What work costs on a reference machine, and how it is cut into batches and jobs.

docs/performance.md names the machine. The estimates are fixed, so every machine cuts a study in the
same way. No key and no result depends on them.
"""
