// Keeps WatermelonDB tables equal to Gapless tables of the same names. It takes the options of follow.js.
// Each run is one transaction, so the tables always show one instant of the server.
import { synchronize } from "@nozbe/watermelondb/sync/index.js";
import { follow } from "./follow.js";

export function syncWatermelonDB(database, options) {
  const { version, tables } = database.schema;
  return follow(options, {
    async load() {
      // A new schema may have columns that the old one dropped, so it starts afresh.
      const saved = await database.localStorage.get("gapless");
      return saved?.version === version ? saved.checkpoints : {};
    },
    async save({ rows, reset, checkpoints }) {
      const changes = {};
      for (const [name, byId] of Object.entries(rows)) {
        const updated = [...byId.values()].filter(Boolean).map((row) => record(row, tables[name]));
        changes[name] = { created: [], updated, deleted: [...byId.keys()].filter((id) => !byId.get(id)) };
      }
      const override = Object.fromEntries(reset.map((name) => [name, "replacement"]));
      await synchronize({
        database,
        sendCreatedAsUpdated: true, // the server does not know which rows this device holds
        // WatermelonDB requires a timestamp. It is the checkpoints that say where we are.
        pullChanges: async () => ({ changes, timestamp: Date.now(), experimentalStrategy: { default: "incremental", override } }),
      });
      // These go last. If the app stops before, the same changes come again, which does no harm.
      await database.localStorage.set("gapless", { version, checkpoints });
    },
  });
}

// WatermelonDB empties a string column that is given anything else, such as a numeric foreign key or a nested field.
function record(row, table) {
  const asText = ([name, value]) =>
    table.columns[name]?.type === "string" && value !== null && typeof value !== "string" ? JSON.stringify(value) : value;
  return Object.fromEntries(Object.entries(row).map((field) => [field[0], asText(field)]));
}
