import pytest

from gapless.store.owners import RankRange
from support.versions import version

ROWS_READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'versions%'"


def work(view, read):
    """What a read gives, and its cost: SQLite's steps, or the entries that PostgreSQL went through."""
    if hasattr(view, "_db"):
        steps = []
        view._db.set_progress_handler(lambda: bool(steps.append(1)), 1)
        found = read()
        view._db.set_progress_handler(None)
        return found, len(steps)
    [(before,)] = view._query(ROWS_READ)
    found = read()
    return found, view._query(ROWS_READ)[0][0] - before


@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
def test_a_page_in_list_order_costs_the_same_with_ten_times_the_rows(store):
    """The rows come in thirds, so that to walk any index but the right one is to skip a third of them or more."""
    thirds = [(b"ann", b"archive"), (b"bob", b"inbox"), (b"ann", b"inbox")]
    wanted = [(None, {}, 0), (b"bob", {}, 1), (None, {0: b"inbox"}, 1), (b"ann", {0: b"inbox"}, 2)]
    costs = {}
    for size in (100, 1000):
        with store.write(f"mail{size}", 5) as writer:
            writer.set_facets(2, ranked_filters=1)
            rows = [(n + 1, *thirds[n // size]) for n in range(3 * size)]
            writer.append([version(n, None, folder, b"%09d" % n, owner=owner) for n, owner, folder in rows])
        with store.read(f"mail{size}") as view:
            for owner, equal, third in wanted:
                [found], cost = work(view, lambda o=owner, e=equal: view.owners.ranks([RankRange(o, b"", 20)], 1, e))
                assert [stamp for _, stamp in found] == list(range(third * size + 1, third * size + 21))
                costs.setdefault(size, []).append(cost)
    assert costs[100] == costs[1000] and all(costs[100])
