"""Pictures, formulas and tables."""
