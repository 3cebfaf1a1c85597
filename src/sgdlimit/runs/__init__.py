"""A case and its identity, and running and measuring a batch of its seeds."""
