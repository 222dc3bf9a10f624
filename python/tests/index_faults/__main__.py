import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from .grading import OUTCOMES, Tally, run

BATCH = 50

parser = argparse.ArgumentParser(prog="index_faults")
parser.add_argument("cases", type=int)
parser.add_argument("--first", type=int, default=400000, help="the first seed")
parser.add_argument("--show", action="store_true", help="also print the reports that miss")
options = parser.parse_args()
seeds = range(options.first, options.first + options.cases)
tally = Tally()
with ProcessPoolExecutor() as pool:
    for part in pool.map(run, (seeds[i : i + BATCH] for i in range(0, len(seeds), BATCH))):
        tally.add(part)
for outcome, title, report in tally.failures:
    if outcome == "false" or options.show:
        print(f"{outcome.upper()}: {title}\n{report}")
print(f"{'':12}", *(f"{outcome:>9}" for outcome in OUTCOMES))
for aspect in sorted({aspect for aspect, _ in tally.counts}):
    counts = (f"{tally.counts[aspect, outcome]:9}" for outcome in OUTCOMES)
    print(f"{aspect:12}", *counts, f"{tally.share(aspect):7.1%}")
print(f"The slowest check took {tally.slowest:.2f} s.")
sys.exit(1 if tally.counts["all", "false"] or tally.share() < 0.9 else 0)
