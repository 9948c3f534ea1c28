"""What the checks need to know of one replica group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hyperpod_graceful.command_line.launch import Launch, find_launch
from hyperpod_graceful.command_line.variables import container_variables
from hyperpod_graceful.injection.pod import training_container
from hyperpod_graceful.lint.annotations import readable
from hyperpod_graceful.model.fields import Path, count, field, items, mapping
from hyperpod_graceful.model.names import GPU, PREFIX, SIDECAR, Json
from hyperpod_graceful.model.settings import READERS, Annotations, Settings, resolve


@dataclass(frozen=True)
class Group:
    template: Json
    path: Path  # of the template
    replicas: int | None
    settings: Settings
    annotated: dict[str, Path]  # where each setting is made; for the namespace's, the job's metadata
    container_names: list[str]
    container: Json  # the training container
    container_path: Path
    gpus: int  # of the training container; 0 if it asks for none
    launch: Launch | None


def read_groups(job: Json, inherited: Sequence[Annotations], defaults: Settings) -> Iterator[Group]:
    own = _ours(field(job, "metadata", "annotations"))
    outer = [_ours(layer) for layer in inherited]
    nproc_per_node = count(field(job, "spec", "nprocPerNode"))
    for index, group in enumerate(items(job, "spec", "replicaSpecs")):
        template, path = mapping(group, "template"), ("spec", "replicaSpecs", index, "template")
        layers = [_ours(field(template, "metadata", "annotations")), own]
        if any(field(item, "name") == SIDECAR for item in items(template, "spec", "initContainers")):
            settings, _ = resolve(layers, Settings(enabled=True))  # `inject` applied no cluster settings
        else:
            layers += outer
            settings, _ = resolve(layers, defaults)

        containers = items(template, "spec", "containers")
        outlines = [_outline(container) for container in containers]
        trainer = training_container({"containers": outlines}, settings.container) if outlines else None
        at = outlines.index(trainer) if trainer else 0
        container = mapping(containers[at]) if containers else {}
        container_path = (*path, "spec", "containers", at)
        yield Group(
            template=template,
            path=path,
            replicas=count(field(group, "replicas")),
            settings=settings,
            annotated=_places(layers, path),
            container_names=[outline["name"] for outline in outlines],
            container=container,
            container_path=container_path,
            gpus=_gpus(container),
            launch=find_launch(container, container_path, container_variables(container, nproc_per_node)),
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


def _gpus(container: object) -> int:
    limit, request = (count(field(container, "resources", key, GPU)) for key in ("limits", "requests"))
    return limit or request or 0
