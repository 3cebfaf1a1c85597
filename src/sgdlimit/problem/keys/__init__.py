"""The keys that describe a model, and the kinds of value that they take."""
