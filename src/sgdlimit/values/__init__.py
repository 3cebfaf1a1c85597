"""What a config's keys may hold, as types for pydantic: numbers, lists, sweeps and sections."""
