"""The values and blocks that a config holds, read as people write them."""
