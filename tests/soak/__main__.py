"""`python -m tests.soak`: many mixed turns in one runtime, which must hold up."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.soak.soak import soak

SHOWN_PER_RULE = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--journal", help="the path or URL of an empty one")
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="pullcord-soak-")), time.monotonic()

    seen = Counter()

    def show_new_problems(report):
        for rule, detail in report.problems[seen.total() :]:
            seen[rule] += 1
            if seen[rule] <= SHOWN_PER_RULE:
                print(f"{rule}: {detail}")

    def progress(report):
        show_new_problems(report)
        memory = report.memory[-1]
        print(
            f"{memory.turns:>7} turns {time.monotonic() - began:>5.0f} s {memory.blocks:>9} blocks "
            f"{memory.resident / 2**20:>7.1f} MiB {len(report.problems):>4} problems",
            flush=True,
        )

    report = asyncio.run(soak(folder, **vars(options), progress=progress))
    for kind, count in sorted(report.mix.items()):
        print(f"{count:>7}  {kind}")
    show_new_problems(report)
    if report.missing:
        print(f"These never happened: {', '.join(report.missing)}.")
    if seen:
        sys.exit(f"Broken: {dict(seen)}. The trails and the default journal are in {folder}.")
    shutil.rmtree(folder)
    if report.missing:
        sys.exit(1)
    print(f"{options.turns} turns kept the contract and leaked nothing.")


if __name__ == "__main__":
    main()
