"""Fits the sidecar's resources into a namespace's LimitRanges."""

from collections.abc import Iterable

from kubernetes.utils.quantity import parse_quantity

from hyperpod_graceful.model.names import Json


def fit(resources: Json, limits: Iterable[Json]) -> Json:
    """Raises what is under a container's minimum and lowers what is over its maximum."""
    fitted = {kind: dict(amounts) for kind, amounts in resources.items()}
    for limit in limits:
        if limit.get("type") != "Container":
            continue
        for amounts in fitted.values():
            for name, amount in amounts.items():
                least, most = (limit.get("min") or {}).get(name), (limit.get("max") or {}).get(name)
                if least and parse_quantity(amount) < parse_quantity(least):
                    amounts[name] = least
                elif most and parse_quantity(amount) > parse_quantity(most):
                    amounts[name] = most
    return fitted
