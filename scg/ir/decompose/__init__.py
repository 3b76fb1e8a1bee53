"""Formulas that express one operation in simpler ones. All back ends share them."""
