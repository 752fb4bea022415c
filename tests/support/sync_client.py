"""A client of /_gapless/sync, written as the manual describes it. Every table's key is `id`."""

import decimal


class SyncClient:
    def __init__(self, api, key, limit=1000, **filters):
        """Each keyword is a table, with its filters."""
        self.api, self.key, self.limit, self.filters = api, key, limit, filters
        self.rows, self.checkpoints = {name: {} for name in filters}, {}

    def post(self, **more):
        tables = {name: {"checkpoint": self.checkpoints.get(name), "filters": f} for name, f in self.filters.items()}
        body = {"tables": tables, "limit": self.limit, **more}
        return self.api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": self.key})

    def page(self, **more):
        response = self.post(**more)
        assert response.status_code == 200, response.text
        return response.json(parse_float=decimal.Decimal)

    def sync(self, first=None, **more):
        """One run, which may go on from a first page that was fetched before. Returns its pages."""
        pages = [first or self.page(**more)]
        while pages[-1]["has_more"]:
            assert "checkpoints" not in pages[-1]
            pages.append(self.page(cursor=pages[-1]["next_cursor"]))
        self.rows |= {name: {} for name in pages[0]["reset"]}
        for page in pages:
            assert (page["reset"], page["total"]) == (pages[0]["reset"], pages[0]["total"])
            assert sum(len(c["rows"]) + len(c["deleted"]) for c in page["changes"].values()) <= self.limit
            for name, changes in page["changes"].items():
                for key in changes["deleted"]:
                    self.rows[name].pop(key, None)
                self.rows[name] |= {row["id"]: row for row in changes["rows"]}
        self.checkpoints = pages[-1]["checkpoints"]
        return pages

    def ids(self, table):
        return sorted(self.rows[table])
