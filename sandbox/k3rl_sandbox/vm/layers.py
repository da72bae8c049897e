"""Read-only layers of a microVM's root that come from the user: an OCI image, and a folder of files."""

import json
import re
from pathlib import Path

from k3rl_sandbox.protocol import SandboxUnavailable
from k3rl_sandbox.scratch import remove_tree
from k3rl_sandbox.vm import cache

_LOCAL = re.compile(r"(oci|oci-archive|docker-archive):([^:]+)(:.*)?")


def _fingerprint(path: Path) -> list[tuple[str, int, int, int]]:
    if not path.exists():
        raise SandboxUnavailable(f"{path}, which the sandbox's image is made from, does not exist.")
    found = ((str(file), file.lstat()) for file in sorted([path.resolve(), *path.resolve().rglob("*")]))
    return [(name, status.st_size, status.st_mode, status.st_mtime_ns) for name, status in found]


def _pack(source: Path, folder: Path) -> None:
    mksquashfs = cache.program("mksquashfs", "squashfs-tools")
    options = "-comp", "lz4", "-all-root", "-root-mode", "755", "-no-xattrs", "-exit-on-error"
    cache.run(f"Packing {source}", mksquashfs, source.resolve(), folder / "root.squashfs", *options)


def files_layer(source: Path) -> Path:
    """A cached folder with `root.squashfs`."""
    if source.is_file():
        raise SandboxUnavailable(f"sandbox.image.files must be a folder laid out like /, but {source} is a file.")
    with cache.making(folder := cache.entry("files", _fingerprint(source))) as new:
        if new:
            _pack(source, new)
    return folder


def oci_layer(reference: str) -> Path:
    """A cached folder with `root.squashfs`, and the image's variables and working directory in `process.json`.

    A name in a registry is fetched once, so a tag that moves later is not followed.
    """
    local = _LOCAL.fullmatch(reference)
    source = reference if local else f"docker://{reference.removeprefix('docker://')}"
    with cache.making(folder := cache.entry("oci", source, local and _fingerprint(Path(local[2])))) as new:
        if new:
            skopeo, umoci = (cache.program(name, name) for name in ("skopeo", "umoci"))
            layout, bundle = new / "layout", new / "bundle"
            cache.run(f"Fetching the image {reference}", skopeo, "copy", source, f"oci:{layout}:task")
            cache.run(f"Unpacking {reference}", umoci, "unpack", "--rootless", "--image", f"{layout}:task", bundle)
            process = json.loads((bundle / "config.json").read_bytes())["process"]
            (new / "process.json").write_text(json.dumps({"env": process["env"], "cwd": process["cwd"]}))
            _pack(bundle / "rootfs", new)
            remove_tree(layout)
            remove_tree(bundle)
    return folder
