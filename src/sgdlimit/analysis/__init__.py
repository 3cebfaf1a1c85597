"""From the runs of a study to its verdicts.

`result.py` reads one case's results. `bootstrap.py` turns its seeds into estimates with intervals,
and `exponents.py` and `learning_curves.py` make the statistics that studies need. `claims.py` holds
an estimate against what the theory expects, and `verdicts.py` puts the outcome in words.
"""
