"""Reading and checking a config, all of it before any job starts.

`yamlfile.py` reads the text, and `schema.py` checks it and makes its studies.
"""
