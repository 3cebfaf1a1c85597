"""Cases, and making and measuring their runs.

A case (`case.py`) is one model, start and dimension. `solutions.py` solves its ODEs, `batch.py`
takes some of its seeds through their steps, and `measurements.py` records how far each run is from
the ODEs. Results are plain dicts of arrays, so nothing here knows of stores or clusters.
"""
