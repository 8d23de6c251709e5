"""Fetch files from the Hugging Face hub, and turn each failure into a cause and a remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub

from forelens.errors import ForelensError

_HUB_PATH = re.compile(
    r"hf://(?:(?P<type>dataset|space)s/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>[^/]+))?/(?P<file>.+)"
)
_UNREACHABLE = (
    "the hub can't be reached, and it is not in the cache. Check the network and HF_HUB_OFFLINE, "
    "or give a local path."
)
# By class name, as importing the classes would slow down commands that fetch nothing.
_REMEDIES = {
    "GatedRepoError": "it is gated. Accept its terms on the hub, then run `hf auth login`.",
    "RevisionNotFoundError": "the hub has no such revision of it. Check the revision.",
    "RepositoryNotFoundError": (
        "there is no such folder, and no such repository on the hub. Check the name (a data "
        "set's starts with hf://datasets/), or run `hf auth login` if it is private."
    ),
    "LocalEntryNotFoundError": _UNREACHABLE,
    "OfflineModeIsEnabled": _UNREACHABLE,
    "EntryNotFoundError": "the repository has no such file. Check the path.",
    "HFValidationError": "there is no such folder, and it is not a hub id. Check the path.",
}
# These come as plain ValueErrors and RuntimeErrors.
_REMEDIES_BY_SIGN = {
    "the client has been closed": _UNREACHABLE,  # From the hub's 1.x client, on its first retry.
    "does not recognize this architecture": (
        "this version of transformers doesn't know its architecture. Check its config.json, or "
        "upgrade transformers."
    ),
    "trust_remote_code": (
        "it needs code from its repository. If you trust that, add --trust-remote-code."
    ),
}


def local_path(source: str | Path, failure: type[ForelensError]) -> Path:
    """`source` on this machine, downloaded first if it is an hf:// path."""
    refuse_foreign_path(str(source), failure)
    if not str(source).startswith("hf://"):
        return Path(source).expanduser()
    parts = _HUB_PATH.fullmatch(str(source))
    if parts is None:
        raise failure(f"{source} names no file. Write hf://[datasets/]OWNER/NAME/PATH.")
    with fetching(str(source), failure):
        downloaded = huggingface_hub.hf_hub_download(
            repo_id=parts["repo"],
            filename=parts["file"],
            repo_type=parts["type"] or "model",
            revision=parts["revision"] and unquote(parts["revision"]),
        )
    return Path(downloaded)


def refuse_foreign_path(source: str, failure: type[ForelensError]) -> None:
    """Refuse what stands in a run folder for a path that this machine doesn't know."""
    if re.match("local:[0-9a-f]{16}/", source):
        raise failure(
            f"This run was made elsewhere, from a local copy of {Path(source).name}. Give its path "
            "here, as the run's first command did."
        )


def cached_commit(model: str, revision: str | None) -> str | None:
    """The commit of a hub model that has been downloaded; None for a folder."""
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(config).parent.name if isinstance(config, str) else None


@contextmanager
def fetching(what: str, failure: type[ForelensError]) -> Iterator[None]:
    """Raise `failure` if `what`, such as "the model gpt2", can't be downloaded or opened."""
    try:
        yield
    except ForelensError:
        raise
    except Exception as error:
        # transformers wraps the hub's errors, and its parsers raise classes of every kind.
        raise failure(f"Can't load {what}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        for sign, remedy in _REMEDIES_BY_SIGN.items():
            if sign in str(cause):
                return remedy
        for kind in type(cause).__mro__:
            if kind.__name__ in _REMEDIES:
                return _REMEDIES[kind.__name__]
        cause = cause.__cause__ or cause.__context__
    return str(error).strip().partition("\n")[0] or type(error).__name__
