"""The state at which runs and ODEs start, given by overlaps, by weights or by a recipe."""
