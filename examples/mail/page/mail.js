import { follow } from "/clients/follow.js";

const SUPPORT = "3";
const copyOf = (template) => document.getElementById(template).content.firstElementChild.cloneNode(true);

// One user's device. Its buttons only call the application. All that it shows comes from Gapless.
function device(user, colleague) {
  const view = copyOf("device");
  const status = view.querySelector(".status");
  const tables = { mailboxes: new Map(), messages: new Map() };
  let checkpoints, savedToken, connection, isSending;

  async function token({ renew }) {
    if (renew || !savedToken) savedToken = await (await fetch(`/login/${user}`, { method: "POST" })).text();
    return savedToken;
  }

  const store = {
    load: () => checkpoints,
    save(run) {
      for (const name of run.reset) tables[name].clear();
      for (const [name, changes] of Object.entries(run.rows)) {
        for (const [id, row] of changes) row ? tables[name].set(id, row) : tables[name].delete(id);
      }
      checkpoints = run.checkpoints;
      status.textContent = run.stale.length ? "Behind" : "Live";
      show(view.querySelector(".mailboxes"), [...tables.mailboxes.values()].sort((a, b) => a.id - b.id), "mailbox", fillMailbox);
    },
  };

  function connect(online) {
    connection?.abort();
    view.querySelector("fieldset").disabled = !online;
    status.textContent = online ? "Connecting" : "Offline";
    if (!online) return;
    connection = new AbortController();
    const onError = () => (status.textContent = "Reconnecting");
    const { signal } = connection;
    follow({ url: "/sync", token, tables: { mailboxes: {}, messages: {} }, tabs: user, signal, onError }, store);
  }

  async function act(action, body) {
    try {
      const headers = { Authorization: `Bearer ${await token({ renew: true })}` };
      const response = await fetch(`/actions/${action}`, { method: "POST", headers, body: JSON.stringify(body) });
      if (!response.ok) throw new Error(await response.text());
      return true;
    } catch (error) {
      status.textContent = `Not saved: ${error.message}`;
    }
  }

  function fillMailbox(element, { id, name, keeper, members }) {
    const shared = members.includes(colleague);
    element.querySelector("h3").textContent = name;
    element.querySelector(".members").textContent = members.length > 1 ? `Shared by ${members.join(" and ")}` : "Private";
    Object.assign(element.querySelector(".share"), {
      hidden: id !== SUPPORT || keeper !== user,
      textContent: `${shared ? "Stop sharing" : "Share"} with ${colleague}`,
      onclick: () => act(shared ? "unshare" : "share", { id, member: colleague }),
    });
    for (const folder of ["inbox", "archive"]) {
      const messages = [...tables.messages.values()].filter((m) => String(m.mailbox_id) === id && m.folder === folder);
      messages.sort((a, b) => b.received_at - a.received_at || b.id - a.id);
      show(element.querySelector(`.${folder}`), messages, "message", fillMessage);
    }
  }

  function fillMessage(element, { id, folder, sender, subject }) {
    element.querySelector(".subject").textContent = subject;
    element.querySelector(".sender").textContent = sender;
    element.querySelector(".move").textContent = folder === "inbox" ? "Archive" : "To inbox";
    element.querySelector(".move").onclick = () => act("move", { id, folder: folder === "inbox" ? "archive" : "inbox" });
    element.querySelector(".delete").onclick = () => act("delete", { id });
  }

  view.id = view.querySelector("h2").textContent = user;
  view.querySelector(".online").onchange = (event) => connect(event.target.checked);
  view.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    if (await act("send", Object.fromEntries(new FormData(event.target)))) event.target.subject.value = "";
    isSending = false;
  };
  // By the second click of a double click, another message's button may be under the pointer.
  view.addEventListener("click", (event) => {
    if (event.detail < 2 || !event.target.matches("button")) return;
    event.preventDefault();
    event.stopPropagation();
  }, { capture: true });
  connect(true);
  return view;
}

// Makes a list show these rows. An element whose row is still there stays, so it keeps the focus.
function show(list, rows, template, fill) {
  const elements = new Map([...list.children].map((element) => [element.dataset.id, element]));
  const ids = new Set(rows.map((row) => row.id));
  for (const [id, element] of elements) if (!ids.has(id)) element.remove();
  rows.forEach((row, position) => {
    const element = elements.get(row.id) ?? copyOf(template);
    element.dataset.id = row.id;
    fill(element, row);
    if (list.children[position] !== element) list.insertBefore(element, list.children[position]);
  });
}

document.querySelector("main").append(device("Ada", "Ben"), device("Ben", "Ada"));
