"""The kinds of study that test the theorem of Veiga et al. and its consequences."""
