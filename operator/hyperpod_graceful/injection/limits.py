"""Fits our containers into a namespace's LimitRanges.

The API server gives a container a range's `default`, or its `max`, for each resource that the container
does not name. So ours name every such resource, and ask for no device unless a range forces them to.
"""

from collections.abc import Iterable
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from hyperpod_graceful.model.names import Json

_STORAGE = "ephemeral-storage"
_NEEDED = {"cpu": "100m", "memory": "64Mi", _STORAGE: "64Mi"}  # Any other resource is a device.
_RATIO = "maxLimitRequestRatio"
_RULES = ("min", "max", "default", "defaultRequest", _RATIO)


def fit(resources: Json, limits: Iterable[Json]) -> Json:
    """The nearest resources that every range accepts, and to which it adds nothing."""
    ranges = [limit for limit in limits if limit.get("type") == "Container"]
    requests, own_limits = (dict(resources.get(kind) or {}) for kind in ("requests", "limits"))
    ruled = {name for each in ranges for rule in _RULES for name in each.get(rule) or {}}
    for name in sorted({*ruled, *requests, *own_limits}):
        rules = {rule: _amounts(ranges, rule, name) for rule in _RULES}
        requests[name], limit = _fit_one(name, requests.get(name), own_limits.get(name), rules)
        if limit is not None:
            own_limits[name] = limit
    if any(name.startswith("hugepages-") for name in requests) and not {"cpu", "memory"} & {*requests}:
        requests["cpu"] = "0"  # Kubernetes accepts huge pages only beside one of the two
    return {
        **resources,
        **{kind: got for kind, got in (("requests", requests), ("limits", own_limits)) if got},
    }


def devices(resources: Json) -> list[str]:
    """The GPUs, network adapters, huge pages and the like that a container asks for."""
    amounts = resources.get("limits") or {}
    return [name for name, amount in amounts.items() if name not in _NEEDED and parse_quantity(amount)]


def why_no_room(spec: Json, sidecar: Json, limits: Iterable[Json]) -> str | None:
    """Why the pod cannot have this fitted sidecar running beside its containers."""
    resources = sidecar.get("resources") or {}
    if forced := devices(resources):
        return f"a LimitRange makes every container take {', '.join(forced)}"
    if spec.get("resources"):
        return None  # a range judges the pod-level resources, which we do not change
    running = [*spec["containers"], *(item for item in spec["initContainers"] if item.get("restartPolicy"))]
    their_limits = [item.get("resources") or {} for item in running if item["name"] != sidecar["name"]]
    ranges = [limit for limit in limits if limit.get("type") == "Pod"]
    for name, amount in (resources.get("limits") or {}).items():
        theirs = sum(map(parse_quantity, _amounts(their_limits, "limits", name)), Decimal(0))
        if any(theirs + parse_quantity(amount) > parse_quantity(m) for m in _amounts(ranges, "max", name)):
            return f"the pod would be over a LimitRange's maximum of {name}"
    return None


def _fit_one(
    name: str, request: str | None, limit: str | None, rules: dict[str, list[str]]
) -> tuple[str, str | None]:
    # A template from `inject` has been given the range's defaults before it reaches us.
    defaulted = name == _STORAGE and {request, limit} & {*rules["default"], *rules["defaultRequest"]}
    if defaulted or name not in _NEEDED:
        request = limit = None
    # A maxLimitRequestRatio refuses a request of zero.
    if name in ("cpu", "memory") or rules[_RATIO] or (name == _STORAGE and rules["min"]):
        smallest = _NEEDED.get(name) or (name.removeprefix("hugepages-") if "/" not in name else "1")
    else:
        smallest = "0"
    request = request or limit or smallest
    # Set a limit only where one is needed: a storage limit would apply to the whole pod, and evict it.
    if limit is None and (rules["default"] or rules["max"] or rules[_RATIO] or name not in _NEEDED):
        limit = max(request, smallest, key=parse_quantity)

    def bounded(amount: str) -> str:
        raised = max([amount, *rules["min"]], key=parse_quantity)
        return min([raised, *rules["max"]], key=parse_quantity)

    if limit is None:
        return bounded(request), None
    request, limit = bounded(request), bounded(limit)
    if any(parse_quantity(limit) > parse_quantity(r) * parse_quantity(request) for r in rules[_RATIO]):
        request = limit
    return request, limit


def _amounts(owners: list[Json], key: str, name: str) -> list[str]:
    return [each[key][name] for each in owners if name in (each.get(key) or {})]
