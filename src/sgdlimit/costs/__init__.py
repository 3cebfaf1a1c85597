"""The cost model: what work takes on a reference machine, and how it is cut into batches and jobs.

An engine gives the time of its own step, and `theory.timing` that of one average. All else is
added up from those here. That machine is a 2.6 GHz Ice Lake Xeon. The estimates are fixed, so every
machine cuts a study in the same way. No key and no result depends on them.
"""
