"""The examples, briefly."""

from examples import belief_net, cartpole, cartpole_black_box, vae


def test_vae(tmp_path):
    assert vae.main(["--steps", "300", "--picture", str(tmp_path / "vae.png")]) > -190  # -550 untrained
    assert (tmp_path / "vae.png").read_bytes().startswith(b"\x89PNG")


def test_belief_net_has_an_experts_variance():
    (before, first_ratio), (after, last_ratio) = belief_net.main(["--steps", "500", "--repeats", "100"])
    assert after > before + 300
    assert max(first_ratio, last_ratio) <= 1.1


def test_cartpole_with_a_critic():
    assert cartpole.main() >= 475


def test_cartpole_as_a_black_box():
    assert cartpole_black_box.main(["--steps", "12"]) > 60  # 22 untrained
