"""The descriptions for Gitea and CouchDB, against the real servers."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gapless
from gapless.mirroring.feeds.described.probe import probe
from gapless.mirroring.feeds.described.reading import read_description
from support import real_vendors
from support.real_vendors import CouchDB, Gitea, write_at_random


@pytest.fixture
def start(require, request, monkeypatch):
    def start(kind):
        require(real_vendors.find_program(kind.__name__.lower()), real_vendors.HINT)
        request.addfinalizer((server := kind()).close)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    return start


def changed(server, folder, *replacements):
    text = server.description.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (file := folder / "changed.toml").write_text(text)
    return file


def mirror_under_writes(server, keys, description, copy, runs):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write_at_random, server, keys, random.Random(1), lambda: not stop.wait(0.05))
        try:
            for _ in range(runs):
                gapless.mirror(description, copy.url, replace=True)
                time.sleep(0.5)
        finally:
            stop.set()
        assert writer.result() > runs


def test_gitea_under_edits_and_deletions_ends_exact(start, sqlite_copy, tmp_path):
    gitea = start(Gitea)
    keys = [gitea.add(f"issue {n}") for n in range(24)]
    description = changed(gitea, tmp_path, ("limit=50", "limit=5"), ('"5s"', '"2s"'))

    mirror_under_writes(gitea, keys, description, sqlite_copy, runs=5)
    gapless.mirror(description, sqlite_copy.url)

    assert dict(sqlite_copy.query("SELECT number, title FROM issues")) == gitea.rows()
    assert gapless.verify(description, sqlite_copy.url).tables["issues"].status == "exact"
    verdicts = {finding.setting: finding.verdict for _, finding in probe(read_description(description))}
    assert verdicts == dict.fromkeys(["rows", "pages (page)", "since (since)", "until (before)", "total"], "works")
    misspelt = read_description(changed(gitea, tmp_path, ('param = "since"', 'param = "sinse"')))
    assert [finding.setting for _, finding in probe(misspelt) if finding.is_fault] == ["since (sinse)"]


def test_couchdb_under_edits_a_purge_and_a_new_database_ends_exact(start, sqlite_copy, tmp_path):
    couchdb = start(CouchDB)
    keys = [couchdb.add(f"document {n}") for n in range(60)]
    description = changed(couchdb, tmp_path, ("=5000", "=7"))

    def mirror():
        status = gapless.mirror(description, sqlite_copy.url, replace=True).tables["documents"].status
        assert dict(sqlite_copy.query("SELECT _id, title FROM documents")) == couchdb.rows()
        return status

    mirror_under_writes(couchdb, keys, description, sqlite_copy, runs=4)
    assert mirror() == "current"

    couchdb.purge(keys[0])
    assert [mirror(), mirror()] == ["rebuilt", "current"]

    for text in ("once more", "and again"):  # the second time, only its time of birth tells it from the first
        time.sleep(1)
        couchdb.make_again()
        couchdb.add(text)
        assert mirror() == "rebuilt"
    assert gapless.verify(description, sqlite_copy.url).tables["documents"].status == "exact"
