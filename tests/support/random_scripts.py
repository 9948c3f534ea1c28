"""Seeded random training scripts, each disturbed at random moments and compared with its undisturbed run."""

import collections
import contextlib
import dataclasses
import json
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.ranks import DRAIN, SCRIPTS, ForkServer, attempts
from tools.waiting import until

MODULES = {"transformers": "transformers.trainer", "lightning": "lightning.pytorch"}

# For each feature, the chance that a script has it, and its values. A script works with any of them left out.
_COMMON = {
    "ranks": (0.4, [2]),
    "rows": (0.8, range(13, 24)),
    "batch": (0.5, [1, 3]),
    "accumulate": (0.5, [2, 3]),
    "stream": (0.35, ["plain", "shuffled", "sized"]),
    "augment": (0.25, [True]),
    "drop_last": (0.2, [True]),
    "workers": (0.08, [1]),
    "max_steps": (0.25, range(5, 14)),
    "dropout": (0.6, [True]),
    "evaluate": (0.6, ["epoch", 2]),
    "evaluate_first": (0.2, [True]),
    "save": (0.6, ["epoch", 2, 3]),
    "best": (0.5, [True]),
    "patience": (0.2, [2, 3]),
    "count_steps": (0.2, [True]),
    "count_epochs": (0.15, [True]),
    "freeze": (0.15, [True]),
}
_FEATURES = {
    "transformers": {
        **_COMMON,
        "epochs": (0.5, [1, 2.5, 3]),
        "schedule": (0.4, ["cosine", "reduce_lr_on_plateau"]),
        "keep": (0.4, [1, 2]),
    },
    "lightning": {
        **_COMMON,
        "epochs": (0.6, [1, 3, 4]),
        "schedule": (0.6, ["step", "epoch", "plateau"]),
        "shuffle": (0.7, [True]),
        "reload": (0.15, [1, 2]),
        "logger": (0.4, [True]),
        "save_last": (0.2, [True]),
        "average": (0.08, [True]),
    },
}
# The words of a warning that a resumed run may differ. Other warnings excuse nothing.
_INEXACT = re.compile(r"exact|differ")


@dataclass(frozen=True)
class Case:
    framework: str
    options: dict
    # In order: ("drain", MOMENT) is a preemption, and ("kill", MOMENT) a lost node.
    disturbances: list

    def __str__(self):
        return json.dumps(dataclasses.asdict(self))


@dataclass(frozen=True)
class Verdict:
    kind: str  # "equal", "warned" or "DIFFERS"; "invalid" if the script fails without us, too
    why: str = ""
    log: str = ""


def facts(log):
    return re.findall(r"fact (.*? on rank \d+): (.*)", log)


def moments(log):
    return list(dict.fromkeys(re.findall(r"^moment (.*)", log, re.MULTILINE)))


def first_difference(expected, logs, may_repeat):
    wanted, found = facts(expected), facts("".join(logs))
    values = collections.defaultdict(list)
    for name, value in wanted:
        values[name].append(value)
    for name, value in found:
        if value not in values[name]:
            return f"{name} is {value}; undisturbed: {' or '.join(values[name]) or 'there is none'}"
    counts = collections.Counter(name for name, _ in found)
    for name, _ in wanted:
        if not counts[name]:
            return f"{name} is missing"
        # A run that is drained before its first update begins again, and so evaluates step 0 again.
        if counts[name] > len(values[name]) and not (may_repeat or name.startswith("evaluation 0 ")):
            return f"{name} was done {counts[name]} times"
    return None


def _ended(run):
    return any(run.exited(rank) is not None for rank in range(run.world))


def _drain(run, moment):
    """Ranks say where they are at once, unless their loop has no step left. Returns their exit codes."""
    before = len(run.answered)
    run.tell(DRAIN)
    with contextlib.suppress(AssertionError):
        until(lambda: len(run.answered) > before, "the positions", 3, 0.01)
    return run.go(moment).exit_codes()


class Runner:
    def __init__(self, framework):
        self._framework, self._home = framework, tempfile.TemporaryDirectory()
        self._server = ForkServer(self._home.name, MODULES[framework], "torch._dynamo")
        self._logs = {}

    def close(self):
        self._server.close()
        self._home.cleanup()

    def draw(self, seed):
        chance = random.Random(f"{self._framework} {seed}")
        while True:
            features = _FEATURES[self._framework].items()
            options = {name: chance.choice(values) for name, (p, values) in features if chance.random() < p}
            if len(all_moments := moments(self._undisturbed(options))) > 3:
                break
        chosen = sorted(chance.sample(range(len(all_moments)), chance.randint(1, 3)))
        ways = ["drain", "drain", "kill"] if "save" in options else ["drain"]
        return Case(self._framework, options, [(chance.choice(ways), all_moments[at]) for at in chosen])

    def judge(self, case):
        expected = self._undisturbed(case.options)
        if not expected or not {moment for _, moment in case.disturbances} <= {*moments(expected)}:
            return Verdict("invalid", "the undisturbed run fails, or lacks such a moment")
        runs, why = [], None
        with self._job(case.options) as start:
            try:
                self._disturb(start, case.disturbances, runs)
            except AssertionError as error:
                why = f"start {len(runs)} did not end as it should: {str(error).strip()[-300:]}"
            logs = [run.log for run in runs]
        may_repeat = any(way == "kill" for way, _ in case.disturbances)
        log = "".join(
            f"--- start\n{text}{run.said}\n{run.risks}\n" for run, text in zip(runs, logs, strict=True)
        )
        if why:
            return Verdict("DIFFERS", why, log)
        if not (why := first_difference(expected, logs, may_repeat)):
            return Verdict("equal", log=log)
        if warnings := [text for text in runs[0].risks if _INEXACT.search(text)]:
            return Verdict("warned", warnings[0], log)
        return Verdict("DIFFERS", why, log)

    def shrink(self, case):
        """Drops each disturbance and feature without which the case still differs."""
        for disturbance in case.disturbances if len(case.disturbances) > 1 else ():
            fewer = [each for each in case.disturbances if each != disturbance]
            case = self._if_it_differs(dataclasses.replace(case, disturbances=fewer)) or case
        for name in case.options:
            fewer = {key: value for key, value in case.options.items() if key != name}
            case = self._if_it_differs(dataclasses.replace(case, options=fewer)) or case
        return case

    def _if_it_differs(self, case):
        return case if case.disturbances and self.judge(case).kind == "DIFFERS" else None

    @staticmethod
    def _disturb(start, disturbances, runs):
        for way, moment in disturbances:
            runs.append(run := start(events={moment: "pause"}))
            # The drain before may have gone past this moment, and then the run ends by itself.
            paused = f"paused at {moment}\n"
            run.wait(lambda run=run, paused=paused: run.log.count(paused) == run.world or _ended(run), moment)
            if _ended(run):
                run.ends(0)
                return
            if way == "kill":
                run.close()
            elif _drain(run, moment) == [0] * run.world:  # it was in its last step
                return
            else:
                run.ends(143)
        runs.append(start())
        runs[-1].ends(0)

    def _undisturbed(self, options):
        """The log of a run without us, or "" if the framework refuses this mix of features."""
        if (key := json.dumps(options, sort_keys=True)) not in self._logs:
            with self._job(options) as start:
                run = start(agent=False)
                self._logs[key] = "" if any(run.exit_codes()) else run.log
        return self._logs[key]

    @contextlib.contextmanager
    def _job(self, options):
        with tempfile.TemporaryDirectory() as top:
            folder = Path(top, "a/b/c")  # nested, so that no other job's folder is its neighbour
            folder.mkdir(parents=True)
            with attempts(self._server, folder, SCRIPTS / f"mixed_{self._framework}.py") as start:
                yield lambda **more: start(options, world=options.get("ranks", 1), **more)
