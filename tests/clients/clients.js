// Runs every client library against one server. It takes a command on each line, and answers each with a line of JSON.
import { createHmac } from "node:crypto";
import { createInterface } from "node:readline";
import { Shape, ShapeStream } from "@electric-sql/client";
import { appSchema, Database, Model, tableSchema } from "@nozbe/watermelondb";
import loki from "@nozbe/watermelondb/adapters/lokijs/index.js";
import { createCollection, createLiveQueryCollection } from "@tanstack/db";
import { electricCollectionOptions } from "@tanstack/electric-db-collection";
import { createRxDatabase } from "rxdb";
import { getRxStorageMemory } from "rxdb/plugins/storage-memory";
import { syncRxDB } from "./rxdb.js";
import { syncWatermelonDB } from "./watermelondb.js";

const [url, secret] = process.argv.slice(2);
console.log = console.error; // the libraries' own messages must stay out of the answers
const counts = { refused: 0, refetched: 0, reset: 0 };

const realFetch = fetch;
globalThis.fetch = async (...request) => {
  const response = await realFetch(...request);
  if (response.status === 401) counts.refused++;
  if (response.status === 409) counts.refetched++;
  if (response.ok && request[1]?.method === "POST") {
    const page = await response.clone().json();
    if (!page.has_more && page.reset.length) counts.reset++;
  }
  return response;
};

// Stands in for an application's login. Its first token has expired, and it makes another only when asked to.
function login() {
  const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
  const sign = (seconds) => {
    const claims = { sub: "5", aud: "mail", exp: Math.ceil(Date.now() / 1000) + seconds };
    const text = `${encode({ alg: "HS256" })}.${encode(claims)}`;
    return `${text}.${createHmac("sha256", secret).update(text).digest("base64url")}`;
  };
  let token = sign(-5);
  return async ({ renew } = {}) => (renew ? (token = sign(6)) : token);
}

// As docs/clients.md has them.
function shapeOptions() {
  const token = login();
  return {
    url: `${url}/_gapless/shape`,
    params: { table: "mail", folder: "in" },
    headers: { Authorization: async () => `Bearer ${await token()}` },
    onError: async (error) => {
      if (error.status === 401) await token({ renew: true });
      if (error.status !== 400 && error.status !== 403) return {};
    },
    backoffOptions: { initialDelay: 100, maxDelay: 500, multiplier: 2 },
  };
}

const shape = new Shape(new ShapeStream(shapeOptions()));
const collection = createCollection(electricCollectionOptions({ shapeOptions: shapeOptions(), getKey: (row) => row.id }));
const query = createLiveQueryCollection({ query: (q) => q.from({ mail: collection }), startSync: true, gcTime: 0 });

const rx = await createRxDatabase({ name: "mail", storage: getRxStorageMemory(), localDocuments: true, multiInstance: false });
const schema = { version: 0, primaryKey: "id", type: "object", properties: { id: { type: "string", maxLength: 40 } } };
await rx.addCollections({ mail: { schema }, boxes: { schema } });

const strings = (...names) => names.map((name) => ({ name, type: "string", isOptional: true }));
const tables = [
  tableSchema({ name: "mail", columns: strings("box", "folder", "body", "label") }),
  tableSchema({ name: "boxes", columns: strings("name") }),
];
const melon = new Database({
  adapter: new loki.default({ schema: appSchema({ version: 1, tables }), useWebWorker: false, useIncrementalIndexedDB: false }),
  modelClasses: tables.map(({ name }) => class extends Model { static table = name; }),
});

let stopping, running;
function start() {
  stopping = new AbortController();
  const options = () => ({
    url,
    token: login(),
    tables: { mail: { filters: { folder: "in" } }, boxes: {} },
    limit: 7,
    signal: stopping.signal,
    onError: (error) => console.error(error.message),
  });
  running = Promise.all([syncRxDB(rx, options()), syncWatermelonDB(melon, options())]);
}

const copy = (rows) => Object.fromEntries(rows.map((row) => [row.id, [row.body, row.label.name ?? JSON.parse(row.label).name]]));
const melonRows = async (table) => (await melon.get(table).query().fetch()).map((record) => record._raw);
const rxRows = async (table) => (await rx[table].find().exec()).map((document) => document.toJSON());
const commands = {
  start,
  async stop() {
    stopping.abort();
    await running;
  },
  counts: () => counts,
  mail: async () => ({
    electric: copy(shape.currentRows),
    tanstack: copy(collection.toArray),
    "tanstack live query": copy(query.toArray),
    rxdb: copy(await rxRows("mail")),
    watermelondb: copy(await melonRows("mail")),
  }),
  boxes: async () => ({
    rxdb: (await rxRows("boxes")).map((box) => box.id).sort(),
    watermelondb: (await melonRows("boxes")).map((box) => box.id).sort(),
  }),
};

for await (const line of createInterface({ input: process.stdin })) {
  process.stdout.write(JSON.stringify((await commands[line]()) ?? null) + "\n");
}
process.exit();
