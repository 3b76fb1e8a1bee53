"""How every example ends: with a picture in out/, and a check."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PASSED = "ok: "


def output(name):
    """The path for a file in out/."""
    Path("out").mkdir(exist_ok=True)
    return Path("out", name)


def save(figure, name):
    figure.savefig(path := output(f"{name}.png"), dpi=110)
    plt.close(figure)
    print(f"Saved {path}")


_ROUNDING = 1e-12  # which is all the error of an estimate in closed form


def check(holds, claim):
    """Prints the claim, or exits with an error if it does not hold."""
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    print(PASSED + claim)


def check_estimates(subject, means, errors, exact):
    """Four standard errors must cover each exact value. Wide ones prove nothing, so each is under 3% of the largest."""
    miss, width = (
        np.max(abs(means - exact) / (errors + _ROUNDING * np.max(abs(exact)))),
        np.max(errors) / np.max(abs(exact)),
    )
    check(miss < 4 and width < 0.03, f"{subject} is within {miss:.1f} standard errors, of up to {width:.2%} each")
