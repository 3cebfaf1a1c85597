"""The kinds of study that test a law from another paper."""
