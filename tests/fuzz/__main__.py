"""The long mode: `python -m tests.fuzz --graphs 10000`. Prints each fault and goes on, then sums up."""

import argparse
import collections
import sys
import traceback

from tests.fuzz import generator
from tests.fuzz.refusals import Kind, classify
from tests.fuzz.truth import moved_jumps
from tests.fuzz.verdicts import judge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--graphs", type=int, default=1000)
parser.add_argument("--seed", type=int, default=1, help="runs with different seeds are independent")
parser.add_argument("--first", type=int, default=0, help="the number of the first graph, to rerun one or split a run")
parser.add_argument("--only", metavar="NAME", help="only graphs with this operation, family, estimator or motif")
parser.add_argument("--thresholds", action="store_true", help="build only graphs in which a parameter moves a jump")
parser.add_argument("--refusals", action="store_true", help="print each refused program, and rank the reasons")
parser.add_argument("--no-jax", action="store_true", help="leave out the back end that takes longest to compile")
args = parser.parse_args()
if args.only is not None and args.only not in generator.TARGETS:
    parser.error(f"--only takes one of: {', '.join(sorted(generator.TARGETS))}")
counts, kinds, methods = collections.Counter(), collections.Counter(), collections.Counter()
reasons = collections.defaultdict(list)  # the numbers of the graphs, by order and reason
avoidable = collections.defaultdict(list)  # for each group of graphs, whether each was refused for "any other reason"

for number in range(args.first, args.first + args.graphs):
    program, kind = generator.program(args.seed, number, only=args.only, with_threshold=args.thresholds), None
    place = f"--seed {args.seed} --first {number}" + (f" --only {args.only}" if args.only else "")
    place += " --thresholds" * args.thresholds
    try:
        verdict = judge(program, with_jax=not args.no_jax, methods=methods)
        if isinstance(verdict, Exception):
            kind, reason = classify(program, verdict)
    except Exception:
        verdict = "FAULT"
        print(f"FAULT at {place}", program, traceback.format_exc(limit=-4), sep="\n", flush=True)
    if kind is not None:
        if args.refusals:
            print(f"REFUSED at {place}, order {program.order}: {reason}", program, verdict, sep="\n", flush=True)
        verdict = "refused"
        kinds[kind] += 1
        if kind is Kind.OTHER:
            reasons[program.order, reason].append(number)
    counts[verdict] += 1
    groups = ["all graphs", f"order {program.order}"]
    for group in groups + [f"order {program.order} with a threshold"] * moved_jumps(program).threshold:
        avoidable[group].append(kind is Kind.OTHER)

print(f"{args.graphs} graphs:", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
print("Right with:", ", ".join(f"{method} {n}" for method, n in sorted(methods.items())))
print("Refused for:", ", ".join(f"{kind.value} {kinds[kind]}" for kind in Kind))
for group, flags in sorted(avoidable.items()):
    print(f"Refused for {Kind.OTHER.value}, of {group}: {sum(flags)} of {len(flags)}, {sum(flags) / len(flags):.1%}")
if args.refusals:
    print("\n| Graphs | Order | Reason | First numbers |\n|---|---|---|---|")
    for (order, reason), numbers in sorted(reasons.items(), key=lambda item: -len(item[1])):
        print(f"| {len(numbers)} | {order} | {reason} | {' '.join(map(str, numbers[:5]))} |")
sys.exit(counts["FAULT"] > 0)
