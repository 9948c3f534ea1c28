"""Works out the settings, the training container and the launcher of each of a job's templates."""

from collections.abc import Iterator, Sequence

from hyperpod_graceful.command_line.launch import find_launch, find_launch_without_agent
from hyperpod_graceful.injection.pod import training_container
from hyperpod_graceful.kinds.kind import Group, Kind
from hyperpod_graceful.lint.annotations import readable
from hyperpod_graceful.model.fields import Path, field, items, mapping
from hyperpod_graceful.model.gpus import gpus_of
from hyperpod_graceful.model.names import PREFIX, SIDECAR, Json
from hyperpod_graceful.model.settings import READERS, Annotations, Settings, resolve


def read_groups(
    kind: Kind, job: Json, inherited: Sequence[Annotations], defaults: Settings
) -> Iterator[Group]:
    own = _ours(field(job, "metadata", "annotations"))
    outer = [_ours(layer) for layer in inherited]
    find = find_launch if kind.has_agent else find_launch_without_agent
    for each in kind.checked_templates(job):
        template, path = each.body, each.path
        layers = [*(_ours(field(owner, "metadata", "annotations")) for owner in (template, each.child)), own]
        if any(field(item, "name") == SIDECAR for item in items(template, "spec", "initContainers")):
            settings, _ = resolve(layers, Settings(enabled=True))  # `inject` applied no cluster settings
        else:
            layers += outer
            settings, _ = resolve(layers, defaults)

        containers = items(template, "spec", "containers")
        outlines = [_outline(container) for container in containers]
        trainer = training_container(kind, {"containers": outlines}, settings.container) if outlines else None
        at = outlines.index(trainer) if trainer else 0
        container = mapping(containers[at]) if containers else {}
        container_path = path if each.partial else (*path, "spec", "containers", at)
        yield Group(
            body=template,
            path=path,
            replicas=each.replicas,
            child=each.child,
            child_path=each.child_path,
            partial=each.partial,
            settings=settings,
            annotated=_places(layers, (path, each.child_path, ())),
            container_names=[] if each.partial else [outline["name"] for outline in outlines],
            container=container,
            container_path=container_path,
            gpus=gpus_of(container),
            launch=find(container, container_path, kind.variables(job, container)),
        )


def _ours(annotations: object) -> dict[str, str]:
    keys = [PREFIX + name for name in READERS]
    return readable({key: field(annotations, key) for key in keys if field(annotations, key) is not None})


def _places(layers: list[dict[str, str]], owners: tuple[Path, ...]) -> dict[str, Path]:
    """`owners` are the places of the first layers. The others are not in the job."""
    places: dict[str, Path] = {}
    for depth, layer in enumerate(layers):
        for key in layer:
            here = (*owners[depth], "metadata", "annotations", key) if depth < len(owners) else ("metadata",)
            places.setdefault(key.removeprefix(PREFIX), here)
    return places


def _outline(container: object) -> Json:
    """The fields that `training_container` reads, with anything of the wrong type left out."""
    name = field(container, "name")
    words = [word for key in ("command", "args") for word in items(container, key) if isinstance(word, str)]
    resources = mapping(container, "resources")
    return {"name": name if isinstance(name, str) else "", "command": words, "resources": resources}
