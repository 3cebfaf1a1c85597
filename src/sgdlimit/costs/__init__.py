"""The cost model: the time and the memory that work takes, and how work is cut up because of them.

`durations` and `memory` estimate the seconds and bytes of a *case*, which is one model, start and
dimension. They add up what an engine says of its own step and what `theory.timing` says of one
average. `batches` and `jobs` cut a study's seeds into pieces of work, and `refusals` stops a call
that could never finish. For the plan alone, `forecast` corrects the estimates by the `trials` that
it times on this machine.

Times are for a *reference machine*, a 2.6 GHz Ice Lake Xeon. Their constants are rough fits to
measured times, and are not derived. They are fixed, so every machine cuts a study into the same
batches. No result, and no key in the cache, depends on them.
"""
