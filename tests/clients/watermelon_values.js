// Syncs the table `things` into WatermelonDB once for each of some columns, and prints its value or the error.
import { appSchema, Database, Model, tableSchema } from "@nozbe/watermelondb";
import loki from "@nozbe/watermelondb/adapters/lokijs/index.js";
import { syncWatermelonDB } from "./watermelondb.js";

const [url, key, columns] = process.argv.slice(2);
console.log = console.error; // the library's own messages must stay out of the answer

async function arriving(column) {
  const schema = appSchema({ version: 1, tables: [tableSchema({ name: "things", columns: [column] })] });
  const database = new Database({
    adapter: new loki.default({ schema, useWebWorker: false, useIncrementalIndexedDB: false }),
    modelClasses: [class extends Model { static table = "things"; }],
  });
  const stopping = new AbortController();
  const outcome = await new Promise((resolve) => {
    const onError = (error) => resolve(error.message);
    syncWatermelonDB(database, { url, token: async () => key, tables: { things: {} }, signal: stopping.signal, onError });
    database.get("things").query().observe().subscribe(([thing]) => thing && resolve(thing._raw[column.name]));
  });
  stopping.abort();
  return outcome;
}

process.stdout.write(JSON.stringify(await Promise.all(JSON.parse(columns).map(arriving))), () => process.exit());
