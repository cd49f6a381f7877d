"use strict";
// Users' words reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const about = JSON.parse(document.body.dataset.about);
const LIST_STEP = 100;
const BINS = 20;

const sentences = Array.from(document.querySelectorAll(".sentence"), (element, position) => {
  const [score, cells] = JSON.parse(element.dataset.row);
  const cell = (name) => cells[about.columns[name]] ?? "";
  const marked = element.classList.contains("claim");
  const rank = "checkworthy" in about.columns ? Number(cell("checkworthy")) : score;
  return { element, position, score, rank, cells, marked, speaker: cell("speaker"), time: cell("time") };
});
const ranked = sentences.filter(({ score }) => score !== null).sort((a, b) => b.rank - a.rank);
const sentenceOf = new WeakMap(sentences.map((sentence) => [sentence.element, sentence]));

let threshold = about.threshold; // kept apart from the slider, which rounds it
let speaker = null;
let claims = [];
let current = null;

const count = (number) => number.toLocaleString("en");
const isChosen = (sentence) => speaker === null || sentence.speaker === speaker;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// The ranked list

function listItem(sentence, rank) {
  const { figure, status } = sentence.element.dataset;
  const words = make("span", "words", sentence.element.textContent);
  const strength = Object.keys(about.levels).filter((name) => sentence.rank >= about.levels[name]);
  const shown = "checkworthy" in about.columns ? sentence.rank.toFixed(6).slice(0, 4) : figure;
  const details = [sentence.speaker, sentence.time, status].filter(Boolean).map((text) => make("bdi", "", text));
  const button = make("button", sentence === current ? "current" : "", make("span", "rank", rank), words);
  button.append(make("span", ["claim", ...strength].join(" "), shown), make("span", "meta", ...details));
  words.dir = "auto";
  button.tabIndex = rank === 1 ? 0 : -1; // the list is one tab stop, and the arrow keys move within it
  button.addEventListener("click", () => showInDocument(sentence));
  sentence.button = button;
  return make("li", "", button);
}

function listMore() {
  const start = byId("list").childElementCount;
  byId("list").append(...claims.slice(start, start + LIST_STEP).map((claim, at) => listItem(claim, start + at + 1)));
  const left = claims.length - byId("list").childElementCount;
  byId("more").hidden = !left;
  byId("more").textContent = `Show more (${count(left)} left)`;
}

function focusItem(button) {
  if (!button?.isConnected) return;
  byId("list").querySelector("[tabindex='0']").tabIndex = -1;
  button.tabIndex = 0;
  button.focus();
}

// Filters

function drawHistogram(chosen) {
  const counts = Array(BINS).fill(0);
  for (const { score } of chosen) counts[Math.min(BINS - 1, Math.floor(score * BINS))] += 1;
  const bars = counts.map((number, bin) => {
    const bar = make("i", (bin + 0.5) / BINS >= threshold ? "passes" : "");
    bar.style.height = `${(100 * number) / Math.max(1, ...counts)}%`;
    return bar;
  });
  byId("histogram").replaceChildren(...bars);
}

function update() {
  for (const sentence of ranked) {
    const marked = sentence.score >= threshold;
    if (marked !== sentence.marked) sentence.marked = sentence.element.classList.toggle("claim", marked);
  }
  const chosen = ranked.filter(isChosen);
  claims = chosen.filter(({ marked }) => marked);
  drawHistogram(chosen);
  byId("shown-threshold").value = threshold.toFixed(4).replace(/0{1,2}$/, "");
  byId("count").textContent = `${count(claims.length)} of ${count(sentences.filter(isChosen).length)} marked`;
  byId("none").hidden = claims.length > 0;
  for (const id of ["download", "previous", "next"]) byId(id).disabled = !claims.length;
  byId("list").replaceChildren();
  listMore();
}

function offerSpeakers() {
  const speakers = [...new Set(sentences.map((sentence) => sentence.speaker))];
  for (const name of speakers) byId("speaker").add(new Option(name || "(no speaker)"));
  byId("who").hidden = speakers.length < 2;
  byId("speaker").addEventListener("change", ({ target }) => {
    speaker = speakers[target.selectedIndex - 1] ?? null;
    for (const sentence of sentences) sentence.element.closest(".passage").hidden = !isChosen(sentence);
    for (const part of document.querySelectorAll(".part")) part.hidden = !part.querySelector(".passage:not([hidden])");
    update();
  });
}

// Moving between the list and the document

function showView(view) {
  document.body.dataset.view = view;
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === view);
}

function select(sentence) {
  for (const element of document.querySelectorAll(".current")) element.classList.remove("current");
  current = sentence;
  for (const element of [sentence.element, sentence.button]) element?.classList.add("current");
}

function showInDocument(sentence) {
  showView("document");
  select(sentence);
  sentence.element.tabIndex = -1;
  sentence.element.focus({ preventScroll: true });
  sentence.element.scrollIntoView({ block: "center" });
}

function showInList() {
  showView("ranking");
  focusItem(current?.button?.isConnected ? current.button : byId("list").querySelector("button"));
}

function step(direction) {
  const inOrder = [...claims].sort((a, b) => direction * (a.position - b.position));
  const next = inOrder.find((claim) => current && direction * (claim.position - current.position) > 0) ?? inOrder[0];
  if (next) showInDocument(next);
}

// The download

function csvCell(text) {
  // A spreadsheet runs what starts with = + - or @, and in some countries it starts a new cell at a semicolon.
  const isNumber = /^[+-]?\d+([.,]\d+)?$/.test(text);
  const inert = isNumber ? text : text.replace(/(^|;)(?=\s*[=+\-@])/g, "$1'");
  return `"${inert.replaceAll('"', '""')}"`;
}

function download() {
  const rows = claims.map(({ cells }) => cells.map((cell, at) => (at === about.columns.verifiable ? "1" : cell)));
  const lines = [about.names, ...rows].map((cells) => `${cells.map(csvCell).join(",")}\r\n`);
  const link = make("a", "");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" })); // Excel needs the mark
  link.download = about.download;
  link.click();
}

// Events

byId("threshold").value = threshold;
byId("threshold").addEventListener("input", ({ target }) => {
  threshold = target.valueAsNumber;
  update();
});
byId("download").addEventListener("click", download);
byId("previous").addEventListener("click", () => step(-1));
byId("next").addEventListener("click", () => step(1));
byId("more").addEventListener("click", () => {
  const first = claims[byId("list").childElementCount];
  listMore();
  focusItem(first.button);
});
byId("views").addEventListener("click", ({ target }) => {
  if (target.value === "document" && current) showInDocument(current);
  else if (target.value === "ranking" && current) showInList();
  else if (target.value) showView(target.value);
});
byId("document").addEventListener("click", ({ target }) => {
  if (!sentenceOf.has(target)) return;
  select(sentenceOf.get(target));
  current.button?.scrollIntoView({ block: "nearest" });
});
byId("list").addEventListener("keydown", (event) => {
  const item = event.target.parentElement;
  if (event.key === "ArrowDown" && !item.nextElementSibling) listMore();
  const { firstElementChild: Home, lastElementChild: End } = byId("list");
  const next = { ArrowDown: item.nextElementSibling, ArrowUp: item.previousElementSibling, Home, End }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  focusItem(next?.firstElementChild);
});
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  const actions = { n: () => step(1), p: () => step(-1), escape: showInList };
  actions[event.key.toLowerCase()]?.();
});

const unmeasured = sentences.filter(({ element }) => element.dataset.status === about.unmeasured).length;
byId("language").hidden = !unmeasured;
byId("language").textContent = "In a language that the detector has not been measured on, as far as we can tell: "
  + `${count(unmeasured)} of ${count(sentences.length)}. Do not rely on those numbers.`;
for (const id of ["controls", "views", "ranking", "steps"]) byId(id).hidden = false;
offerSpeakers();
showView("document");
update();
