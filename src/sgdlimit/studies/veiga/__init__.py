"""The kinds of study that test the theorem of Veiga et al. (arXiv 2202.00293), that SGD follows its
ODE, and what follows from it for a two-layer network."""
