"""Reading and checking a config, all of it before any job starts."""
