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

// WatermelonDB turns a value that is not of its column's type into 0, "", false or null, and says nothing. So each
// value is converted here, and one that would not survive stops the run.
function record(row, table) {
  const converted = { id: row.id };
  for (const { name, type, isOptional } of table.columnArray.filter((column) => column.name in row)) {
    const value = row[name] === null ? null : CONVERSIONS[type](row[name]);
    if (value === undefined || (value === null && !isOptional)) {
      const remedy = value === null ? "Make it optional" : "Make it a string column";
      const aside = /^(created|updated)_at$/.test(name) ? ", under another name" : ""; // these must be plain numbers
      throw new Error(`${table.name}.${name} cannot hold the value of row ${row.id}. ${remedy}${aside}.`);
    }
    converted[name] = value;
  }
  return converted;
}

// Each gives undefined for a value that it cannot convert.
const CONVERSIONS = {
  string: (value) => (typeof value === "string" ? value : JSON.stringify(value)),
  boolean: (value) => ([true, false, 1, 0].includes(value) ? Boolean(value) : undefined),
  number: (value) => (typeof value === "number" || typeof value === "boolean" ? Number(value) : milliseconds(value)),
};

// WatermelonDB keeps a time as milliseconds since 1970. One with no offset is taken as UTC.
function milliseconds(value) {
  const time = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?)(?:\.(\d{1,6}))?(Z|[+-]\d\d:\d\d)?)?$/;
  const [, day, clock = "00:00", fraction = "", offset = "Z"] = (typeof value === "string" && time.exec(value)) || [];
  const whole = day ? Date.parse(`${day}T${clock}${offset}`) : NaN;
  return Number.isNaN(whole) ? undefined : whole + Number(fraction.padEnd(6, "0")) / 1000;
}
