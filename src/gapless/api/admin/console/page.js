
// Asks for the key, and keeps the report fresh or says that it is not.

const REFRESH = 4000; // milliseconds from an answer to the next request: 900 an hour, within a key's default limit
const LATE = 5000; // after which an answer is overdue
const TIMEOUT = 120_000;
const STORED = `gapless key ${location.pathname}`;

let secret = sessionStorage.getItem(STORED);
let report = null;
let asked = 0; // the number of the last request. An answer to an earlier one is dropped.
let refreshAt = 0;
let nextRefresh, overdue;

function askForKey(reason = "") {
  secret = report = null;
  asked += 1;
  clearTimeout(nextRefresh);
  clearTimeout(overdue);
  sessionStorage.removeItem(STORED);
  byId("report").replaceChildren();
  byId("forget").hidden = byId("outage").hidden = true;
  byId("sign-in").hidden = false;
  byId("updated").textContent = "";
  byId("refusal").textContent = reason;
  // A name that is free, so that the command works however many keys there are.
  byId("how-to").textContent = `gapless key create console-${Math.random().toString(36).slice(2, 8)} --type raw`;
  document.title = "Gapless";
  byId("key").focus();
}

function showAnswer(answer) {
  byId("sign-in").hidden = byId("outage").hidden = true;
  byId("forget").hidden = false;
  update(byId("updated"), `Updated ${clockTime(answer.time)}`);
  report ??= new Report(() => refresh({ reuse: true }));
  report.adopt(answer);
}

function showOutage(reason) {
  const headline = report ? `Nothing is known since ${clockTime(report.answer.time)}` : "Nothing is known yet";
  update(byId("outage").querySelector("h2"), headline);
  update(byId("outage").querySelector("p"), reason);
  byId("outage").hidden = byId("forget").hidden = false;
  byId("sign-in").hidden = true;
  document.title = "Gapless: state unknown";
  report?.show(false);
}

async function load(question) {
  try {
    // The path is relative, so that it holds under any prefix.
    const response = await fetch("status", {
      method: "POST",
      headers: { "X-API-Key": secret },
      body: JSON.stringify(question),
      signal: AbortSignal.timeout(TIMEOUT),
    });
    const body = await response.json().catch(() => ({})); // a proxy's error is not JSON
    const reason = body.error?.message ?? `The server answers ${response.status}, with no report.`;
    return { code: response.status, body, reason, retryAfter: 1000 * response.headers.get("Retry-After") };
  } catch {
    return { body: {}, reason: "The server does not answer. Check that `gapless serve` is running." };
  }
}

// To search, sort or page, the report that is on the screen may be reused.
async function refresh({ reuse = false } = {}) {
  const request = (asked += 1);
  clearTimeout(nextRefresh);
  clearTimeout(overdue);
  overdue = setTimeout(showOutage, LATE, "The server is slow to answer.");
  if (!report) byId("updated").textContent = "Loading…";
  const recent = reuse && report?.isCurrent ? report.answer.time : null;
  if (!recent) refreshAt = Date.now() + REFRESH; // in case the reader's next click drops its answer
  const { code, body, reason, retryAfter } = await load({ question: report?.question ?? {}, recent });
  if (request !== asked) return;
  clearTimeout(overdue);
  if (!report) byId("updated").textContent = "";

  if (!recent) refreshAt = Date.now() + REFRESH;
  if (code === 401 || code === 403) return askForKey(`${reason} Enter another key.`);
  if (body.totals) showAnswer(body);
  else if (code === 429) {
    refreshAt = Date.now() + Math.min(retryAfter || Infinity, 30_000); // the limit may be raised meanwhile
    showOutage(
      `This key has used up its requests until ${clockTime(Date.now() + retryAfter)}. ` +
        "Use another key, or lift this one's limit with `gapless key update NAME --rate-limit none`.",
    );
  } else showOutage(reason);
  nextRefresh = setTimeout(() => document.hidden || refresh(), refreshAt - Date.now());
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
// A hidden tab asks for nothing, so its title must not go on saying what the state is.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) document.title = "Gapless";
  else if (secret) refresh();
});
// The notice of an outage stays at the top of the window, and the lists' headers below it.
new ResizeObserver(() => document.documentElement.style.setProperty("--outage", `${byId("outage").offsetHeight}px`))
  .observe(byId("outage"));
addEventListener("resize", () => report?.showPlots());

if (secret) refresh();
else askForKey();
