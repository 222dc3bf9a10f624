import argparse
import importlib
import sys
import textwrap
from collections import Counter
from dataclasses import asdict

import fpemu

from .scoring import Grade, cases_of, grade

MUST_BE_NAMED = 11


def judge(case, faulty):
    """The report, or the error if there is no verdict."""
    try:
        return fpemu.verify(**case.arguments(faulty))
    except fpemu.Error as error:
        return error


def summary(report):
    if isinstance(report, fpemu.Error):
        return "no verdict"
    causes = dict.fromkeys(
        cause.id + (f" in {cause.operand}" if cause.operand else "") + "?" * (not cause.confirmed)
        for cause in report.causes
    )
    return f"{report.verdict}: {', '.join(causes) or 'no cause'}"


def main():
    parser = argparse.ArgumentParser(prog="reports", epilog="A ? marks an unconfirmed cause.")
    parser.add_argument("half", choices=("tuned", "held_out"))
    parser.add_argument("-v", "--verbose", action="store_true", help="print faults and reports")
    options = parser.parse_args()
    cases, totals = cases_of(importlib.import_module(f".{options.half}", __package__)), Counter()
    for case in cases:
        twin, report = judge(case, False), judge(case, True)
        twin_fails = isinstance(twin, fpemu.Error) or not twin
        marks = Grade() if isinstance(report, fpemu.Error) else grade(case, report)
        earned = [mark for mark, given in asdict(marks).items() if given]
        earned += ["twin fails"] * twin_fails
        totals.update(earned)
        print(f"{case.name:36} {', '.join(earned) or 'missed':26} {summary(report)}", flush=True)
        if options.verbose:
            lines = [case.source, case.fault, f"True: {', '.join(sorted(case.ids))}", str(report)]
            lines += [f"The twin: {twin}"] * twin_fails
            print(textwrap.indent("\n".join(lines), "    "), end="\n\n")
    print(
        f"{len(cases)} cases: {totals['detected']} detected, {totals['named']} named, "
        f"{totals['misleads']} misleading, {totals['twin fails']} with a failing twin"
    )
    return int(bool(totals["twin fails"] or totals["misleads"] or totals["named"] < MUST_BE_NAMED))


sys.exit(main())
