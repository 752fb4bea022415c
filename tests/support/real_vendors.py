"""Throwaway Gitea and CouchDB servers on loopback, for the examples. Neither calls out."""

import base64
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2

from support.ports import free_port
from support.site import eventually, kill

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/feeds"
HINT = "Gitea and CouchDB are not installed: run `make vendors`"
_LIFETIME = "20m"  # in case the tests are killed
_PASSWORD = "a-throwaway-password"

_GITEA = """
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
[indexer]
ISSUE_INDEXER_TYPE = db
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[oauth2]
ENABLED = false
[log]
LEVEL = Error
"""
_COUCHDB = """
[couchdb]
single_node = true
database_dir = {folder}
view_index_dir = {folder}
file_compression = none
[cluster]
q = {shards}
[chttpd]
bind_address = 127.0.0.1
port = {port}
server_options = [{{backlog, 4096}}, {{acceptor_pool_size, 64}}, {{max, 4096}}, {{recbuf, undefined}}]
[log]
level = error
[admins]
admin = {password}
"""
# A node with no name starts no port mapper, which would listen on every address and outlive the run.
_ERLANG = "-kernel error_logger silent\n-sasl sasl_error_logger false\n+SDio 16\n+Bd -noinput\n"


def find_program(name):
    return shutil.which(name, path=ROOT / ".venv-vendors" / name / "bin") or shutil.which(name)


class _Server:
    """`env` has the variables of its description."""

    def __init__(self):
        self.home, self.port = Path(tempfile.mkdtemp(prefix="gapless-vendor-")), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._http = httpx2.Client(base_url=self.url, timeout=60, verify=False)

    def _start(self, command, health, **options):
        with (self.home / "log").open("w") as log:
            command = ["timeout", _LIFETIME, *command]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)

        def is_up():
            with suppress(httpx2.TransportError):
                if self._http.get(health).is_success:
                    return
            raise AssertionError((self.home / "log").read_text()[-2000:])

        try:
            eventually(is_up, 90)
        except BaseException:
            self.close()
            raise

    def request(self, method, path, body=None, headers=None):
        return self._http.request(method, path, json=body, headers=headers)

    def call(self, method, path, body=None):
        answer = self.request(method, path, body)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def close(self):
        self._http.close()
        kill(self._process)
        shutil.rmtree(self.home)


class Gitea(_Server):
    """With one repository, which has no issues yet."""

    description = EXAMPLES / "gitea.toml"
    issues = "/api/v1/repos/owner/app/issues"

    def __init__(self):
        super().__init__()
        program = Path(find_program("gitea"))
        (self.home / "app.ini").write_text(_GITEA.format(port=self.port))
        options = {"cwd": self.home, "env": {"HOME": self.home, "PATH": f"{program.parent}:{os.environ['PATH']}"}}
        if os.geteuid() == 0:  # it refuses to run as root
            program = shutil.copy(program, self.home)  # its own folder may be closed to other users
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.home, self.home / "app.ini"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        gitea = [program, "--work-path", self.home, "--config", self.home / "app.ini"]
        self._start([*gitea, "web"], "/api/healthz", **options)
        account = ["--username", "owner", "--password", _PASSWORD, "--email", "owner@example.com", "--admin"]
        command = [*gitea, "admin", "user", "create", *account, "--must-change-password=false", "--access-token"]
        made = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
        assert made.returncode == 0, made.stdout + made.stderr
        token = next(line for line in made.stdout.splitlines() if "token" in line).split()[-1]
        self._http.headers["Authorization"] = f"token {token}"
        self.call("POST", "/api/v1/user/repos", {"name": "app"})
        self.env = {"GITEA_URL": self.url, "GITEA_TOKEN": token, "GITEA_REPO": "owner/app"}

    def add(self, text):
        return self.call("POST", self.issues, {"title": text})["number"]

    def edit(self, number, text):
        self.call("PATCH", f"{self.issues}/{number}", {"title": text})

    def delete(self, number):
        self.call("DELETE", f"{self.issues}/{number}")

    def rows(self):
        """Each title by its issue's number. Call it while nobody writes."""
        found, page = {}, 1
        while issues := self.call("GET", f"{self.issues}?state=all&limit=50&page={page}"):
            found, page = found | {issue["number"]: issue["title"] for issue in issues}, page + 1
        return found


class CouchDB(_Server):
    """A single node with no file compression, and one empty database."""

    description = EXAMPLES / "couchdb.toml"

    def __init__(self, database="app", shards=2):
        super().__init__()
        settings = _COUCHDB.format(folder=self.home, port=self.port, password=_PASSWORD, shards=shards)
        (self.home / "local.ini").write_text(settings)
        (self.home / "vm.args").write_text(_ERLANG)
        files = {"COUCHDB_INI_FILES": f"etc/default.ini {self.home}/local.ini"}
        files["COUCHDB_ARGS_FILE"] = f"{self.home}/vm.args"
        login = base64.b64encode(f"admin:{_PASSWORD}".encode()).decode()
        self._http.headers["Authorization"] = f"Basic {login}"
        self._start([find_program("couchdb")], "/_up", env=os.environ | files)
        self.database, self._revisions, self._count = f"/{database}", {}, 0
        self.call("PUT", self.database)
        self.env = {"COUCHDB_URL": self.url, "COUCHDB_LOGIN": login, "COUCHDB_DATABASE": database}

    def add(self, text):
        self._count += 1
        self.edit(name := f"{self._count:06}", text)
        return name

    def edit(self, name, text):
        self._put(name, {"title": text})

    def delete(self, name):
        self._put(name, {"_deleted": True})

    def purge(self, name):
        self.call("POST", f"{self.database}/_purge", {name: [self._revisions.pop(name)["_rev"]]})

    def _put(self, name, fields):
        written = self.call("PUT", f"{self.database}/{name}", fields | self._revisions.get(name, {}))
        self._revisions[name] = {"_rev": written["rev"]}

    def make_again(self):
        self.call("DELETE", self.database)
        self.call("PUT", self.database)
        self._revisions, self._count = {}, 0

    def rows(self):
        listed = self.call("GET", f"{self.database}/_all_docs?include_docs=true")["rows"]
        return {row["id"]: row["doc"]["title"] for row in listed}


def write_at_random(server, keys, chance, go_on):
    """Add, edit and delete the server's rows while `go_on()`. Returns how many writes that was."""
    writes = 0
    while go_on():
        writes, kind = writes + 1, chance.random()
        if kind < 0.25 or not keys:
            keys.append(server.add(f"added {writes}"))
        elif kind < 0.8:
            server.edit(chance.choice(keys), f"edited {chance.random()}")
        else:
            server.delete(keys.pop(chance.randrange(len(keys))))
    return writes
