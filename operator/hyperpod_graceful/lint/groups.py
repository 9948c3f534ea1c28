"""Works out the settings, the training container and the launcher of each of a job's templates."""

from collections.abc import Iterator, Sequence

from hyperpod_graceful.command_line.launch import find_launch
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
    for each in kind.templates(job):
        template, path = each.body, each.path
        layers = [_ours(field(template, "metadata", "annotations")), own]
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
        container_path = (*path, "spec", "containers", at)
        yield Group(
            body=template,
            path=path,
            replicas=each.replicas,
            settings=settings,
            annotated=_places(layers, path),
            container_names=[outline["name"] for outline in outlines],
            container=container,
            container_path=container_path,
            gpus=gpus_of(container),
            launch=find_launch(container, container_path, kind.variables(job, container)),
        )


def _ours(annotations: object) -> dict[str, str]:
    keys = [PREFIX + name for name in READERS]
    return readable({key: field(annotations, key) for key in keys if field(annotations, key) is not None})


def _places(layers: list[dict[str, str]], template: Path) -> dict[str, Path]:
    places: dict[str, Path] = {}
    for depth, layer in enumerate(layers):
        for key in layer:
            here = (*(template if depth == 0 else ()), "metadata", "annotations", key)
            places.setdefault(key.removeprefix(PREFIX), here if depth < 2 else ("metadata",))
    return places


def _outline(container: object) -> Json:
    """The fields that `training_container` reads, with anything of the wrong type left out."""
    name = field(container, "name")
    words = [word for key in ("command", "args") for word in items(container, key) if isinstance(word, str)]
    return {"name": name if isinstance(name, str) else "", "command": words}
