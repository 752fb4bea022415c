"""What a release published under its defaults goes on under the safer ones."""

import pytest

from support.site import GAPLESS


@pytest.mark.parametrize(("source", "store"), [("sqlite", "sqlite"), ("postgres", "postgres")])
def test_deleted_content_is_withheld_and_the_columns_are_those_that_were_published(old_site, source, store):
    site = old_site(source, store)
    key = site.key("--owner", "company_id=7", "--scope", "accounts:read")
    site.source.execute("DELETE FROM accounts WHERE id = 38")
    before = site.get("/accounts", key, updated_after=0).json()
    since = {"updated_after": before["watermark"], "checkpoint": before["checkpoint"]}
    assert before["data"][-1]["label"] == "38% é"
    site.kill()
    site.source.execute("ALTER TABLE accounts ADD COLUMN token text DEFAULT 'SECRET'")

    site.command = GAPLESS
    site.start()
    assert site.get("/accounts", key, **since).json()["data"] == []
    now = site.get("/accounts", key, updated_after=0).json()["data"]
    assert now[:-1] == before["data"][:-1] and sorted(now[-1]) == ["deleted", "id", "updated_at"]
    assert site.get("/accounts", key, updated_after=0, label="a wrong guess").json()["data"] == now[-1:]
    assert "'token'" in site.run("status").stdout

    site.kill()
    site.config.write_text(site.config.read_text().replace("filters", 'tombstones = "row"\nfilters'))
    site.start()
    assert site.get("/accounts", key, updated_after=0).json()["data"] == before["data"]
