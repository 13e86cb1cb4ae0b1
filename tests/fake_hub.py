"""A small Hub on loopback for the real client to talk to. Its routes and fields are those that the client uses."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

OWNER, WRITE_TOKEN, READ_TOKEN = "owner", "hf_write_secret", "hf_read_secret"
LICENSES = (None, "other", "mit", "apache-2.0")
NEW_SPACE_CARD = b"---\ntitle: New\nsdk: gradio\napp_file: app.py\n---\n\nSee the configuration reference.\n"
_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    sdk: str | None = None  # of a Space
    branches: dict = field(default_factory=dict)  # name: commit
    commits: dict = field(default_factory=dict)  # hash: {path: bytes}
    messages: list = field(default_factory=list)

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]

    def commit(self, files, branch="main", message=""):
        """A file whose content is None is deleted."""
        content = {**(self.files(branch) if branch in self.branches else {}), **files}
        content = {path: data for path, data in content.items() if data is not None}
        name = hashlib.sha1(repr((len(self.commits), content)).encode()).hexdigest()
        self.commits[name], self.branches[branch] = content, name
        self.messages.append(message)
        return name


class Refusal(Exception):
    def __init__(self, status, message, code=""):
        self.reply = status, {"error": message}, {"X-Error-Message": message, "X-Error-Code": code}


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.spaces, self.large_files = {}, {}, {}
        self.outages = {}  # by route: the statuses of its next replies
        self.storage_is_full = False
        self.is_free_account = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo_id, files, **settings):
        repos = self.spaces if "sdk" in settings else self.repos
        repos[repo_id] = Repo(**settings)
        repos[repo_id].commit(files)


class _Handler(BaseHTTPRequestHandler):
    routes = {
        r"POST /api/repos/create": "create",
        r"POST /api/validate-yaml": "validate",
        rf"GET /api/models/{_REPO}/auth-check/write": "check_write",
        rf"POST /api/models/{_REPO}/branch/(?P<branch>[^/]+)": "branch",
        rf"POST /api/models/{_REPO}/preupload/(?P<revision>[^/]+)": "preupload",
        rf"POST /{_REPO}\.git/info/lfs/objects/batch": "large_file_addresses",
        r"PUT /storage/(?P<digest>\w+)": "store",
        rf"POST /api/models/{_REPO}/commit/(?P<revision>[^/]+)": "commit",
        rf"GET /api/(?:models|datasets)/{_REPO}(?:/revision/(?P<revision>[^/]+))?": "info",
        rf"GET /api/(?:models|datasets)/{_REPO}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?": "tree",
        rf"POST /api/datasets/{_REPO}/paths-info/(?P<revision>[^/]+)": "paths",
        rf"(?:GET|HEAD) /(?:datasets/)?{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)": "download",
    }

    def log_message(self, *args):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, content, headers = 404, {}, {}
        path, is_space = re.subn(
            "^/(api/)?spaces/", lambda found: "/api/models/" if found[1] else "/", urlsplit(self.path).path
        )
        self.repos = self.server.spaces if is_space else self.server.repos
        for pattern, name in self.routes.items():
            if match := re.fullmatch(pattern, f"{self.command} {path}"):
                if self.server.outages.get(name):
                    status, content = self.server.outages[name].pop(), b"<html>A gateway's page</html>"
                    break
                try:
                    reply = getattr(self, name)(
                        **{key: unquote(part) for key, part in match.groupdict().items() if part}
                    )
                    status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                except Refusal as refusal:
                    status, content, headers = refusal.reply
                break
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def readable(self, repo, revision="main"):
        if self.token not in ("", WRITE_TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        found = self.repos.get(repo)
        if found is None or (found.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
            raise Refusal(404, "Repository not found", "RepoNotFound")
        if revision not in found.branches and revision not in found.commits:
            raise Refusal(404, "Revision not found", "RevisionNotFound")
        return found

    def check_write(self, repo):
        if self.token != WRITE_TOKEN or not repo.startswith(f"{OWNER}/"):
            raise Refusal(403, "No write access")
        return {}

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization'] or OWNER}/{request['name']}"
        self.check_write(repo)
        repos, prefix = (self.server.spaces, "spaces/") if request.get("type") == "space" else (self.repos, "")
        if request.get("sdk") and self.server.is_free_account:
            raise Refusal(402, "Payment required")
        existed = repo in repos
        if not existed:
            repos[repo] = Repo(private=request.get("visibility") == "private", sdk=request.get("sdk"))
            repos[repo].commit({"README.md": NEW_SPACE_CARD} if request.get("sdk") else {})
        return 409 if existed else 200, {"url": f"{self.server.url}/{prefix}{repo}"}, {}

    def validate(self):
        metadata = re.match(r"---\n(.*?)\n---\n", json.loads(self.body)["content"], re.DOTALL)
        if (yaml.safe_load(metadata[1]) or {}).get("license") not in LICENSES:
            return 400, {"errors": [{"message": '"license" must be one of a list'}]}, {}
        return {}

    def branch(self, repo, branch):
        self.check_write(repo)
        branches = self.readable(repo).branches
        status = 409 if branch in branches else 200
        branches.setdefault(branch, branches["main"])
        return status, {}, {}

    def preupload(self, repo, revision):
        self.readable(repo, revision)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def large_file_addresses(self, repo):
        self.check_write(repo)
        wanted = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/storage/{o['oid']}"}}} for o in wanted]
        }

    def store(self, digest):
        if self.server.storage_is_full:
            raise Refusal(413, "Storage is full")
        self.server.large_files[digest] = self.body
        return {}

    def commit(self, repo, revision):
        self.check_write(repo)
        header, *changes = (json.loads(line)["value"] for line in self.body.splitlines())
        files = {}
        for change in changes:
            if "oid" in change:
                files[change["path"]] = self.server.large_files[change["oid"]]
            elif "content" in change:
                files[change["path"]] = base64.b64decode(change["content"])
            else:
                files[change["path"]] = None
        name = self.readable(repo, revision).commit(files, revision, header["summary"])
        return {"commitOid": name, "commitUrl": f"{self.server.url}/{repo}/commit/{name}"}

    def info(self, repo, revision="main"):
        found = self.readable(repo, revision)
        siblings = [{"rfilename": path} for path in found.files(revision)]
        return {
            "id": repo,
            "sha": found.branches.get(revision, revision),
            "private": found.private,
            "gated": "manual" if found.gated else False,
            "sdk": found.sdk,
            "siblings": siblings,
        }

    def entries(self, repo, revision):
        files = self.readable(repo, revision).files(revision)
        folders = {path.rpartition("/")[0] for path in files} - {""}
        listed = [{"type": "file", "path": path, "size": len(content)} for path, content in files.items()]
        return [entry | {"oid": "0" * 40} for entry in listed + [{"type": "directory", "path": f} for f in folders]]

    def tree(self, repo, revision, folder=""):
        recursive = "recursive=true" in self.path.lower()
        below = [entry for entry in self.entries(repo, revision) if entry["path"].startswith(folder and f"{folder}/")]
        if folder and not below:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [entry for entry in below if recursive or entry["path"].rpartition("/")[0] == folder]

    def paths(self, repo, revision):
        wanted = parse_qs(self.body.decode())["paths"]
        return [entry for entry in self.entries(repo, revision) if entry["path"] in wanted]

    def download(self, repo, revision, path):
        found = self.readable(repo, revision)
        if found.gated and self.token != WRITE_TOKEN and path != "README.md":
            raise Refusal(403, "Access is restricted", "GatedRepo")
        if (content := found.files(revision).get(path)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": found.branches.get(revision, revision)}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers
        return 200, content, headers
