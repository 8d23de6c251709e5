"""Fetch a file named by an hf:// path."""

import re
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub

from forelens.errors import InputError

_HUB_PATH = re.compile(
    r"hf://(?P<datasets>datasets/)?+(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)"
)


def local_path(source: str | Path) -> Path:
    """`source` on this machine, downloaded first if it is an hf:// path."""
    if not str(source).startswith("hf://"):
        return Path(source).expanduser()
    parts = _HUB_PATH.fullmatch(str(source))
    if parts is None:
        raise InputError(f"{source} names no file. Write hf://datasets/OWNER/NAME/PATH.")
    try:
        downloaded = huggingface_hub.hf_hub_download(
            repo_id=parts["repo"],
            filename=parts["file"],
            repo_type="dataset" if parts["datasets"] else "model",
            revision=parts["revision"] and unquote(parts["revision"]),
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't download {source}. Check the path (a data set's starts with hf://datasets/) "
            f"and the connection, and run `hf auth login` if it is gated or private. {error}"
        ) from error
    return Path(downloaded)
