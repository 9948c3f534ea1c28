"""Builds the test cluster's images with no registry and no Docker, as archives for containerd."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tools import debian, released, toolchain, wheels
from tools.toolchain import ROOT, TOOLS, cached

OURS = "localhost/hyperpod-graceful:test"
RELEASED = {version: f"localhost/hyperpod-graceful:{version}" for version in released.COMMITS}
TRAINING = "localhost/training:test"
FRAMEWORKS = "localhost/training-frameworks:test"
PAUSE = "localhost/pause:test"
_BASE = "localhost/base:test"
# The training image again, with entrypoints as users' images have them.
AGENT_ENTRYPOINT = "localhost/training-agent-entrypoint:test"
SCRIPT_ENTRYPOINT = "localhost/training-script-entrypoint:test"
TINI_ENTRYPOINT = "localhost/training-tini-entrypoint:test"
ENTRYPOINTS = {
    AGENT_ENTRYPOINT: ["hyperpodrun"],
    SCRIPT_ENTRYPOINT: ["bash", "-c", 'hyperpodrun "$@"; exit', "entrypoint"],
    TINI_ENTRYPOINT: ["tini", "--", "bash", "-c", 'hyperpodrun "$@"; echo went on', "-"],
}
IMAGE_PYTHONPATH = "/from/the/image"
_ENV = ["PATH=/opt/conda/bin:/usr/local/bin:/usr/bin:/bin", "OMP_NUM_THREADS=1", "LANG=C.UTF-8"]
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())


@dataclass(frozen=True)
class Extras:
    """The images that only some tests need, and that are too slow to build for all."""

    released: str | None = None  # a version
    frameworks: bool = False


def archives(extras: Extras) -> list[Path]:
    found = [pause(), training(debian.root_file_system()), ours()]
    if extras.released:
        found.append(release(extras.released))
    if extras.frameworks:
        found.append(frameworks(debian.root_file_system()))
    return found


def pause() -> Path:
    def build(folder: Path) -> None:
        with tarfile.open(folder / "layer.tar", "w") as layer:
            layer.add(debian.programs() / "busybox", "sleep")
        _archive(folder, [folder / "layer.tar"], {PAUSE: {"Cmd": ["/sleep", "2147483647"]}})

    return cached("image-pause", PAUSE, build) / "image.tar"


def training(root: Path) -> Path:
    """bash, Python, torch and the agent, and nothing of ours."""
    source = toolchain.prefix("agent")

    def build(folder: Path) -> None:
        # Importing writes the bytecode that conda's packages lack, which halves the agent's start.
        warm = "import hyperpod_elastic_agent.run, torch.nn.parallel, torch._dynamo, pip._internal.cli.main"
        subprocess.run([source / "bin/python", "-c", warm], check=True, env={"TMPDIR": str(folder)})
        _relocated_layer(source, folder / "conda.tar")
        configs: dict[str, dict[str, list[str]]] = {TRAINING: {"Env": _ENV, "Cmd": ["bash"]}}
        for name, entrypoint in ENTRYPOINTS.items():
            configs[name] = {"Env": [*_ENV, f"PYTHONPATH={IMAGE_PYTHONPATH}"], "Entrypoint": entrypoint}
        _archive(folder, [root, folder / "conda.tar"], configs)
        (folder / "conda.tar").unlink()

    recipe = (toolchain.ENVIRONMENTS["agent"], ENTRYPOINTS, root.stat().st_mtime)
    return cached("image-training", recipe, build) / "image.tar"


def frameworks(root: Path) -> Path:
    """The training image with Transformers and Lightning in one more layer, so that it unpacks quickly."""
    base, source = training(root), toolchain.prefix("frameworks")

    def build(folder: Path) -> None:
        with tarfile.open(base) as archive:
            archive.extractall(folder / "base", filter="data")
        names = json.loads((folder / "base/manifest.json").read_text())[0]["Layers"]
        agent = toolchain.prefix("agent")
        with tarfile.open(folder / "added.tar", "w") as layer:
            for package in next(source.glob("lib/python3.??/site-packages")).iterdir():
                place = package.relative_to(source)
                if not (agent / place).exists():
                    layer.add(package, f"opt/conda/{place}")
        layers = [*(folder / "base" / name for name in names), folder / "added.tar"]
        _archive(folder, layers, {FRAMEWORKS: {"Env": [*_ENV, "HF_HUB_OFFLINE=1"], "Cmd": ["bash"]}})
        shutil.rmtree(folder / "base")
        (folder / "added.tar").unlink()

    recipe = (toolchain.ENVIRONMENTS["frameworks"], base.stat().st_mtime)
    return cached("image-frameworks", recipe, build) / "image.tar"


def ours() -> Path:
    """From the real Dockerfile, on a base of our own."""
    files = [ROOT / name for name in ("Dockerfile", "pyproject.toml", "requirements.txt")]
    files += sorted(path for name in ("operator", "sidecar") for path in (ROOT / name).rglob("*"))
    sources = [path.read_bytes() for path in files if path.is_file() and path.suffix != ".pyc"]

    def build(folder: Path) -> None:
        _build_with_buildah(folder, ROOT, wheels.dependencies(), OURS)

    return cached("image-ours", sources, build) / "image.tar"


def release(version: str) -> Path:
    """From the release's own Dockerfile and pins."""

    def build(folder: Path) -> None:
        source = released.source(version)
        wheelhouse = wheels.dependencies(source, f"wheelhouse-{version}")
        _build_with_buildah(folder, source, wheelhouse, RELEASED[version])

    return cached(f"image-{version}", released.COMMITS[version], build) / "image.tar"


def _build_with_buildah(folder: Path, source: Path, wheelhouse: Path, tag: str) -> None:
    tools, root = toolchain.prefix("node") / "bin", debian.root_file_system()
    (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheelhouse\n")
    # buildah wants to find netavark even for a build with no network.
    helpers = debian.programs().parent / "lib/podman"
    settings = f'[engine]\nhelper_binaries_dir = ["{helpers}"]\n[network]\nnetwork_config_dir = "{folder}"\n'
    (folder / "containers.conf").write_text(settings)
    _archive(folder, [root], {_BASE: {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}})
    store = [
        "--root",
        TOOLS / "buildah/store",
        "--runroot",
        TOOLS / "buildah/run",
        "--storage-driver=overlay",
    ]
    environ = {"PATH": f"{tools}:{os.environ['PATH']}", "BUILDAH_ISOLATION": "chroot", "HOME": str(folder)}
    environ["CONTAINERS_CONF"] = str(folder / "containers.conf")

    def buildah(command: str, *words: object, policy: bool = True) -> None:
        options = ["--quiet", f"--signature-policy={folder}/policy.json"] if policy else []
        # Its own namespaces: no mount is left behind, and the build has no network.
        line = ["unshare", "--mount", "--net", tools / "buildah", *store, command, *options, *words]
        subprocess.run(list(map(str, line)), check=True, env=environ, stdout=subprocess.DEVNULL)

    buildah("pull", f"docker-archive:{folder}/image.tar")
    (folder / "image.tar").unlink()
    mounts = [f"--volume={wheelhouse}:/wheelhouse:ro", f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]
    # By default it raises these limits, which not every machine allows.
    limits = [f"--ulimit={name}=4096:4096" for name in ("nofile", "nproc")]
    options = ["--layers", "--network=host", f"--build-arg=BASE={_BASE}", f"--tag={tag}", *mounts, *limits]
    buildah("build", *options, source)
    buildah("push", tag, f"docker-archive:{folder}/image.tar:{tag}")
    if len(list((TOOLS / "buildah/store/overlay").iterdir())) > 60:
        shutil.rmtree(TOOLS / "buildah")  # old builds' layers


def _relocated_layer(source: Path, target: Path) -> None:
    """The environment under /opt/conda. Python finds its own prefix; only scripts' first lines name it."""

    def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        unused = entry.name.endswith(("/include", "/conda-meta", "/share/doc", "/torch/test", ".a"))
        return None if unused or entry.name in scripts else entry

    scripts = {}
    for path in (source / "bin").iterdir():
        if path.is_file() and not path.is_symlink() and (text := path.read_bytes()).startswith(b"#!"):
            scripts[f"opt/conda/bin/{path.name}"] = text.replace(bytes(source), b"/opt/conda")
    with tarfile.open(target, "w") as layer:
        layer.add(source, "opt/conda", filter=wanted)
        for name, text in scripts.items():
            _add(layer, name, text, 0o755)


def _archive(folder: Path, layers: list[Path], configs: dict[str, dict[str, list[str]]]) -> None:
    """image.tar in `docker save` format: images that share these layers."""
    digests = []
    with tarfile.open(folder / "image.tar", "w") as archive:
        for layer in layers:
            with layer.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
            archive.add(layer, f"{digests[-1]}.tar")
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
        manifest = []
        for index, (name, config) in enumerate(configs.items()):
            image = {"architecture": _ARCHITECTURE, "os": "linux", "config": config, "rootfs": rootfs}
            _add(archive, f"{index}.json", json.dumps({**image, "history": [{}] * len(layers)}).encode())
            manifest.append(
                {"Config": f"{index}.json", "RepoTags": [name], "Layers": [f"{d}.tar" for d in digests]}
            )
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _add(archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), mode
    archive.addfile(entry, io.BytesIO(content))
