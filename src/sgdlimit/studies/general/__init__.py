"""The kinds of study that take any model, including one written as equations."""
