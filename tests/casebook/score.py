"""Score preflight on the casebook: python tests/casebook/score.py [MODULE ...] [-k TEXT] [--seeds N] [-v]"""

import argparse
import collections
import importlib
import re
import statistics
import warnings

from setups import CASES

from curry_train.infra.preflight import preflight

SMALL = ["basics", "faults", "sound", "more_faults", "more_sound", "further_faults", "further_sound"]
SMALL += ["respelled_faults", "respelled_sound"]


def load(modules):
    for module in modules:
        importlib.import_module(module)
    return [case for case in CASES if case.make.__module__ in modules]


def judge(case, seed):
    report = preflight(**vars(case.build(seed)), raise_on_error=False, verbose=False)
    if any(result.status == "crashed" for result in report.results):
        return "crashed", report
    if case.cause is None:
        return "stopped" if not report.passed else "warned" if report.findings else "clean", report
    texts = [f"{finding.check} {finding.message}".replace("_", " ") for finding in report.findings[:3]]
    return "named" if any(re.search(case.cause, t, re.I) for t in texts) else "misnamed" if texts else "missed", report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=SMALL)
    parser.add_argument("-k", default="", help="only cases whose name matches")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("-v", action="store_true", help="print every case's findings")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes, seconds = collections.Counter(), []
    for case in (case for case in load(args.modules) if re.search(args.k, case.name)):
        for seed in range(args.seeds):
            outcome, report = judge(case, seed)
            outcomes[outcome] += 1
            seconds.append(report.seconds)
            if args.v or outcome not in ("named", "clean") or len(report.findings) > 1:
                print(f"{case.name}, seed {seed}: {outcome} in {report.seconds:.2f} s")
                for finding in report.findings:
                    print(f"    {finding.severity}[{finding.check}] {finding.message} --> {finding.where}")
    print(dict(outcomes), f"median {statistics.median(seconds):.3f} s")
