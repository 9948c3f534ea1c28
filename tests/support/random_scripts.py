"""Seeded random training scripts. Each runs undisturbed, resumed by its framework, and resumed by us."""

import collections
import contextlib
import dataclasses
import json
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import DRAIN, ON_FAILURE, RESTARTED, SCRIPTS, ForkServer, attempts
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
    "workers": (0.12, [1, 2]),
    "persistent": (0.4, [True]),
    "collator": (0.12, [True]),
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
    # What a script does that looks after its own state.
    "careful": (0.5, [True]),
    "late": (0.2, ["hook", "layer", "after_update", "helper"]),
    "ema": (0.2, ["shared", "lazy"]),
    "snapshots": (0.15, [True]),
    "clock": (0.1, [True]),
    "closure": (0.06, [True, "each_epoch"]),
}
_FEATURES = {
    "transformers": {
        **_COMMON,
        "epochs": (0.5, [1, 2.5, 3]),
        "schedule": (0.4, ["cosine", "reduce_lr_on_plateau"]),
        "keep": (0.4, [1, 2]),
        "own_skip": (0.08, ["stream"]),
        "rebuild": (0.15, ["each_epoch", "flag", "at_end"]),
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
        "own_skip": (0.1, ["stream", "sampler"]),
        "rebuild": (0.2, ["each_epoch", "flag", "at_end", "phase", "group"]),
        "grow": (0.08, [True]),
        "prune": (0.08, [True]),
        "hard_rows": (0.08, [True]),
    },
}
# So many scripts leave out what the frameworks forget, so that stock's own resume has a chance to be right.
_RIGHT_UNDER_STOCK = 0.45
_STOCK_FORGETS = (
    *("stream", "augment", "collator", "persistent", "dropout", "shuffle", "max_steps", "patience", "freeze"),
    *("count_steps", "count_epochs", "average", "schedule"),
)
FAULTS = ("WORSE THAN STOCK", "DIFFERS UNTOLD", "FAILS")


@dataclass(frozen=True)
class Case:
    framework: str
    options: dict
    # In order: ("drain", MOMENT) is a preemption, and ("kill", MOMENT) the loss of all ranks.
    # With ("lose RANK", MOMENT) that rank alone dies, under `checkpoint-on-failure`.
    disturbances: list

    def __str__(self):
        return json.dumps(dataclasses.asdict(self))


@dataclass(frozen=True)
class Verdict:
    # One of FAULTS, or "equal", "false alarm", "fell back" (to an older checkpoint, and is equal), "told"
    # (it differs, as stock does, and is not called checked) or "invalid" (it fails without us, too).
    kind: str
    why: str = ""
    log: str = ""
    stock: str = ""  # "equal" or "differs", or "" if it had no checkpoint to resume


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


def results(log):
    return {name: value for name, value in facts(log) if name.startswith("the end")}


def _hides_state(options):
    """Whether the script has state that no checkpoint holds, or that it cannot load itself."""
    return "closure" in options or options.get("rebuild") in ("flag", "at_end")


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
    def __init__(self, framework, server=None):
        self._framework, self._owned = framework, contextlib.ExitStack()
        if server is None:
            home = self._owned.enter_context(tempfile.TemporaryDirectory())
            server = ForkServer(home, MODULES[framework], "torch._dynamo")
            self._owned.callback(server.close)
        self._server = server
        self._logs = {}

    def close(self):
        self._owned.close()

    def draw(self, seed, loses_ranks=False):
        chance = random.Random(f"{self._framework} {seed}")
        while True:
            features = _FEATURES[self._framework].items()
            options = {name: chance.choice(values) for name, (p, values) in features if chance.random() < p}
            if chance.random() < _RIGHT_UNDER_STOCK:
                options = {name: value for name, value in options.items() if name not in _STOCK_FORGETS}
                options |= {"careful": True, "save": 2 if "own_skip" in options else "epoch"}
            options |= {"ranks": chance.choice([2, 2, 3])} if loses_ranks else {}
            if len(all_moments := moments(self._undisturbed(options))) > 3:
                break
        chosen = sorted(chance.sample(range(len(all_moments)), chance.randint(1, 3)))
        ways = ["drain", "drain", "kill"] if "save" in options else ["drain"]
        ways = [f"lose {rank}" for rank in range(options["ranks"])] if loses_ranks else ways
        return Case(self._framework, options, [(chance.choice(ways), all_moments[at]) for at in chosen])

    def judge(self, case):
        expected = self._undisturbed(case.options)
        if not expected or not {moment for _, moment in case.disturbances} <= {*moments(expected)}:
            return Verdict("invalid", "the undisturbed run fails, or lacks such a moment")
        stock = self._stock(case, expected)
        if stock == "equal" and (fault := self._adopted(case, expected)):
            return fault
        runs, why = self._disturbed(case.options, case.disturbances)
        logs = [run.text.rpartition(RESTARTED)[2] for run in runs]
        log = "".join(f"--- start\n{run.text}{run.said}\n{run.risks}\n{run.rescue}\n" for run in runs)
        if why:
            return Verdict("FAILS", why, log, stock)
        verdicts, alarms = (
            {each for run in runs for each in run.verdicts},
            [each for run in runs for each in run.incidents],
        )
        began_again = any(
            run.sent(rank_link.Declined) for run in runs
        )  # It was drained before its first update.
        may_repeat = alarms or began_again or any(way != "drain" for way, _ in case.disturbances)
        if not (why := first_difference(expected, logs, may_repeat)):
            is_true = (
                alarms
                and all(kind == "checkpoint-passed-by" for kind, _ in alarms)
                and _hides_state(case.options)
            )
            return Verdict(
                "fell back" if is_true else "false alarm" if alarms else "equal",
                str(alarms or ""),
                log,
                stock,
            )
        # With nothing to resume, stock begins again, which is always exact. We go on, and say `inexact`.
        went_on = any(
            "the script resumes" not in run.text and any(each.startswith("inexact") for each in run.verdicts)
            for run in runs
        )
        if stock == "equal" and not went_on and results(expected) != results(logs[-1]):
            return Verdict("WORSE THAN STOCK", why, log, stock)
        return Verdict(
            "DIFFERS UNTOLD" if verdicts <= {"checked"} else "told", f"{why} {verdicts}", log, stock
        )

    def _stock(self, case, expected):
        if "save" not in case.options:
            return ""
        runs, why = self._killed_under_stock(case, ends_with_us=False)
        if "the script resumes" not in runs[-1].text:
            return ""
        return "equal" if not why and results(runs[-1].text) == results(expected) else "differs"

    def _adopted(self, case, expected):
        """A job that gets us only for its last start must resume stock's checkpoint as well as stock does."""
        runs, why = self._killed_under_stock(case, ends_with_us=True)
        if not why and results(runs[-1].text) == results(expected):
            return None
        return Verdict("WORSE THAN STOCK", f"from stock's checkpoint {why or ''}", runs[-1].text, "equal")

    def _killed_under_stock(self, case, ends_with_us):
        """Without us every disturbance kills the job, and the script asks for its last checkpoint."""
        kills = [("kill", moment) for _, moment in case.disturbances]
        return self._disturbed(case.options, kills, ends_with_us, agent=False, env={"RESUME": "1"})

    def _disturbed(self, options, disturbances, ends_with_us=True, **more):
        runs, why = [], None
        with self._job(options) as start:
            try:
                self._disturb(start, disturbances, runs, ends_with_us, **more)
            except AssertionError as error:
                why = f"start {len(runs)} did not end as it should: {str(error).strip()[-300:]}"
            for run in runs:
                run.text = run.log  # Its folder is about to go.
        return runs, why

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
        return case if case.disturbances and self.judge(case).kind in FAULTS else None

    @staticmethod
    def _disturb(start, disturbances, runs, ends_with_us, **more):
        for way, moment in disturbances:
            if rank := way.partition("lose ")[2]:
                runs.append(run := start(events={f"{rank}:{moment}": "die"}, env=ON_FAILURE))
                if not any(run.exit_codes()):  # The survivors before had saved a later step.
                    return
                continue
            runs.append(run := start(events={moment: "pause"}, **more))
            # The drain before may have gone past this moment, and then the run ends by itself.
            paused = f"paused at {moment}\n"
            run.wait(lambda run=run, paused=paused: run.log.count(paused) >= run.world or _ended(run), moment)
            if _ended(run):
                run.ends(0)
                return
            if way == "kill":
                run.close()
            elif _drain(run, moment) == [0] * run.world:  # it was in its last step
                return
            else:
                run.ends(143)
        runs.append(start(**{**more, "agent": ends_with_us}))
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
