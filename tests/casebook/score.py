"""Score preflight on the casebook. With the project on PYTHONPATH: python tests/casebook/score.py [TOPIC ...]"""

import argparse
import collections
import re
import statistics
import warnings

from registry import LIBRARIES, SMALL, load

from curry_train.infra.preflight import preflight

RIGHT = ("named", "clean")


def examine(setup):
    return preflight(**vars(setup), raise_on_error=False, verbose=False)


def judge(case, report):
    """One word for how the report did: a fault is named, misnamed or missed; a healthy case clean, warned or stopped."""
    if any(result.status == "crashed" for result in report.results):
        return "crashed"
    if not report.findings:
        return "clean" if case.healthy else "missed"
    if case.healthy:
        return "warned" if report.passed else "stopped"
    return "named" if report.findings[0].check == case.check else "misnamed"


def show(case, seed, outcome, report):
    expected = "" if case.healthy else f", expected {case.check}"
    known = f" (a known miss: {case.missed})" if case.missed else ""
    print(f"{case.name}, seed {seed}: {outcome} in {report.seconds:.2f} s{expected}{known}")
    for finding in report.findings:
        print(f"    {finding.severity}[{finding.check}] {finding.message} --> {finding.where}")


def chosen_cases(parser, args):
    topics = []
    for topic in args.topics or SMALL:
        if topic == "libraries":
            topics += LIBRARIES
        elif topic in SMALL + LIBRARIES:
            topics.append(topic)
        else:
            parser.error(f"there is no topic {topic!r}; --help lists them")
    cases = [case for case in load(topics) if re.search(args.k, case.name)]
    if not cases:
        parser.error(f"no case of these topics matches {args.k!r}")
    return cases


def main():
    listed = ", ".join([*SMALL, "libraries", *LIBRARIES])
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Topics: {listed}.")
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help="by default, all but the libraries")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the cases whose name matches")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="build each case at seeds 0 to N-1")
    parser.add_argument("-v", action="store_true", help="print every case's findings")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # many faults make torch warn as well

    outcomes = collections.Counter()
    seconds = []
    for case in chosen_cases(parser, args):
        for seed in range(args.seeds):
            report = examine(case.build(seed))
            outcome = judge(case, report)
            outcomes[outcome] += 1
            seconds.append(report.seconds)
            if args.v or outcome not in RIGHT or case.missed or len(report.findings) > 1:
                show(case, seed, outcome, report)
    print(dict(outcomes), f"median {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    main()
