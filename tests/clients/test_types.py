"""TypeScript's view of the OpenAPI description, by way of a public generator."""

import shutil
import subprocess
from pathlib import Path

MODULES = Path(__file__).parent / "node_modules"
SETTINGS = """
[tables.bills]
prefixes = { id = "bill_" }
fields.payer_name = "payer.name"
watermark = {}
position = {}
"""
# It compiles only if each type is exactly as it says.
USE = """
import type { Api, BillsItem, BillsRecord, BillsTombstone } from "./api";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
export const key: Same<[BillsRecord["id"], BillsItem["id"], BillsTombstone["id"]], [string, string, string]> = true;
export const required: Same<BillsRecord["cents"], number> = true;
export const nullable: Same<[BillsRecord["note"], BillsRecord["payer_name"]], [string | null, string | null]> = true;
export const bare: Same<keyof BillsTombstone, "id" | "deleted" | "updated_at"> = true;

export async function follow(api: Api<unknown>, copy: Map<string, number>) {
  for (const row of (await api.bills.listBills({ updated_after: 0 })).data.data) {
    // @ts-expect-error: it may be a tombstone
    row.cents;
    if (row.deleted) copy.delete(row.id);
    else copy.set(row.id, row.cents);
  }
}
"""


def test_in_generated_types_a_key_is_neither_optional_nor_nullable(sqlite_site, require, tmp_path):
    generator = MODULES / "swagger-typescript-api/dist/cli.mjs"
    require(shutil.which("node") and generator.exists(), "This needs Node.js, and `make clients`")
    sqlite_site.source.execute(
        "CREATE TABLE payers (id integer PRIMARY KEY, name text NOT NULL)",
        "CREATE TABLE bills (id int PRIMARY KEY, cents int NOT NULL, note text, payer int REFERENCES payers)",
    )
    (tmp_path / "openapi.json").write_text(sqlite_site.configure(SETTINGS).run("openapi").stdout)
    (tmp_path / "use.ts").write_text(USE)

    for command in (
        [generator, "generate", "--path", "openapi.json", "--name", "api.ts"],
        [MODULES / "typescript/bin/tsc", "--strict", "--noEmit", "use.ts"],
    ):
        done = subprocess.run(["node", *command], cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
