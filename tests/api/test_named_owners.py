from gapless.status.collecting import collect

SETTINGS = """
[tables.users]
owner_column = "id"
{user}
[tables.users.watermark]
[tables.profiles]
owner_column = "id"
{user}
[tables.profiles.watermark]
[tables.companies]
category = "firms"
owner_column = "id"
{company}
[tables.companies.watermark]
[tables.invoices]
owner_column = "company_id.id"
{company}
[tables.invoices.watermark]
"""
UNNAMED = SETTINGS.format(user="", company="")


def directory(api):
    api.source.execute(
        "CREATE TABLE users (id integer PRIMARY KEY)",
        "CREATE TABLE profiles (id integer PRIMARY KEY REFERENCES users)",
        "CREATE TABLE companies (id integer PRIMARY KEY)",
        "CREATE TABLE invoices (id integer PRIMARY KEY, company_id integer REFERENCES companies)",
        *(f"INSERT INTO {table} VALUES (1), (7)" for table in ("users", "profiles", "companies")),
    )


def statuses(api, *tables, **grants):
    key = api.key(owners={"id": "7"}, scopes=[f"{table}:read" for table in tables], **grants)
    return [api.get(f"/{table}", key).status_code for table in tables]


def test_user_7_is_not_company_7(api):
    directory(api)
    api.serve(UNNAMED)
    assert statuses(api, "users", "companies") == statuses(api, "profiles", "invoices") == [403, 403]
    assert statuses(api, "users", categories=["firms"]) == [403]
    assert statuses(api, "users", "profiles") == statuses(api, "companies", "invoices") == [200, 200]
    [problem] = collect(api.site).problems
    assert "'users'" in problem and "'companies'" in problem and "owner = " in problem

    api.serve(SETTINGS.format(user='owner = "user_id"', company='owner = "company_id"'))
    key = api.key(owners={"user_id": "7", "company_id": "1"}, scopes=["*:read"])
    assert [[row["id"] for row in api.read(path, key)["data"]] for path in ("/users", "/companies")] == [[7], [1]]
    assert statuses(api, "users") == [403]
    assert collect(api.site).ok


def test_tables_that_appear_after_the_start_are_kept_apart_too(sqlite_api):
    sqlite_api.serve(UNNAMED)
    directory(sqlite_api)
    assert statuses(sqlite_api, "users", "companies") == [403, 403]
