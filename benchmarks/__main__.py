"""Runs this library beside its baselines, and prints the table of docs/performance.md."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable

from benchmarks import hosts, reads, rivals, save, training
from benchmarks.harness import Row

GROUPS: dict[str, Callable[[bool], list[Row]]] = {
    "large": reads.large,
    "small": reads.small,
    "many": reads.many,
    "reshard": training.reshard,
    "save": save.saves,
    "step": training.step,
}


def _line(row: Row) -> str:
    target = ""
    if row.target is not None:
        target = f"{row.target:g}x, {'met' if row.ratio.median >= row.target else '**missed**'}"
    return f"| {row.work} | {row.ours} | {row.baseline} | {row.ratio} | {target} |"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if rivals.ISOLATED not in os.environ:
        try:
            command = hosts.isolated(sys.executable, "-m", "benchmarks", *sys.argv[1:])
            return subprocess.run(command, env=os.environ | {rivals.ISOLATED: "1"}).returncode
        except hosts.NoNamespacesError as error:
            print(f"Ray and torch.rpc are left out, for want of a network namespace: {error}")
    print("| Work | Tensor spaces | Baseline | Speed ratio (quartiles) | Target |")
    print("|---|---|---|---|---|")
    for name in options.groups or GROUPS:
        print("\n".join(map(_line, GROUPS[name](options.smoke))), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
