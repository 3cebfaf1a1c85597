"""The noise of SGD's steps, and the fluctuations about the ODE that it causes.

`linearisation.py` and `fluctuations.py` give the Gaussian law of small deviations from the ODE.
`closed_covariance.py` gives them the noise of one step in closed form, for a small model.
`diffusion.py` gives the coefficients of the diffusion, which follows large ones too.
"""
