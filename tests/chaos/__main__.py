"""python -m tests.chaos --faults 600 --seed 1"""

import argparse
import logging
import os
import secrets
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

# With what the product imports on first use, so that a replacement starts in milliseconds.
_PRELOAD = [
    "tests.chaos.ranks",
    "anyio._backends._asyncio",
    "resilience._membership.store.etcd.store",
    "transport.backends._shm",
    "transport.backends._tcp",
]


def parse():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos", description="Random faults on real processes."
    )
    parser.add_argument("--faults", type=positive, default=600)
    parser.add_argument("--seed", type=int, default=1, help="picks the faults; timing still varies")
    parser.add_argument("--per-job", type=positive, default=100, help="faults before a new job starts")
    parser.add_argument("--first-job", type=int, default=0, help="to repeat one job, or to run in slices")
    parser.add_argument("--keep", action="store_true", help="keep the log of a run that passes")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def confine():
    """Start again as process 1 of new namespaces, so that nothing can leave them or outlive this process."""
    if os.environ.pop("CHAOS_CONFINED", None) and os.getpid() == 1:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        subprocess.run(["mount", "-t", "tmpfs", "chaos", "/dev/shm"], check=True)
        return
    if missing := [name for name in ("unshare", "nsenter", "mount", "ip", "ss") if not shutil.which(name)]:
        sys.exit(f"chaos needs {', '.join(missing)}: install util-linux and iproute2")
    options = ["--net", "--ipc", "--pid", "--mount-proc", "--kill-child", *["-r"] * bool(os.geteuid())]
    command = ["unshare", *options, sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
    os.execvpe("unshare", command, os.environ | {"CHAOS_CONFINED": "1"})


def run(options, folder):
    from rl_bridge._tools.procs import Supervisor

    scratch = folder / "scratch"
    scratch.mkdir()
    env = {"TMPDIR": str(scratch), "RL_BRIDGE_TOKEN": secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
    env["UCX_LOG_FILE"] = str(folder / "ucx-%p.log")  # it reports every cut
    tempfile.tempdir = "/dev/shm"  # etcd's data: a busy disk would hold up its elections
    outcomes = []
    with Supervisor(_PRELOAD, env) as supervisor:
        from tests.chaos.ledger import Violation
        from tests.chaos.scenario import Scenario

        from . import leaks

        for index, done in enumerate(range(0, options.faults, options.per_job), options.first_job):
            scenario, faults = Scenario(supervisor, folder, options.seed, index), options.faults - done
            faults, started = min(faults, options.per_job), time.monotonic()
            try:
                scenario.run(faults)
                if litter := leaks.litter(scratch, {1, supervisor._server.pid}):
                    raise Violation(f"leak: the job has left {litter}")
            except Violation as violation:
                again = f"--seed {options.seed} --first-job {index} --faults {faults} --per-job {faults}"
                sys.exit(
                    f"FAILED in job {index} ({scenario}) after {scenario.outcome.faults.total()} faults\n"
                    f"{violation}\nLog and stacks: {folder}\nAgain: python -m tests.chaos {again}"
                )
            outcomes.append(scenario.outcome)
            print(
                f"job {index} ({scenario}): {faults} faults in {time.monotonic() - started:.0f} s", flush=True
            )
            for name, (then, now) in scenario.outcome.usage.items():
                changes = (f"{a} -> {b} {unit}" for a, b, unit in zip(then, now, now._fields, strict=True))
                print(f"  {name}: {', '.join(changes)}")
    return outcomes


def main():
    options = parse()
    confine()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    logging.basicConfig(
        filename=folder / "log", level=logging.INFO, format="%(created).3f driver: %(message)s"
    )
    outcomes = run(options, folder)
    if options.keep:
        print(f"Log: {folder}")
    else:
        shutil.rmtree(folder)
    faults = sum((outcome.faults for outcome in outcomes), Counter())
    for counts in faults, sum((outcome.counts for outcome in outcomes), Counter()):
        print("", *(f"{count:>14,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    settling = [seconds for outcome in outcomes for seconds in outcome.settling]
    print(
        f"\nSettled {statistics.median(settling):.1f} s after a burst's last repair, {max(settling):.1f} s at most."
    )
    print(f"{faults.total()} faults, seed {options.seed}: no wrong weight, no hang, no leak.")


if __name__ == "__main__":
    main()
