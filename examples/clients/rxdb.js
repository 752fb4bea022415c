// Keeps RxDB collections equal to Gapless tables of the same names. It takes the options of follow.js.
// Create the database with `localDocuments: true`. Each collection's primary key is `id`, a string.
//
// It writes the collections itself. RxDB's replication plugin cannot remove the rows that a `reset` leaves out, and it
// drops the checkpoint of an empty page, so a quiet table's would expire.
import { addRxPlugin } from "rxdb";
import { RxDBLeaderElectionPlugin } from "rxdb/plugins/leader-election";
import { RxDBLocalDocumentsPlugin } from "rxdb/plugins/local-documents";
import { follow } from "./follow.js";

addRxPlugin(RxDBLeaderElectionPlugin);
addRxPlugin(RxDBLocalDocumentsPlugin);

export async function syncRxDB(database, options) {
  await database.waitForLeadership(); // one tab syncs, and the others see what it writes
  // A collection with a new schema may want fields that the old one dropped, so it starts afresh.
  const versions = Object.keys(options.tables).map((name) => [name, database[name].schema.version]);
  return follow(options, {
    async load() {
      const saved = (await database.getLocal("gapless"))?.toJSON().data ?? {};
      return Object.fromEntries(versions.map(([name, version]) => [name, saved[`${name}-v${version}`]]));
    },
    async save({ rows, reset, checkpoints }) {
      for (const [name, changes] of Object.entries(rows)) {
        const collection = database[name];
        const gone = [...changes.keys()].filter((id) => !changes.get(id));
        if (reset.includes(name)) {
          for (const held of await collection.find().exec()) if (!changes.has(held.id)) gone.push(held.id);
        }
        const removed = await collection.bulkRemove(gone);
        const written = await collection.bulkUpsert([...changes.values()].filter(Boolean));
        const [error] = [...removed.error, ...written.error];
        if (error) throw new Error(`RxDB refused row ${error.documentId} of ${name}`, { cause: error });
      }
      // These go last. If the tab closes before, the same changes come again, which does no harm.
      const saved = versions.map(([name, version]) => [`${name}-v${version}`, checkpoints[name]]);
      await database.upsertLocal("gapless", Object.fromEntries(saved));
    },
  });
}
