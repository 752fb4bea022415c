"""examples/gitea, on the database of a real Gitea: each user holds just what Gitea shows that user."""

import os
import random
from contextlib import closing

from gapless.commands.check import check
from support import real_vendors
from support.database import Database
from support.forge import TABLES, USERS, Forge
from support.hosted import Api

SEED, ROUNDS = int(os.environ.get("GITEA_SEED", "1")), int(os.environ.get("GITEA_ROUNDS", "10"))


class Copy:
    """A user's copy, which only ever gets changes."""

    def __init__(self, api, user_id):
        self._api, self._key = api, api.key(owners={"user_id": str(user_id)}, scopes=["*:read"], rate_limit=None)
        self._places = {table: {"updated_after": 0} for table in TABLES}
        self.rows = {table: {} for table in TABLES}
        self.deletions = 0

    def follow(self):
        for table, rows in self.rows.items():
            page = self._api.read(f"/{table}", self._key, **self._places[table])
            assert not page["has_more"]
            self._places[table] = {"updated_after": page["watermark"], "checkpoint": page["checkpoint"]}
            for row in page["data"]:
                if row["deleted"]:
                    self.deletions += rows.pop(row["id"], None) is not None
                else:
                    rows[row["id"]] = row


def test_each_user_holds_what_gitea_shows_them(require, request, tmp_path):
    require(real_vendors.find_program("gitea"), real_vendors.HINT)
    request.addfinalizer((gitea := real_vendors.Gitea()).close)
    gitea.call("DELETE", "/api/v1/repos/owner/app")
    forge = Forge(gitea, random.Random(SEED))
    settings = (real_vendors.ROOT / "examples/gitea/gapless.toml").read_text().partition('"${GITEA_DATABASE}"')[2]

    with closing(Api(tmp_path, Database(gitea.home / "data/gitea.db"), "store")) as api:
        api.serve(settings)
        assert not check(api.config, api.site.source).misfits
        copies, changes = {user: Copy(api, forge.ids[user]) for user in USERS}, []
        for _ in range(ROUNDS):
            for user, copy in copies.items():
                copy.follow()
                for table, shown in forge.shown_to(user).items():
                    assert copy.rows[table].keys() == shown.keys(), (user, table, changes)
                    for id_, fields in shown.items():
                        assert fields.items() <= copy.rows[table][id_].items(), (user, table, changes)
            changes = [forge.change() for _ in range(6)]
    assert sum(copy.deletions for copy in copies.values()) > 10
