"use strict";
// Numbers and times in words, and the making of elements. Every name reaches the page as text, never as markup.

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const unitOf = (seconds) => UNITS.find(([, length]) => seconds >= 2 * length) ?? UNITS.at(-1);

function span(seconds) {
  const [unit, length] = unitOf(seconds);
  return seconds < 1 ? "<1s" : `${Math.floor(seconds / length)}${unit}`;
}

const lag = (seconds) => (seconds === null ? "–" : seconds ? span(seconds) : "0");

function size(bytes) {
  const step = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${(bytes / 1000 ** step).toFixed(1)} ${["bytes", "kB", "MB", "GB", "TB"][step]}`;
}

function clockTime(moment) {
  const date = new Date(moment);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

// The content is a text, an element or a list of those.
function element(tag, content, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[content].flat());
  return made;
}

// Gives a node this content, and touches only what differs. So the reader's selection and focus outlast a refresh.
function update(node, content) {
  const wanted = [content].flat().map((part) => (typeof part === "string" ? new Text(part) : part));
  wanted.forEach((part, n) => {
    const present = node.childNodes[n];
    if (!present) node.append(part);
    else if (present.isEqualNode(part)) return;
    else if (part.childNodes.length && present.cloneNode().isEqualNode(part.cloneNode())) {
      update(present, [...part.childNodes]);
    } else present.replaceWith(part);
  });
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}
