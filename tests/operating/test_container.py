"""The Dockerfile's commands and the Kubernetes example's settings and probes, with no container around them."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
import yaml

from support.ports import free_port
from support.site import eventually, kill

ROOT = Path(__file__).parents[2]


@pytest.fixture
def image():
    """A folder that any user can read, with a Python that has our dependencies, and so needs no network."""
    # An ordinary user may have no way into the folder of root's own Python.
    python = shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath) or sys.executable
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "python"], check=True)
        [packages] = folder.glob("python/lib/*/site-packages")
        (packages / "dependencies.pth").write_text("\n".join(p for p in sys.path if p.endswith("site-packages")))
        yield folder


def if_possible(user, image):
    """Only root can become another user, and the dependencies must lie where that one can read them."""
    with suppress(PermissionError, subprocess.CalledProcessError):
        subprocess.run([image / "python/bin/python", "-c", "import msgspec"], user=user, cwd=image, check=True)
        return user
    return None


def instructions():
    found = defaultdict(list)
    for line in filter(None, (ROOT / "Dockerfile").read_text().splitlines()):
        word, _, rest = line.partition(" ")
        found[word].append(rest)
    return found


def install(dockerfile, image):
    built = image / "src"
    built.mkdir()
    for *sources, target in map(str.split, dockerfile["COPY"]):
        for source in sources:
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, built / target)
    [command] = [shlex.split(line) for line in dockerfile["RUN"] if line.startswith("pip ")]
    offline = ["--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    python = [image / "python/bin/python", "-m"]
    done = subprocess.run([*python, *command, *offline], cwd=built, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(built)


def test_the_image_installs_starts_as_an_ordinary_user_passes_its_probes_and_stops(image, make_database):
    dockerfile, source, port = instructions(), make_database("postgres"), free_port()
    settings, deployment, _ = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, company_id integer)", "INSERT INTO orders VALUES (1, 7)"
    )
    install(dockerfile, image)

    env = dict(pair.split("=") for line in dockerfile["ENV"] for pair in line.split())
    config = Path(env["GAPLESS_CONFIG"])
    assert container["volumeMounts"][0]["mountPath"] == str(config.parent)
    assert [str(container["ports"][0]["containerPort"])] == dockerfile["EXPOSE"]
    (image / config.name).write_text(settings["data"][config.name])
    env |= {"GAPLESS_CONFIG": str(image / config.name), "GAPLESS_HOST": "127.0.0.1", "GAPLESS_PORT": str(port)}
    env |= {"DATABASE_URL": source.url, "PATH": str(image / "python/bin")}
    [user], [entry], [arguments] = dockerfile["USER"], dockerfile["ENTRYPOINT"], dockerfile["CMD"]
    assert int(user) > 0
    inside = {"env": env, "cwd": image, "user": if_possible(int(user), image), "text": True}

    def is_ready():
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) == 0
        assert http.get(container["readinessProbe"]["httpGet"]["path"]).status_code == 200

    server = subprocess.Popen(json.loads(entry) + json.loads(arguments), start_new_session=True, **inside)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            eventually(is_ready)
            create = ["gapless", "key", "create", "warehouse", "--type", "raw"]
            key = subprocess.check_output(create, timeout=60, **inside).strip()
            assert http.get("/orders/1", headers={"X-API-Key": key}).json()["company_id"] == 7
        server.terminate()
        assert server.wait(30) == 0
    finally:
        kill(server)
