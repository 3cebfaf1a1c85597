"""The cost model: the time and the memory that work takes, and how work is cut up because of them.

`durations` and `memory` estimate a case's seconds and bytes. They add up what an engine says of its
own step and what `theory.timing` says of one average. `batches` and `jobs` cut a study's seeds into
pieces of work, and `refusals` stops a call that could never finish.

Times are for a *reference machine*, a 2.6 GHz Ice Lake Xeon. The estimates are fixed, so every
machine cuts a study in the same way. No result, and no key in the cache, depends on them.
"""
