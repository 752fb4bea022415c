"""A role serves a table with row-level security only while a policy plainly gives it every row."""

import pytest

from gapless.commands.check import check
from gapless.errors import GaplessError
from support.rig import only

pytestmark = only("postgres")

BIRDS = '[tables.birds]\nowner_column = "cage.zoo"\nwatermark = {}\n'
EVERY_ROW = "CREATE POLICY every_row ON {} FOR SELECT TO CURRENT_USER USING (true)"


@pytest.fixture
def zoo(source, rig):
    """The policies are forced, so they apply to the tables' owner too."""
    source.execute(
        "CREATE TABLE cages (id int PRIMARY KEY, zoo int); INSERT INTO cages VALUES (1, 7), (2, 8)",
        "CREATE TABLE birds (id int PRIMARY KEY, cage int REFERENCES cages); INSERT INTO birds VALUES (1, 1), (2, 2)",
    )
    for table in ("cages", "birds"):
        source.execute(
            f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            f"CREATE POLICY tenants ON {table} USING (id::text = current_setting('app.tenant', true))",
            EVERY_ROW.format(table),
        )
    return rig


def misfits(rig):
    return check(rig.sequencer.site.config, rig.sequencer.site.source).misfits


@pytest.mark.parametrize("poll", ["", 'poll = "1s"'])
def test_a_plain_policy_serves_and_the_loss_of_it_deletes_nothing(source, zoo, as_superuser, poll):
    assert zoo.follow(BIRDS + poll).rows(owner=b"8") == [(2, 2)] and not misfits(zoo)
    source.execute("DROP POLICY every_row ON cages")
    as_superuser("UPDATE birds SET cage = 2")
    zoo.jump(2)
    with pytest.raises(GaplessError, match=r'row-level security policy for table "(cages|birds)".*USING \(true\)'):
        zoo.sync()
    assert not zoo.fetch() and misfits(zoo)

    source.execute(EVERY_ROW.format("cages"))
    assert zoo.sync().put == [{"id": 1, "cage": 2}]


@pytest.mark.parametrize(
    "change",
    [
        "CREATE POLICY few ON birds AS RESTRICTIVE USING (id = 1)",
        "ALTER POLICY every_row ON birds TO postgres",
        "ALTER POLICY every_row ON birds USING (current_setting('app.admin', true) IS NULL)",
        "DROP POLICY every_row ON birds; CREATE POLICY writes ON birds FOR UPDATE USING (true)",
    ],
)
def test_check_refuses_a_policy_that_could_hide_a_row(source, zoo, change):
    zoo.follow(BIRDS)
    source.execute(change)
    [misfit] = misfits(zoo)
    assert "row-level security" in misfit and "USING (true)" in misfit


def test_a_subquery_could_read_a_table_that_has_no_such_policy(source, zoo):
    zoo.start('[tables.birds]\npoll = "1m"\ndeleted_when = "cage NOT IN (SELECT id FROM cages)"')
    source.execute("DROP POLICY every_row ON cages")
    assert "row-level security" in misfits(zoo)[0]
