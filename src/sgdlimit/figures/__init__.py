"""Charts as data, their drawing, and the report."""
