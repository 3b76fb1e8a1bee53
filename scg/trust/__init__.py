"""Error bars, checks against a reference, and comparisons of estimators."""
