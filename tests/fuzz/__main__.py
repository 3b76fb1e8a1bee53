"""The long mode: `python -m tests.fuzz --graphs 10000`. Prints each fault and goes on, then sums up."""

import argparse
import collections
import sys
import traceback

from tests.fuzz import generator
from tests.fuzz.verdicts import judge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--graphs", type=int, default=1000)
parser.add_argument("--seed", type=int, default=1, help="runs with different seeds are independent")
parser.add_argument("--first", type=int, default=0, help="the number of the first graph, to rerun one or split a run")
parser.add_argument("--only", metavar="NAME", help="build only graphs that use this operation, family or estimator")
parser.add_argument("--refusals", action="store_true", help="print each refused program with its reason")
parser.add_argument("--no-jax", action="store_true", help="leave out the back end that takes longest to compile")
args = parser.parse_args()
if args.only is not None and args.only not in generator.TARGETS:
    parser.error(f"--only takes one of: {', '.join(sorted(generator.TARGETS))}")
counts = collections.Counter()

for number in range(args.first, args.first + args.graphs):
    program = generator.program(args.seed, number, only=args.only)
    place = f"--seed {args.seed} --first {number}" + (f" --only {args.only}" if args.only else "")
    try:
        verdict = judge(program, with_jax=not args.no_jax)
    except Exception:
        verdict = "FAULT"
        print(f"FAULT at {place}", program, traceback.format_exc(limit=-4), sep="\n", flush=True)
    if isinstance(verdict, Exception):
        if args.refusals:
            print(f"REFUSED at {place}", program, verdict, sep="\n", flush=True)
        verdict = "refused"
    counts[verdict] += 1

print(f"{args.graphs} graphs:", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
sys.exit(counts["FAULT"] > 0)
