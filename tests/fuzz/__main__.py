"""The long mode: `python -m tests.fuzz --graphs 10000`. Prints each fault and goes on, then sums up."""

import argparse
import collections
import sys
import traceback

from tests.fuzz.verdicts import fuzz, judge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--graphs", type=int, default=1000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--refusals", action="store_true", help="print each refused program with its reason")
parser.add_argument("--no-jax", action="store_true", help="leave out the back end that takes longest to compile")
args = parser.parse_args()
counts, seen = collections.Counter(), set()


def check(program):
    if program in seen:
        return
    seen.add(program)
    try:
        verdict = judge(program, with_jax=not args.no_jax)
    except Exception:
        verdict = "FAULT"
        print("FAULT", program, traceback.format_exc(limit=-4), sep="\n", flush=True)
    if isinstance(verdict, Exception):
        if args.refusals:
            print("REFUSED", program, verdict, sep="\n", flush=True)
        verdict = "refused"
    counts[verdict] += 1


fuzz(check, args.graphs, args.seed)
print(f"{len(seen)} distinct graphs:", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
sys.exit(counts["FAULT"] > 0)
