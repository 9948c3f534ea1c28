"""The checks that submit a trial pod, or else a trial job, as a server-side dry run."""

import json

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.doctor.installation import installed_kinds
from hyperpod_graceful.injection import limits
from hyperpod_graceful.injection.containers import DELIVERY
from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.injection.trial import TRIAL, trial_pod, without_job_label
from hyperpod_graceful.kinds import DEFAULT_KIND, KINDS
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.model.check_results import CheckFailed, CheckResult
from hyperpod_graceful.model.names import GOVERNED_PREFIX, PREFIX, QUEUE_LABEL, SIDECAR, Json
from hyperpod_graceful.model.settings import EXPLANATION, Setting
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful_patch.log import ignored

_REFUSALS = (400, 403, 422)  # by RBAC, a quota or an admission policy
_SOURCES = {"namespace": "the namespace", "chart": "the chart", "checkpoint": "checkpoint=auto"}
_UNREACHED = (
    "fix any failure above; check that the chart's namespaceSelector covers this namespace (ours, "
    "kube-system and aws-hyperpod never are), and that the API server can reach the operator on port 9443"
)


class DryRun:
    """`injection` makes the dry run, and the other checks read its result."""

    def __init__(self, kube: Kube) -> None:
        self.trial = trial_pod(DEFAULT_KIND)  # as it is submitted
        self.admitted: Json | None = None  # the injected pod, as the API server would store it
        self._kube = kube
        self._explanation: Json | None = None

    @property
    def pods_path(self) -> str:
        return f"/api/v1/namespaces/{self._kube.namespace}/pods"

    @property
    def in_force(self) -> list[Setting]:
        found = (self._explanation or {}).get("settings", [])
        return [Setting(each["name"], each["value"], each["source"]) for each in found]

    def injection(self) -> CheckResult:
        self._suit_namespace()
        try:
            pod = self._submit_pod()
        except ApiError as error:
            return self._after_refusal(error)
        # The chart may have switched this kind off and left others on.
        others = (self._pod_of(kind) for kind in KINDS.values() if kind is not DEFAULT_KIND)
        pod = pod if is_injected(pod) else next(filter(None, others), pod)
        if not is_injected(pod):
            raise CheckFailed(
                f"a dry-run pod in namespace {self._kube.namespace} was not injected", _UNREACHED
            )
        self.admitted, self._explanation = pod, _read_explanation(pod)
        return CheckResult("ok", f"a dry-run pod in namespace {self._kube.namespace} was injected")

    def sidecar(self) -> CheckResult | None:
        return judge_sidecar(self.admitted) if self.admitted else None

    def kinds(self) -> CheckResult | None:
        """Tries a pod of each kind of job that the cluster has."""
        if not self.admitted:
            return None
        injected = {kind.name: bool(self._pod_of(kind)) for kind in installed_kinds(self._kube)}
        on, off = (", ".join(name for name in injected if injected[name] == each) for each in (True, False))
        detail = f"dry-run pods of these kinds of job were injected: {on or 'none'}"
        return CheckResult("ok", f"{detail}. The chart's `kinds` leaves out: {off}" if off else detail)

    def settings(self) -> CheckResult | None:
        if not self._explanation:
            return None
        namespace = self._kube.namespace
        enabled, *others = self.in_force
        state = "on" if enabled.value == "true" else f"off unless they have {PREFIX}enabled"
        detail = f"jobs in namespace {namespace} are {state} (from {_SOURCES[enabled.source]})"
        for source, words in _SOURCES.items():
            if listed := [_spell(each) for each in others if each.source == source and each.value]:
                detail += f"; from {words}: {', '.join(listed)}"
        if problems := self._explanation["problems"]:
            fix = f"correct the annotations that `kubectl describe namespace {namespace}` shows"
            return CheckResult("fail", f"{detail}. But: {'; '.join(problems)}", fix)
        return CheckResult("ok", detail)

    def _suit_namespace(self) -> None:
        """Makes the trial pod one that the namespace's own rules accept."""
        self.trial["metadata"]["annotations"][EXPLANATION] = ""
        if self._kube.namespace.startswith(GOVERNED_PREFIX):
            self._join_queue()
        try:
            found = self._kube.get(f"/api/v1/namespaces/{self._kube.namespace}/limitranges")["items"]
        except ApiError:
            ignored()
            return  # most namespaces have none, and the dry run shows any other fault
        (trainer,) = self.trial["spec"]["containers"]
        ranges = [limit for each in found for limit in each["spec"].get("limits") or []]
        trainer["resources"] = limits.fit(trainer["resources"], ranges)

    def _pod_of(self, kind: Kind) -> Json | None:
        """The trial pod as one of this kind's, if that is injected."""
        metadata = without_job_label(self.trial)
        metadata["labels"] |= kind.pod_labels(TRIAL)
        pod = self._submit(self.pods_path, {**self.trial, "metadata": metadata})
        return pod if is_injected(pod) else None

    def _join_queue(self) -> None:
        self.trial["metadata"]["labels"][QUEUE_LABEL] = f"{self._kube.namespace}-localqueue"

    def _submit_pod(self) -> Json:
        try:
            return self._submit(self.pods_path, self.trial)
        except ApiError as error:
            if QUEUE_LABEL not in str(error) or QUEUE_LABEL in self.trial["metadata"]["labels"]:
                raise
        self._join_queue()
        return self._submit(self.pods_path, self.trial)

    def _submit(self, path: str, body: Json) -> Json:
        return self._kube.send("POST", path, body, 40, dryRun="All")

    def _after_refusal(self, error: ApiError) -> CheckResult:
        """A refusal is our fault only if the same pod is accepted without us."""
        if error.status not in _REFUSALS:
            fix = "fix any failure above, or name a namespace where you can run jobs, with -n"
            raise CheckFailed(f"the dry run was refused: {error}", fix)
        metadata = {**self.trial["metadata"], "annotations": {f"{PREFIX}enabled": "false"}}
        try:
            self._submit(self.pods_path, {**self.trial, "metadata": metadata})
        except ApiError:
            ignored()
            return self._try_a_job(error)
        raise CheckFailed(
            f"a pod is refused when it is injected, and accepted when it is not: {error}",
            f"make room for the container {SIDECAR} in that quota or policy, or turn {PREFIX}enabled off",
        )

    def _try_a_job(self, refusal: ApiError) -> CheckResult:
        """Many users may create jobs but not pods. A job goes to the same server, by the same selector."""
        namespace = self._kube.namespace
        errors = []
        for kind in installed_kinds(self._kube):
            try:
                trial = kind.build_job(without_job_label(self.trial), self.trial["spec"])
                job = self._submit(kind.path(namespace), trial)
                break
            except ApiError as error:
                errors.append(error)
        else:
            return CheckResult(
                "skip", f"you can create neither a trial pod ({refusal}) nor a trial job ({errors[0]})"
            )
        self._explanation = _read_explanation(job)
        if not self._explanation:
            raise CheckFailed(
                f"the operator did not answer for a dry-run job in namespace {namespace}", _UNREACHED
            )
        if not self._explanation["injecting"]:
            fix = "run `helm upgrade --reuse-values --set injection.enabled=true`"
            raise CheckFailed("injection is switched off", fix)
        detail = f"the operator answered for a dry-run job in namespace {namespace}"
        return CheckResult("ok", f"{detail}; no pod was tried, since you cannot create one ({refusal})")


def judge_sidecar(pod: Json) -> CheckResult:
    """What LimitRanges and other webhooks have made of an injected pod's sidecar."""
    by_name = {item["name"]: item for item in pod["spec"]["initContainers"]}
    sidecar = by_name[SIDECAR]
    native = sidecar.get("restartPolicy") == "Always"
    lost = "pods get the patch but no sidecar, so reports lack what happens while they run"
    upgrade = "find it with `kubectl get mutatingwebhookconfigurations`, and upgrade it"
    if not sidecar.get("args"):
        fix = "allow a container with no device, and leave room under a pod's maximum"
        return CheckResult("warn", f"a LimitRange leaves no room for it: {lost}", fix)
    if DELIVERY in by_name:
        consequence = "pods still get the patch and the sidecar" if native else lost
        return CheckResult("warn", f"another webhook drops its restartPolicy: {consequence}", upgrade)
    if not native:
        return CheckResult("fail", "another webhook drops its restartPolicy, so pods never start", upgrade)
    if devices := limits.devices(sidecar.get("resources") or {}):
        detail = f"it is given {', '.join(devices)}, so pods may not fit on a node"
        return CheckResult(
            "fail", detail, "upgrade the chart, or fix the LimitRange or webhook that adds them"
        )
    return CheckResult(
        "ok", f"it is a native sidecar with the image {sidecar['image']}, and asks for no device"
    )


def _read_explanation(admitted: Json) -> Json | None:
    text = (admitted["metadata"].get("annotations") or {}).get(EXPLANATION)
    return json.loads(text) if text else None


def _spell(setting: Setting) -> str:
    return f"{setting.name}={quoted(setting.value) if setting.name == 'run-id' else setting.value}"
