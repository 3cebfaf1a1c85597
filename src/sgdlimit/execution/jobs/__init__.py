"""The workflow's jobs. Each rule runs ``python -m sgdlimit.execution.jobs <rule> <inputs>``."""
