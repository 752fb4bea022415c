
const TONES = {
  ok: "good", active: "good",
  pending: "warn", expiring: "warn", failing: "warn", paused: "warn",
  stalled: "bad", fault: "bad",
};

const state = (thing) => element("span", thing.state, TONES[thing.state]);
const keyButton = (key) => element("button", key.name, "link key");
const withTable = (figure, checkpoint) =>
  [figure, Object.assign(element("small", checkpoint.table, "cut"), { title: checkpoint.table })];

function backlog(table) {
  if (table.backlog !== null) return number(table.backlog);
  if (table.capture === "log") return `log, ${size(table.log_behind_bytes)}`;
  return element("span", table.capture ?? "–", table.scanned_because ? "warn" : "");
}

function expiry({ state, expires_in_seconds: left }) {
  if (left === null) return "never";
  return element("span", left ? `in ${span(left)}` : "expired", { expired: "bad", expiring: "warn" }[state]);
}

// All that the page shows of the server's answers. `onChange` is called when the reader wants to see something else.
class Report {
  constructor(onChange) {
    byId("report").replaceChildren(byId("report-template").content.cloneNode(true));
    this.onChange = onChange;
    this.opened = null; // a key's name
    this.answer = null;
    this.isCurrent = true;
    this.tables = this.listTables();
    this.keys = this.listKeys();
    this.checkpoints = this.listCheckpoints();
    for (const id of ["behind", "keys"]) {
      byId(id).addEventListener("click", ({ target }) => target.matches(".key") && this.open(target.textContent));
    }
    byId("close").addEventListener("click", () => byId("opened").close());
    byId("opened").addEventListener("close", () => (this.opened = null));
  }

  listTables() {
    const columns = [
      ["name", "Table", (table) => table.name],
      ["state", "State", state],
      ["rows", "Rows", (table) => number(table.rows)],
      ["changes", "Changes", (table) => number(table.changes)],
      ["last_change", "Last change", (table) => [this.when(table.last_change), ...this.lastLoad(table)]],
      ["backlog", "Backlog", backlog],
    ];
    return this.list("tables", "Tables", "Name or state", columns, (table) => table.name);
  }

  lastLoad({ last_load, last_refusal }) {
    const isRefused = last_refusal && !(Date.parse(last_load) >= Date.parse(last_refusal));
    const refused = element("span", `load refused ${this.when(last_refusal)}`, isRefused ? "warn" : "");
    return [
      ...(last_load ? [element("small", `loaded ${this.when(last_load)}`)] : []),
      ...(last_refusal ? [element("small", refused)] : []),
    ];
  }

  listKeys() {
    const expires = ({ expiring: first }) =>
      !first ? "–" : first.expires_in_seconds === null ? "never" : withTable(expiry(first), first);
    const columns = [
      ["name", "Key", (key) => [keyButton(key), element("small", key.owners.join(" "))]],
      ["state", "State", state],
      ["last_request", "Last request", (key) => this.when(key.last_request)],
      ["lag", "Lag", (key) => (key.lag_seconds ? withTable(lag(key.lag_seconds), key.furthest) : lag(key.lag_seconds))],
      ["expiry", "Checkpoint expires", expires],
      ["rate", "Rate used", (key) => number(key.rate_used) + (key.rate_limit ? ` of ${number(key.rate_limit)}` : "")],
      ["webhook", "Webhook", (key) => (key.webhook ? state(key.webhook) : "–")],
    ];
    return this.list("keys", "Keys", "Name, owner or state", columns, (key) => key.name);
  }

  listCheckpoints() {
    const columns = [
      ["name", "Table", (checkpoint) => checkpoint.table],
      ["style", "Style", (checkpoint) => checkpoint.style],
      ["lag", "Lag", (checkpoint) => lag(checkpoint.lag_seconds)],
      ["expiry", "Checkpoint expires", expiry],
    ];
    return this.list("checkpoints", "Tables it has synced", "Name or style", columns, (checkpoint) => checkpoint.table);
  }

  list(id, title, hint, columns, nameOf) {
    return new List(byId(id), { title, hint, columns, nameOf, onChange: this.onChange });
  }

  open(name) {
    this.opened = name;
    this.checkpoints = this.listCheckpoints();
    update(byId("opened-name"), name);
    update(byId("opened-facts"), []);
    byId("opened").showModal();
    this.onChange();
  }

  get question() {
    const { tables, keys, opened, checkpoints } = this;
    return { tables: tables.wanted, keys: keys.wanted, opened, checkpoints: checkpoints.wanted };
  }

  // An age would be wrong as soon as the answer is old, so then it gives the time of day.
  when(moment) {
    if (!moment) return "never";
    if (!this.isCurrent) return clockTime(moment);
    return `${span((Date.parse(this.answer.time) - Date.parse(moment)) / 1000)} ago`;
  }

  adopt(answer) {
    this.answer = answer;
    for (const name of ["tables", "keys", "checkpoints"]) this[name].adopt(answer[name]);
    this.show(true);
  }

  show(isCurrent) {
    this.isCurrent = isCurrent;
    byId("report").className = isCurrent ? "" : "outdated";
    this.showVerdict();
    this.showPlots();
    this.tables.show(this.answer.tables);
    this.keys.show(this.answer.keys);
    if (this.opened !== null) this.showOpened();
  }

  showVerdict() {
    const { time, problems, warnings, totals, furthest_behind: key } = this.answer;
    let headline = totals.problems ? counted(totals.problems, "problem") : "Capture is healthy";
    if (this.isCurrent) document.title = totals.problems ? `Gapless: ${headline}` : "Gapless";
    else headline = `At ${clockTime(time)}: ${totals.problems ? headline : "nothing at fault"}`;
    byId("verdict").className = `card ${!this.isCurrent ? "" : totals.problems ? "bad" : "good"}`;
    update(byId("headline"), headline + (totals.warnings ? `, with ${counted(totals.warnings, "warning")}` : ""));

    const counts = [counted(totals.tables, "table"), counted(totals.rows, "row"), counted(totals.keys, "key")];
    update(byId("summary"), [...counts, `${size(totals.store_bytes)} in the store`].join(" · "));
    update(byId("behind"), !key ? "No key is behind." : [
      "Furthest behind: ",
      keyButton(key),
      `, by ${span(key.lag_seconds)} in ${key.furthest.table}.`,
      totals.keys_behind > 1 ? ` ${number(totals.keys_behind)} keys lack a change.` : "",
    ]);
    const more = totals.problems + totals.warnings - problems.length - warnings.length;
    update(byId("notices"), [
      ...problems.map((text) => element("li", text, "bad")),
      ...warnings.map((text) => element("li", text, "warn")),
      ...(more ? [element("li", `And ${number(more)} more. \`gapless status\` lists them all.`)] : []),
    ]);
  }

  showOpened() {
    const { opened: key, checkpoints, time } = this.answer;
    const facts = key?.name === this.opened ? this.factsOf(key) : [this.isCurrent ? "This key is gone." : ""];
    if (!this.isCurrent) facts.unshift(`Nothing is known since ${clockTime(time)}.`);
    update(byId("opened-facts"), facts.filter(Boolean).map((fact) => element("li", fact)));
    byId("checkpoints").hidden = key?.name !== this.opened;
    this.checkpoints.show(checkpoints);
  }

  factsOf({ state, owners, last_request, webhook }) {
    const facts = [`State: ${state}`, `Owners: ${owners.join(" ") || "none"}`, `Last request: ${this.when(last_request)}`];
    if (webhook) facts.push(`Webhook: ${webhook.host}. Last delivered: ${this.when(webhook.last_success)}`);
    if (webhook?.failures) {
      const since = clockTime(webhook.failing_since);
      facts.push(element("span", `${counted(webhook.failures, "call")} failed since ${since}. ${webhook.error}`, "warn"));
    }
    return facts;
  }

  showPlots() {
    const samples = this.answer.history;
    const rates = samples.slice(1).map(({ time, changes }, n) => ({
      time,
      value: Math.max(0, changes - samples[n].changes) / (time - samples[n].time),
    }));
    const lags = samples.map(({ time, lag_seconds }) => ({ time, value: lag_seconds }));
    plot(byId("changes-plot"), rates, brief);
    plot(byId("lag-plot"), lags, lag, (greatest) => unitOf(greatest)[1]);
  }
}
