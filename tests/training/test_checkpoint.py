"""Checkpoints lose no work, and are never resumed or replaced by mistake."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import scg
from tests import released_runs
from tests.models_to_fit import DATA, bits, model, train
from tests.support import DTYPES, compiled

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def refused(path, message, s=None, steps=20, **options):
    before = path.read_bytes()
    with pytest.raises(scg.GraphError, match=message):
        train(s or model(), steps, checkpoint=path, **options)
    assert path.read_bytes() == before


def failing(at, error):
    def callback(step, params, cost):
        if step == at:
            raise error

    return callback


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resumed_run_equals_a_whole_one(dtype, path):
    whole, seen = train(model(dtype), 40), []
    train(model(dtype), 7, checkpoint=path)
    s = model(dtype, seed=None)
    train(s, 40, checkpoint=path, callback=lambda step, *_: step == 15)
    with pytest.raises(KeyboardInterrupt):
        train(s, 40, checkpoint=path, callback=failing(22, KeyboardInterrupt))
    frame = pd.DataFrame(DATA)
    resumed = train(s, 40, checkpoint=str(path), data=frame, callback=lambda step, *_: seen.append(step))
    assert bits(resumed) == bits(whole) == bits(train(s, 40, checkpoint=path)) and seen == list(range(23, 40))
    np.testing.assert_equal(scg.load(path), whole.params)
    assert list(path.parent.iterdir()) == [path]


def test_a_process_killed_at_any_moment_resumes_to_the_same_bits(tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "tests.models_to_fit", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    (whole,), *killed = map(str.split, run.stdout.splitlines())
    assert [digest for digest, _ in killed] == [whole] * 20, run.stderr
    assert any(0 < int(step) < 300 for _, step in killed) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_end_saves_first(number, path):
    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit):
        train(model(), 20, checkpoint=path, callback=lambda step, *_: step == 4 and signal.raise_signal(number))
    assert len(np.load(path)["history"]) == 5 and signal.signal(number, before) is signal.SIG_DFL


def test_a_second_ctrl_c_waits_for_the_save(path, monkeypatch):
    def interrupt(step, params, cost):
        if step == 4:
            monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGINT))
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(model(), 20, checkpoint=path, callback=interrupt)
    signal.signal(signal.SIGINT, before)
    assert len(np.load(path)["history"]) == len(caught.value.history) == 5


def test_it_is_written_at_intervals(path, monkeypatch):
    s, saved = model(), []

    def look(step, params, cost):
        saved.append(len(np.load(path)["history"]))

    train(s, 7, checkpoint=path, checkpoint_every=3, callback=look)
    assert saved == [0, 0, 0, 3, 3, 3, 6]
    saved.clear()
    monkeypatch.setattr("time.monotonic", lambda: 0.3 * len(saved))
    train(s, 16, checkpoint=path, callback=look)
    assert saved == [7, 7, 7, 7, 11, 11, 11, 11, 15]


def test_after_a_nan_it_holds_the_last_good_step(path):
    s = compiled(lambda g, t: g.cost("c", t + 0 * np.sqrt(t)), 2.5)
    with pytest.raises(scg.NumericalError):
        scg.fit(s, 10, scg.SGD(1.0), checkpoint=path)
    assert scg.load(path) == {"t": 0.5}
    assert scg.fit(s, 4, scg.SGD(0.125), checkpoint=path).history.tolist() == [2.5, 1.5, 0.5, 0.375]


def test_a_run_that_ends_outside_the_domain_resumes_as_one_that_went_on(path):
    s = compiled(lambda g, t: g.cost("c", t + 0 * np.sqrt(t)), 2.5)
    for _ in range(2):
        assert scg.fit(s, 3, scg.SGD(1.0), checkpoint=path).params == scg.load(path) == {"t": -0.5}
    with pytest.raises(scg.NumericalError) as caught:
        scg.fit(s, 10, scg.SGD(1.0), checkpoint=path)
    assert caught.value.params == scg.load(path) == {"t": 0.5}
    assert scg.fit(s, 4, scg.SGD(0.125), checkpoint=path).history.tolist() == [2.5, 1.5, 0.5, 0.375]


def test_a_failed_write_leaves_the_last_checkpoint_and_keeps_the_result(path, monkeypatch):
    def fill_the_disk(step, params, cost):
        monkeypatch.setattr("os.fsync", full)

    def full(_):
        raise OSError("No space left on device")

    s = model()
    before = train(s, 5, checkpoint=path).params
    with pytest.raises(OSError, match="No space") as caught:
        train(s, 9, checkpoint=path, callback=fill_the_disk)
    assert len(caught.value.history) == 9 and list(path.parent.iterdir()) == [path]
    np.testing.assert_equal(scg.load(path), before)


def test_any_name_in_a_new_folder_and_through_a_link(tmp_path):
    target, link = tmp_path / "new" / "run [1]", tmp_path / "link"
    link.symlink_to(target)
    train(model(), 2, checkpoint=link)
    assert link.is_symlink() and list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 3}, r"another graph: 'loc' is param \(shape \[2\]"),
        ({"dtype": np.float32}, "another graph.*float32"),
        ({"constraint": (0, 5)}, "another graph: 'scale'"),
        ({"family": scg.Laplace}, "another graph: 'z'.*Laplace"),
        ({"target": 2.0}, "another graph: 'fit' has another formula"),
        ({"wrt": ["loc"]}, "`wrt`"),
        ({"costs": ["fit"]}, "`costs`"),
    ],
)
def test_another_graph_is_refused(change, message, path):
    train(model(), 3, checkpoint=path)
    refused(path, message, model(**change))


def test_another_run_is_refused(path):
    train(model(), 3, checkpoint=path)
    refused(path, "optimiser is Adam, but here SGD", optimizer=scg.SGD())
    refused(path, "`data`", data=DATA | {"x": DATA["x"] + 1})
    refused(path, "3 steps, more than the 2", steps=2)


def test_a_file_that_another_run_puts_there_meanwhile_stays(path, tmp_path):
    train(model(size=3), 1, checkpoint=tmp_path / "other.npz")
    with pytest.raises(scg.GraphError, match="another graph"):
        train(model(), 2, checkpoint=path, callback=lambda *_: shutil.copy(tmp_path / "other.npz", path))
    assert scg.load(path)["loc"].shape == (3,)


def test_new_defaults_samples_and_rates_may_resume(path):
    def build(start):
        return lambda g, t: g.cost("c", t * g.input("x", start) * g.stochastic("k", scg.Poisson(np.exp(t))))

    first = scg.fit(compiled(build(1.0), samples=1), 3, checkpoint=path).history
    result = scg.fit(compiled(build(2.0), 0.9, samples=8), 6, scg.Adam(0.5), checkpoint=path)
    assert result.history[:3].tolist() == first.tolist() and len(result.history) == 6


def test_a_damaged_file_is_refused(path):
    s = model()
    train(s, 3, checkpoint=path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    place = whole.index(arrays["history"].tobytes())
    for damaged in (b"", b"a,b\n1,2\n", whole[:-30], whole[:100], whole[:place] + b"damage" + whole[place + 6 :]):
        path.write_bytes(damaged)
        refused(path, "truncated, damaged or not a checkpoint", s)
    for contents in ({"x": np.ones(3)}, arrays | {"history": np.array([print])}):
        np.savez(path, **contents)
        refused(path, "not a checkpoint", s)
    np.savez(path, format_version=2)
    refused(path, "version 2, which is newer", s)
    with pytest.raises(scg.GraphError, match="newer"):
        scg.load(path)


def test_format_version_1_opens_and_resumes(path):
    shutil.copy(ROOT / "tests/data/checkpoint_v1.npz", path)
    stored, params = dict(np.load(path)), scg.load(path)
    assert list(params) == ["loc", "scale", 'θ/"\0', "fixed"] and params["fixed"] == 0.5
    np.testing.assert_allclose(params["loc"], [0.2348531, 0.2415715], atol=1e-6)
    train(model(), 10, checkpoint=path)
    np.testing.assert_equal(
        {k: x for k, x in np.load(path).items() if k != "header"}, {k: x for k, x in stored.items() if k != "header"}
    )
    result = train(model(), 300, checkpoint=path)
    assert result.history[:10].tolist() == stored["history"].tolist() and result.params["scale"] < params["scale"]


@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_run_that_an_earlier_release_began_ends_as_a_whole_one(name, path):
    shutil.copy(ROOT / f"tests/data/format_1/{name}.npz", path)
    resumed, whole = released_runs.train(name, 15, path), released_runs.train(name, 15)
    assert resumed.resumed_at == released_runs.WRITTEN
    np.testing.assert_allclose(resumed.history, whole.history, rtol=1e-5)
    for key, value in whole.params.items():
        np.testing.assert_allclose(resumed.params[key], value, rtol=1e-5)


def test_a_second_run_on_the_path_is_refused(path, tmp_path):
    s, link = model(), tmp_path / "link"
    link.symlink_to(path)
    code = f"import tests.models_to_fit as t; t.train(t.model(), 5, checkpoint={str(path)!r})"

    def intrude(step, params, cost):
        refused(path, "in use by another run", s)
        with ThreadPoolExecutor() as pool:
            pool.submit(refused, link, "in use by another run", s).result()
        run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
        assert "in use by another run" in run.stderr
        return True

    train(s, 5, checkpoint=path, callback=intrude)
    assert len(train(s, 5, checkpoint=path).history) == 5 and set(tmp_path.iterdir()) == {path, link}


def test_a_forked_child_does_not_keep_the_lock_of_a_killed_run(path):
    code = f"""if True:
        import os, sys, tests.models_to_fit as t
        def fork_and_die(*_):
            ready, tell = os.pipe()
            if os.fork() == 0:
                os.write(tell, b"!")
                sys.stdin.read()
                os._exit(0)
            os.read(ready, 1)
            os.kill(os.getpid(), 9)
        t.train(t.model(backend="autograd"), 5, checkpoint={str(path)!r}, callback=fork_and_die)
    """
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE) as run:
        assert run.wait() == -9  # the child lives until its input is closed
        assert len(train(model(), 5, checkpoint=path).history) == 5


def test_a_run_that_resumes_and_takes_no_step_says_so(path, capsys):
    s = model()
    train(s, 3, checkpoint=path)
    assert "took 2 of them" in repr(train(s, 5, checkpoint=path)) and not capsys.readouterr().err
    result = train(s, 5, checkpoint=path)
    assert "no step" in capsys.readouterr().err and "no step" in repr(result) and result.resumed_at == 5


def test_an_escape_from_an_edge_resumes_to_the_same_bits(path):
    g = scg.Graph()
    t = g.param("t", np.full(3, 1e-30), "positive")
    g.cost("c", (t - g.stochastic("y", scg.Normal(np.array([1.0, 0.5, -0.2]), 1.0))) ** 2)
    whole, s = scg.fit(scg.surrogate(g, seed=0), 200), scg.surrogate(g, seed=0)
    for steps in range(5, 201, 13):
        resumed = scg.fit(s, steps, checkpoint=path)
    assert bits(resumed) == bits(whole) and whole.params["t"][0] > 1e-20 > whole.params["t"][2]
