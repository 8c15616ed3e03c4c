"""A cache as `huggingface_hub` 2.8 lays it out."""

import hashlib
import os


def snapshot_in(cache):
    (folder := cache / "models--owner--repo" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    return folder


def as_hub_cache(folder, cache, shared):
    """Makes each file a link to its repository's blob. For those named in `shared`, that is a link in turn."""
    for file in sorted(folder.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob = _moved(file, cache / "models--owner--repo" / "blobs" / digest)
        if file.name in shared:
            _moved(blob, cache / "blobs" / digest[:2] / digest)
    return folder


def _moved(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(os.path.relpath(target, file.parent))
    return target
