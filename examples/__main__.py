"""Runs every example, and prints a line for each check: `python -m examples`."""

import pkgutil
import subprocess
import sys
import time

import examples
from examples.report import PASSED

NAMES = sorted({module.name for module in pkgutil.iter_modules(examples.__path__)} - {"__main__", "digits", "report"})


def passes(name):
    """Shows the example's checks and errors, and hides the rest of its output."""
    print(name, flush=True)
    start = time.perf_counter()
    run = subprocess.run(
        [sys.executable, "-X", "utf8", "-m", f"examples.{name}"], stdout=subprocess.PIPE, encoding="utf-8"
    )
    for line in run.stdout.splitlines():
        if line.startswith(PASSED):
            print(f"  {line}")
    print(f"  {time.perf_counter() - start:.0f} s")
    return run.returncode == 0


def main(names=NAMES):
    if failed := [name for name in names if not passes(name)]:
        raise SystemExit(f"FAILED: {', '.join(failed)}")
    print("Every check holds. The pictures are in out/.")


if __name__ == "__main__":
    main()
