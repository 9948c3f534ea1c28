"""`make demo-slurm`: one unchanged batch script meets its time limit, without us and with us."""

import sys

from tests.support.slurm.site import EXAMPLES, Job, Site, steps, training
from tools.demo import print_side_by_side

_SCRIPT = EXAMPLES / "with_transformers.py"


def _submit(site: Site, stock: bool) -> Job:
    site.enter_new_folder()
    job: Job = site.submit(training("torchrun", f"{_SCRIPT} out {10**6}"), "--time=1", stock=stock)
    return job


def main() -> None:
    print("two jobs on a real Slurm meet their limit of one minute; this takes two ...", file=sys.stderr)
    with Site(nodes=4) as site:
        stock, ours = _submit(site, stock=True), _submit(site, stock=False)
        ours.says("outcome=requeued", seconds=300)
        last = steps(ours.log)[-1]
        closing = [line for line in ours.log.splitlines() if "outcome=requeued" in line]
        state, _ = stock.ends(300)
        ours.says("resumed step", seconds=300)
        ours.trains(start=1)
        resumed = [line for line in ours.log.splitlines() if "resumed step" in line][:1]
        again, trained = steps(ours.log.partition(closing[0])[2])[0], steps(stock.log)[-1]
        limit = next(line for line in stock.log.splitlines() if "DUE TO TIME LIMIT" in line)
        kept = sorted(each.name for each in stock.folder.glob("out/checkpoint-*"))
        without = [f"trained to step {trained}", "--- the time limit ---", limit, f"Slurm says {state}"]
        without += ["", f"checkpoints: {', '.join(kept) or 'none'}", "nobody starts it again"]
        with_us = [f"trained to step {last}", "--- the time limit ---", *closing, "--- its next start ---"]
        with_us += [*resumed, f"its first step is {again}", "", f"STEPS LOST: {last + 1 - again} of {last}"]
        with_us = [line.replace(f"{ours.folder}/", "") for line in with_us]
    print_side_by_side({"sbatch job.sbatch": without, "hyperpod-graceful sbatch job.sbatch": with_us})


main()
