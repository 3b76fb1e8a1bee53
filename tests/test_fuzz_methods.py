"""That the bias fuzzer reaches each variance reduction, and catches faults that are planted in them."""

import collections

import pytest

from scg.compiler.estimation import control_variates, critics, local_draws
from tests.fuzz import generator
from tests.fuzz.verdicts import Biased, fuzz, judge


@pytest.mark.parametrize(
    ("motif", "method"),
    [
        ("closed_form", "closed forms"),
        ("local_draws", "local draws"),
        ("guide", "sticking the landing"),
        ("bound", control_variates.DREG),
        ("simulation", "critics"),
        ("steep", "steep draws scored after a shift or scale"),
    ],
)
def test_each_motif_is_right_with_its_method(motif, method):
    methods = collections.Counter()
    for number in range(20):
        if not methods[method]:
            judge(generator.program(0, number, only=motif), methods=methods)
    assert methods[method]


def let_rows_meet(patch):
    patch(local_draws._Rewriter, "_keeps_rows_apart", lambda *_: True)


def drop_the_path_of_dreg(patch):
    whole = control_variates._score_less_path
    patch(control_variates, "_score_less_path", lambda node, links, x, *rest: whole(node, links, 0.5 * x, *rest))


def add_nothing_back(patch):
    patch(critics, "zero_with_slope_of", lambda e: 0.0)


@pytest.mark.parametrize(
    ("plant", "motif"),
    [
        (let_rows_meet, "local_draws"),
        (drop_the_path_of_dreg, "bound"),
        (add_nothing_back, "simulation"),
    ],
)
def test_planted_faults_are_caught(plant, motif, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(Biased):
        fuzz(judge, 60, seed=0, only=motif)
