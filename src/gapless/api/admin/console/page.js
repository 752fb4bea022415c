
// Every name reaches the page through textContent, never as markup.

const REFRESH = 5; // seconds: 720 requests an hour, well within a key's default limit
const STORED = `gapless key ${location.pathname}`;
const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
const TONES = { ok: "good", active: "good", pending: "warn", expiring: "warn", stalled: "bad", fault: "bad" };

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const unitOf = (seconds) => UNITS.find(([, length]) => seconds >= 2 * length) ?? UNITS.at(-1);

let secret = sessionStorage.getItem(STORED), samples = [], timer;

function span(seconds) {
  const [unit, length] = unitOf(seconds);
  return seconds < 1 ? "<1s" : `${Math.floor(seconds / length)}${unit}`;
}

const lag = (seconds) => (seconds === null ? "–" : seconds ? span(seconds) : "0");

function size(bytes) {
  const step = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${(bytes / 1000 ** step).toFixed(1)} ${["bytes", "kB", "MB", "GB", "TB"][step]}`;
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A cell is a text, an element or a list of those.
function fill(table, rows) {
  const labels = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const body = document.createElement("tbody");
  for (const cells of rows) {
    const row = body.insertRow();
    cells.forEach((content, n) => {
      const cell = row.insertCell();
      cell.dataset.label = labels[n];
      cell.append(...[content].flat());
    });
  }
  table.tBodies[0].replaceWith(body);
}

function expiry(key) {
  const left = key.expires_in_seconds;
  if (left === null) return key.checkpoints.length ? "never" : "–";
  const first = key.checkpoints.find((checkpoint) => checkpoint.expires_in_seconds === left);
  const tone = { expired: "bad", expiring: "warn" }[first.state];
  return [element("span", left ? `in ${span(left)}` : "expired", tone), element("small", first.table)];
}

function showVerdict({ ok, problems, warnings, tables, keys, store_bytes }) {
  const headline = ok ? "Capture is healthy" : counted(problems.length, "problem");
  byId("verdict").className = `card ${ok ? "good" : "bad"}`;
  byId("headline").textContent = headline + (warnings.length ? `, with ${counted(warnings.length, "warning")}` : "");
  document.title = ok ? "Gapless" : `Gapless: ${headline}`;
  const rows = tables.reduce((sum, table) => sum + table.rows, 0);
  const totals = [counted(tables.length, "table"), counted(rows, "row"), counted(keys.length, "key")];
  byId("summary").textContent = [...totals, `${size(store_bytes)} in the store`].join(" · ");
  byId("notices").replaceChildren(
    ...problems.map((text) => element("li", text, "bad")),
    ...warnings.map((text) => element("li", text, "warn")),
  );
}

function showRows({ time, tables, keys }) {
  const ago = (moment) => (moment ? `${span((Date.parse(time) - Date.parse(moment)) / 1000)} ago` : "never");
  const state = (thing) => element("span", thing.state, TONES[thing.state]);
  const urgency = (key) => (key.state === "active" && key.expires_in_seconds !== null ? key.expires_in_seconds : 1e12);
  fill(byId("tables"), tables.map((table) => [
    table.name,
    state(table),
    number(table.rows),
    number(table.changes),
    ago(table.last_change),
    table.backlog === null ? "–" : number(table.backlog),
  ]));
  fill(byId("keys"), [...keys].sort((a, b) => urgency(a) - urgency(b)).map((key) => [
    [key.name, element("small", Object.entries(key.owners).map((pair) => pair.join("=")).join(" "))],
    state(key),
    ago(key.last_request),
    lag(key.lag_seconds),
    expiry(key),
    number(key.rate_used) + (key.rate_limit === null ? "" : ` of ${number(key.rate_limit)}`),
  ]));
}

function showPlots() {
  const rates = samples.slice(1).map(({ time, changes }, n) => ({
    time,
    value: Math.max(0, changes - samples[n].changes) / (time - samples[n].time),
  }));
  const lags = samples.map(({ time, lag_seconds }) => ({ time, value: lag_seconds }));
  plot(byId("changes-plot"), rates, brief);
  plot(byId("lag-plot"), lags, lag, (greatest) => unitOf(greatest)[1]);
}

function show({ status, history }) {
  samples = history;
  byId("sign-in").hidden = byId("outage").hidden = true;
  byId("report").hidden = byId("forget").hidden = false;
  byId("updated").textContent = `Updated ${new Date(status.time).toLocaleTimeString()}`;
  showVerdict(status);
  showRows(status);
  showPlots();
}

function askForKey(reason = "") {
  secret = null;
  clearTimeout(timer);
  sessionStorage.removeItem(STORED);
  byId("report").hidden = byId("forget").hidden = byId("outage").hidden = true;
  byId("sign-in").hidden = false;
  byId("updated").textContent = "";
  byId("refusal").textContent = reason;
  byId("key").focus();
}

async function load(key) {
  try {
    // Relative, so that it holds under any prefix.
    const response = await fetch("status", { headers: { "X-API-Key": key }, signal: AbortSignal.timeout(30_000) });
    return { code: response.status, body: await response.json() };
  } catch {
    return { code: 0, body: { detail: "The server does not answer." } };
  }
}

async function refresh() {
  const key = secret;
  const { code, body } = await load(key);
  if (key !== secret) return;
  if (code === 401 || code === 403) return askForKey(body.detail);
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH * 1000);
  if (code === 200) return show(body);
  byId("outage").textContent = `Cannot refresh: ${body.detail ?? code}`;
  byId("outage").hidden = byId("forget").hidden = false;
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(typed)) return askForKey("That is not an API key.");
  sessionStorage.setItem(STORED, (secret = typed));
  refresh();
});
byId("forget").addEventListener("click", () => askForKey());
document.addEventListener("visibilitychange", () => secret && !document.hidden && refresh());
addEventListener("resize", showPlots);

if (secret) refresh();
else askForKey();
