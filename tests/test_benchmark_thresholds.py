"""The benchmark of thresholds runs, and its two versions of a model agree."""

from benchmarks import precision, threshold_models, thresholds


def test_the_gradient_agrees_with_the_differences_in_jax(monkeypatch, capsys):
    monkeypatch.setattr(thresholds, "REPEATS", 30)
    monkeypatch.setitem(thresholds.SIZES, threshold_models.auction, (3,))
    monkeypatch.setattr(precision, "all_times", lambda calls, **_: {label: [1.0] for label in calls})
    thresholds.main(["auction"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| auction"))
    assert "| reserve |" in row
    assert "| yes (" in row
