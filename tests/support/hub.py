"""A stand-in for the Hugging Face hub on the loopback interface, with an empty cache."""

import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import transformers.utils.hub
from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "c0de"

_REPO = r"(?P<repo>(?:datasets/|spaces/)?[^/]+/[^/]+)"
_FILE = re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_ABOUT = re.compile(
    rf"/api/models/{_REPO}(?:/(?P<view>tree|revision)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.gated = set()
        self.downloads = []

    def path(self, name):
        """Where to write a repository or a file of one, such as "datasets/owner/name/file"."""
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._response(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keeps standard error for the command under test."""

    def _response(self, path):
        hub, asked = self.server, _ABOUT.fullmatch(path) or _FILE.fullmatch(path)
        if not (asked and (hub.root / asked["repo"]).is_dir()):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if asked["repo"] in hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if asked["revision"] not in ("main", COMMIT, None):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        repo, headers = hub.root / asked["repo"], {"X-Repo-Commit": COMMIT}
        target = repo / (asked["file"] or "")
        if not target.exists():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if asked.re is _ABOUT:
            return 200, headers, json.dumps(_listing(asked, repo, target)).encode()
        if self.command == "GET":
            hub.downloads.append(f"{asked['repo']}/{asked['file']}")
        body = target.read_bytes()
        return 200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body


def _listing(asked, repo, folder):
    names = [file.relative_to(repo).as_posix() for file in folder.rglob("*") if file.is_file()]
    if asked["view"] == "tree":
        return [{"type": "file", "path": name, "size": 0, "oid": COMMIT} for name in names]
    return {"id": asked["repo"], "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}


@contextmanager
def serving(folder):
    """Yield a `Hub`, which this process and its children use in place of the real one."""
    with Hub(folder / "served") as hub, pointed_at(hub.url, folder / "home"):
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def pointed_at(url, home):
    folders = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    switches = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
    environment = folders | dict.fromkeys(switches, "1") | {"HF_HUB_OFFLINE": "0"}
    # The libraries read the environment once, on import.
    settings = folders | dict.fromkeys(switches, True) | {"HF_HUB_OFFLINE": False}
    # The machine's own timeout suits its real hub, and may be more than a socket can take.
    settings["HF_HUB_ETAG_TIMEOUT"] = constants.DEFAULT_ETAG_TIMEOUT
    environment["HF_HUB_ETAG_TIMEOUT"] = str(constants.DEFAULT_ETAG_TIMEOUT)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    with ExitStack() as patches:
        for patch in (
            mock.patch.dict(os.environ, environment, HF_ENDPOINT=url),
            mock.patch.multiple(
                constants, **settings, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template
            ),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", url),
            mock.patch.object(transformers.utils.hub, "_hf_api", None, create=True),
        ):
            patches.enter_context(patch)
        yield
