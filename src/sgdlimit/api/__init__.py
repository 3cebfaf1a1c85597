"""The public functions, which `sgdlimit/__init__.pyi` exports.

Each checks its arguments, calls the layers below, and labels the arrays that come back as an xarray
Dataset. Their docstrings are the manual's reference.
"""
