// Follows /_gapless/sync. The RxDB and WatermelonDB recipes beside this file both use it.
//
//   url      the server's root
//   token    async ({ renew }) => a key or a token. `renew` is true after the last one was refused.
//   tables   like { orders: { filters: { status: "open" } }, lines: {} }. Each table's key is `id`.
//   signal   stops it
//   tabs     in a browser, a name that all tabs share which follow the same tables for the same user (see `amongTabs`)
//
// `store.save` gets each finished run: its `reset`, `stale` and `checkpoints`, and as `rows` a Map for each table from
// an id to its row, or to null if it is deleted. `store.load` gives back the last checkpoints that were saved.
export async function follow({ url, token, tables, limit = 1000, signal, tabs, onError = console.warn }, store) {
  const turn = tabs && globalThis.navigator?.locks ? amongTabs(tabs, signal) : null;
  let run, renew = false, failures = 0, wait = 0; // the first run does not wait, so the app soon knows it is current
  while (!signal?.aborted) {
    try {
      run ??= newRun(tables, (await store.load()) ?? {});
      const body = { tables: run.tables, cursor: run.cursor, limit, wait };
      const { status, text, retryAfter } = await post(url, await token({ renew }), body, signal);
      renew = status === 401;
      if (status === 404) run = undefined; // the cursor cannot go on, so start the run again
      if (status !== 200) throw Object.assign(new Error(`Sync failed with ${status}: ${text}`), { status, retryAfter });

      const page = parse(text);
      for (const [name, { rows, deleted }] of Object.entries(page.changes)) {
        for (const id of deleted) run.rows[name].set(String(id), null);
        for (const row of rows) run.rows[name].set(String(row.id), { ...row, id: String(row.id) });
      }
      run.cursor = page.next_cursor;
      if (!page.has_more) {
        const { rows } = run;
        run = undefined;
        await store.save({ rows, reset: page.reset, stale: page.stale, checkpoints: page.checkpoints });
        wait = !turn || (await turn.mayWait()) ? 50 : 0;
      }
      failures = 0;
    } catch (error) {
      if (signal?.aborted) return;
      onError(error);
      turn?.announce();
      wait = 0;
      const seconds = error.retryAfter || Math.min(30, 2 ** failures++) * Math.random();
      await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    }
  }
}

// Over HTTP/1.1 a browser opens six connections to a server, for all of its tabs. If long polls held them all, every
// other request would hang. So one tab leads and polls, and the others ask, with no wait, whenever it has had an answer.
function amongTabs(name, signal) {
  const channel = new BroadcastChannel(`gapless ${name}`);
  let leads = false, wake, woken = new Promise((resolve) => (wake = resolve));
  const stopped = new Promise((resolve) => signal?.addEventListener("abort", resolve));
  const lead = () => {
    leads = true;
    wake();
    return stopped; // the lock is held until then, or until the tab closes
  };
  navigator.locks.request(channel.name, { signal }, lead).catch(() => {}); // it is refused if we stop first
  channel.onmessage = () => wake();
  stopped.then(() => channel.close());

  const announce = () => leads && !signal?.aborted && channel.postMessage("");
  async function mayWait() {
    if (!leads) await Promise.race([woken, stopped]);
    woken = new Promise((resolve) => (wake = resolve));
    announce();
    return leads;
  }
  return { announce, mayWait };
}

function newRun(tables, checkpoints) {
  const run = { tables: {}, rows: {}, cursor: null };
  for (const name of Object.keys(tables)) {
    run.tables[name] = { ...tables[name], checkpoint: checkpoints[name] };
    run.rows[name] = new Map();
  }
  return run;
}

async function post(url, token, body, signal) {
  // A connection that was lost without a sound would otherwise be waited on for ever.
  const request = new AbortController();
  const abort = () => request.abort();
  const timer = setTimeout(abort, 90_000);
  signal?.addEventListener("abort", abort);
  if (signal?.aborted) abort();
  try {
    const response = await fetch(`${url}/_gapless/sync`, {
      method: "POST",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: request.signal,
    });
    const retryAfter = Number(response.headers.get("Retry-After"));
    return { status: response.status, text: await response.text(), retryAfter };
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
  }
}

// JSON.parse rounds long decimals, and integers past 2^53, which can give two rows one id. So those become strings.
function parse(text) {
  const stringOrNumber = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
  return JSON.parse(text.replace(stringOrNumber, (value) => (value[0] === '"' || isExact(value) ? value : `"${value}"`)));
}

function isExact(numeral) {
  const digits = (text) => text.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
  const number = Number(numeral);
  return /^-?\d+$/.test(numeral) ? Number.isSafeInteger(number) : digits(String(number)) === digits(numeral);
}
