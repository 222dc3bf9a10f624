import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .trials import Tally, run

VERDICTS = ("bit-exact", "rounding", "lossy", "wrong", "no verdict")
# Each batch has seeds of its own, so the number of processes does not change the result.
BATCH, SEEDS_PER_BATCH = 500, 1000

parser = argparse.ArgumentParser(prog="campaign")
parser.add_argument("cases", type=int)
parser.add_argument("--first", type=int, default=10000, help="the first seed")
parser.add_argument("--model", action="store_true", help="also use a real model's tensors")
parser.add_argument("--layers", action="store_true", help="whole operations in place of products")
parser.add_argument("--show", action="store_true", help="print every report")
options = parser.parse_args()
tally = Tally()
with ProcessPoolExecutor() as pool:
    batches = [
        pool.submit(
            run,
            min(BATCH, options.cases - done),
            options.first + i * SEEDS_PER_BATCH,
            options.model,
            options.show,
            options.layers,
        )
        for i, done in enumerate(range(0, options.cases, BATCH))
    ]
    for batch in batches:
        tally.counts += batch.result().counts
        tally.complaints += batch.result().complaints
        print(f"{tally.cases} cases, {len(tally.complaints)} complaints", file=sys.stderr)
for what, title, report in tally.complaints:
    print(f"{what.upper()}: {title}\n{report}")
print(f"{'':28}", *(f"{verdict:>10}" for verdict in VERDICTS))
for kind in sorted({kind for kind, _ in tally.counts}):
    print(f"{kind:28}", *(f"{tally.counts[kind, verdict]:10}" for verdict in VERDICTS))
print(f"{tally.cases} cases, {tally.undecided / tally.cases:.2%} with no verdict")
print(dict(Counter(what for what, _, _ in tally.complaints)) or "no complaint")
sys.exit(1 if tally.complaints or tally.undecided > tally.cases / 100 else 0)
