import pytest

import gapless


@pytest.fixture
def described(vendor, sqlite_copy, tmp_path):
    """A description of one table, `items`, on the vendor's server."""
    return Described(tmp_path / "api.toml", vendor, sqlite_copy)


class Described:
    def __init__(self, file, vendor, copy):
        self.file, self.vendor, self.copy = file, vendor, copy

    def write(self, table, top=""):
        self.file.write_text(f'url = "{self.vendor.url}/api"\n{top}\n[tables.items]\n{table}', encoding="utf-8")

    def mirror(self, *answers, **options):
        """Returns how many rows were added, changed and removed. `asked` then has only this run's requests."""
        self.vendor.script += answers
        self.vendor.asked.clear()
        result = gapless.mirror(self.file, self.copy.url, **options)
        assert not self.vendor.script
        return result.added, result.changed, result.removed

    def refusal(self, *answers, error=gapless.GaplessError):
        with pytest.raises(error) as raised:
            self.mirror(*answers)
        self.vendor.script.clear()
        return str(raised.value)

    def rows(self, columns="id"):
        found = self.copy.query(f"SELECT {columns} FROM items ORDER BY 1")
        return found if "," in columns else [value for (value,) in found]

    def sent(self, param):
        return [asked.params.get(param) for asked in self.vendor.asked]
