"""The workflow's jobs. Each rule runs ``python -m sgdlimit.jobs <rule> <request>``."""
