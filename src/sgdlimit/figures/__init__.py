"""Figures and the report.

`charts.py` describes a figure as data, and `drawing.py` draws that with Matplotlib.
`bifurcations.py` turns branches of fixed points into such data. `methods.py` describes what a study
ran, with the help of `model_text.py` and `wording.py`. `equations.py` and `derived_odes.py`
typeset its models and their ODEs, `report.py` writes the page that shows it all, and
`typesetting.py` raises and lowers the powers and indices in their text.
"""
