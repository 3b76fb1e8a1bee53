"""A short, seeded run of the bias fuzzer, and the faults that it must be able to catch."""

import collections

import pytest

from scg.compiler.analysis import influence
from scg.ir.flow import Flow
from scg.ir.ops import reductions, samples
from tests.fuzz import generator
from tests.fuzz.programs import Apply, Cost, Draw, Program
from tests.fuzz.refusals import Kind, classify
from tests.fuzz.rows import merged
from tests.fuzz.verdicts import Biased, fuzz, judge


def test_random_graphs_are_right_or_refused():
    verdicts = collections.Counter()

    def check(program):
        verdict = judge(program, with_jax=verdicts.total() % 30 == 29)  # XLA takes seconds to compile each
        verdicts[verdict if isinstance(verdict, str) else "refused"] += 1

    fuzz(check, 45, seed=0)
    fuzz(check, 45, seed=0, all_scored=True)
    assert verdicts["exact"] >= 20 and verdicts["sampled"] >= 20 and verdicts["refused"] <= 30


@pytest.mark.parametrize("name", ["huber", "masked_gamma", "disarm"])
def test_it_can_be_aimed(name):
    assert all(repr(name) in repr(generator.program(0, number, only=name)) for number in range(3))


def test_a_refusal_is_blamed_on_an_estimator_only_if_the_graph_is_accepted_without_it():
    def kind(operation, operands):
        draw = Draw("standard_normal", 0, (1, 1), True, "pathwise", "auto", 0)
        program = Program((1, 1), (draw, Apply(operation, operands), Cost(0, False)), 2, "iid", 1, None, 1, False)
        return classify(program, judge(program))[0]

    assert kind("above", (0, -1)) is Kind.FORCED
    assert kind("step", (-1,)) is Kind.STAIRCASE
    assert kind("black_box", (-1,)) is Kind.BLACK_BOX


def test_a_name_may_not_come_twice():
    with pytest.raises(AssertionError, match="twice.*relu"):
        merged({"relu": 1, "abs": 2}, {"relu": 3})


def drop_a_cost(patch):
    whole = influence.Influence.__init__

    def without_the_last(self, terms):
        random = Flow(terms).random()
        whole(self, [term for term in terms if term in random][:-1] or terms)

    patch(influence.Influence, "__init__", without_the_last)


def let_a_running_sum_keep_its_axis(patch):
    patch(type(reductions.CUMSUM), "axes", lambda self, e, i: {a: a for a in range(e.ndim)})
    patch(influence, "CUMSUM", None)


def include_a_sample_in_its_own_baseline(patch):
    others = type(samples.LEAVE_ONE_OUT_SUM).for_samples
    patch(
        type(samples.LEAVE_ONE_OUT_SUM),
        "for_samples",
        lambda self, e, args, *rest: others(self, e, args, *rest) + args[0],
    )


@pytest.mark.parametrize(
    ("plant", "only"),
    [
        (drop_a_cost, None),
        (let_a_running_sum_keep_its_axis, "cumsum_columns"),
        (include_a_sample_in_its_own_baseline, None),
    ],
)
def test_planted_faults_are_caught(plant, only, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(Biased):
        fuzz(lambda program: judge(program, exact_only=True), 1000, seed=0, all_scored=True, only=only)
