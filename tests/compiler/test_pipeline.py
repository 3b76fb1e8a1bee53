"""Each stage prints, keeps the rules of the IR, and does its own job."""

import os
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest

import scg
from scg.display.stages import STAGES
from tests.support import compiled, verify_stages


def everything(g, t):
    """With a sum over outcomes, a score, a critic, a moving average, a tie and a loop that stops."""
    coin = g.stochastic("a coin", scg.Bernoulli(logits=t))
    count = g.stochastic("count", scg.Poisson(np.exp(t)), baseline=scg.Learned(g.param("critic", 0.0)))

    def step(x, _):
        g.cost("c", x * x)
        return x + g.stochastic("move", scg.Normal(t, 1.0), baseline=scg.MovingAverage()), None

    g.scan(step, 0.0, length=4, until=lambda x: x > 2)
    g.cost("d", coin * t + count + np.maximum(t, 0) - np.maximum(-t, 0))


def all_stages():
    s = compiled(everything, samples=3000)
    return "\n".join(s.stage(name) for name in STAGES)


@pytest.mark.parametrize("samples", [4, 3000])
def test_every_stage_keeps_the_rules(samples):
    verify_stages(compiled(everything, samples=samples))
    verify_stages(compiled(lambda g, t: g.cost("c", g.stochastic("n", scg.Poisson(t)) * t), samples=samples), order=2)


def test_the_text_is_the_same_in_each_process():
    code = "from tests.compiler.test_pipeline import all_stages; print(all_stages())"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONUTF8": "1"}
    text = subprocess.check_output([sys.executable, "-c", code], encoding="utf-8", env=environment)
    assert text == all_stages() + "\n" and "define void" in text


def test_printing_changes_no_result():
    printed, plain = compiled(everything), compiled(everything)
    for name in STAGES:
        printed.stage(name)
    assert printed.grad() == plain.grad()


def test_a_loop_is_printed_with_its_carries():
    def build(g, t):
        g.cost("the cost", g.scan(lambda x, _: (x * t, None), 1.0, length=3)[0])

    expected = """\
        t: f64[] = argument()
        loop L0(steps=3):
            %1: f64[] = carry(init=1.0)
            %2: f64[] = multiply(%1, t)
            next %1 = %2
        %3: f64[] = last(L0, %1)
        %4: f64[] = named(%3, 'the cost')
        return the cost = %4"""
    assert compiled(build).stage("graph") == dedent(expected)


def test_a_name_cannot_pass_for_a_line():
    text = compiled(lambda g, t: g.cost("x\nreturn y", g.stochastic("a\nb", scg.Normal(t, 1.0))))
    assert all("\nreturn y" not in text.stage(name) and "\nb" not in text.stage(name) for name in STAGES[:13])


def test_the_stages_before_a_refusal_print():
    s = compiled(lambda g, t: g.cost("c", np.arctan2(g.stochastic("x", scg.Normal(0.0, 1.0)), t)))
    assert "parameters that reach a jump: t" in s.stage("facts") and "x: score" in s.stage("plan")
    with pytest.raises(scg.BiasError):
        s.stage("loss")


def test_an_unknown_stage_lists_the_others():
    with pytest.raises(scg.GraphError, match="graph, steep, facts, .*, llvm"):
        compiled(everything).stage("lvvm")


def test_marginalising_removes_the_draw_and_leaves_the_stage_before():
    s = compiled(lambda g, t: g.cost("c", t * g.stochastic("b", scg.Bernoulli(logits=t))))
    assert "b: enumerate" in s.stage("marginalised") and "stochastic(" not in s.stage("marginalised")
    assert "b: score" in s.stage("estimators")


def test_an_entropy_replaces_a_log_probability():
    def build(g, t):
        q = scg.Categorical(logits=t * np.arange(3))
        g.cost("c", q.log_prob(g.stochastic("k", q, baseline=None)))

    s = compiled(build)
    assert "stay as declared" in s.stage("marginalised") and "stochastic(" not in s.stage("plan")


@pytest.mark.parametrize("estimator, detached", [("pathwise", False), ("score", True)])
def test_inlining_detaches_all_but_pathwise_draws(estimator, detached):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), estimator=estimator)))
    assert "stochastic(" in s.stage("outputs") and "stochastic(" not in s.stage("inlined")
    assert ("detach(" in s.stage("inlined")) == detached


def test_batching_adds_the_axis_of_samples():
    s = compiled(
        lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), shape=3) ** 4), samples=5, sampling="iid"
    )
    assert "f64[3] = noise" in s.stage("hoisted") and "f64[5, 3] = noise" in s.stage("batched")


def test_ties_are_broken_in_a_loop_that_has_grown():
    def build(g, t):
        def step(k, _):
            x = t * (k + 1)
            g.cost("c", np.where(x > 0, x, 0) - np.where(-x > 0, -x, 0))
            return k + 1, None

        g.scan(step, 0.0, until=lambda k: k >= 100)

    assert compiled(build, 0.0).grad()["t"] == 5050
