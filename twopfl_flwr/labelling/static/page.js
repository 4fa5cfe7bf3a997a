// The page's state, its buttons and its keys. Names only ever reach the page as textContent.

import { getImage, getState, getSuggestion, postAnswer } from "./server.js";
import { Viewer } from "./viewer.js";

const LETTERS = [..."abcdefghijklmnopqrstuvwxyz"];
const CLASS_KEYS = [..."123456789", ...LETTERS, ...LETTERS.map((letter) => `⇧${letter}`)];
const PRELOADED = 3;
const SEARCH_FROM = 13;
const REFRESH_MS = 4000;

const $ = (id) => document.getElementById(id);
const viewer = new Viewer($("stage"), $("scale"));
const choices = new Map(); // Each label's button.
const keys = new Map(); // Each key's button.
const undoable = [];
let state = { restored: 0 };
let labels = new Map(); // By file, in the list's order.
let current = null; // A file, or null past the end of the list.
let visit = 0; // Counts moves, so that a late reply about another image is dropped.
let visible = false;
let saving = false;
let version = 0; // Counts saves, so that a refresh that one overtook is dropped.

const files = () => [...labels.keys()];
const index = () => (current === null ? labels.size : files().indexOf(current));
// A label that is no class would stop the next run, so its image is asked about again.
const unanswered = (from = 0) => files().slice(from).filter((file) => !choices.has(labels.get(file)));

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

function render() {
  const label = labels.get(current);
  const answers = [...labels.values()].filter((answer) => choices.has(answer));
  $("progress").max = $("position").max = labels.size;
  $("progress").value = answers.length;
  $("tally").textContent = `${answers.length} of ${labels.size} answered`;
  $("total").textContent = `of ${labels.size}`;
  if (document.activeElement !== $("position")) {
    $("position").value = current === null ? "" : index() + 1;
  }
  for (const [name, button] of choices) {
    button.disabled = !visible; // Nobody should label an image that they have not seen.
    button.setAttribute("aria-pressed", name === label);
    button.lastChild.textContent = answers.filter((answer) => answer === name).length || "";
  }
  const isStray = label && !choices.has(label);
  say("stray", isStray ? `The list has “${label}” here, which is not a class. Choose one.` : "");
  $("undo").disabled = !undoable.length;
  $("clear").disabled = !label;
  $("resume").disabled = answers.length === labels.size;
  $("back").disabled = index() === 0;
  $("skip").disabled = $("suggest").disabled = current === null;
  if (current === null) $("message").textContent = ending(labels.size - answers.length);
}

function ending(left) {
  const summary = left
    ? `That is the end of the list, with ${left} unanswered. Home goes to the first.`
    : "Every image is answered.";
  return `${summary}\n\n${state.nextStep}\nYou can close this page, and stop \`twopfl label\` with Ctrl-C.`;
}

async function go(file = null) {
  const mine = ++visit;
  current = file;
  visible = false;
  viewer.show(null);
  $("file").textContent = $("file").title = file ?? "";
  $("suggestion").textContent = "Show the suggestion";
  $("message").textContent = "Loading…";
  $("cover").hidden = false;
  render();
  if (file === null) return;
  const image = await getImage(file).catch((error) => error);
  if (mine !== visit) return;
  if (image instanceof Error) {
    $("message").textContent = `${image.message}\n\nPress → to skip it.`;
  } else {
    viewer.show(image);
    visible = $("cover").hidden = true;
    render();
  }
  // One at a time, so that the image that is wanted next never waits behind several.
  for (const next of unanswered(index() + 1).slice(0, PRELOADED)) {
    if (mine === visit) await getImage(next).catch(() => {});
  }
}

function move(file) {
  say("alert", "");
  go(file);
}

function adopt(next) {
  if (next.restored > state.restored) {
    const count = next.restored - state.restored;
    say("alert", `The list was saved elsewhere without ${count} of your answers. They are back in it.`);
  }
  state = next;
  labels = new Map(next.rows);
  if (current !== null && !labels.has(current)) go(unanswered()[0]);
  else render();
}

// Picks up what another tab or a spreadsheet has changed.
async function refresh() {
  if (saving) return;
  const before = version;
  const next = await getState();
  if (before === version) adopt(next);
}

// The page moves on only once the answer is on disk. Returns whether it is.
async function save(file, label, was) {
  saving = true;
  version++;
  say("alert", "");
  try {
    adopt(await postAnswer(file, label, was));
    $("saved").textContent = `Saved: ${label || "no answer"} for ${file}`;
    return true;
  } catch (error) {
    await getState().then(adopt, () => {});
    say("alert", `Not saved. ${error.message}`);
    return false;
  } finally {
    saving = false;
  }
}

async function answer(label) {
  const [file, was, mine] = [current, labels.get(current), visit];
  if (saving || !(await save(file, label, was))) return;
  if (label !== was) undoable.push({ file, label, was: choices.has(was) ? was : "" });
  if (label && mine === visit) go(unanswered(index() + 1)[0]);
  else render();
}

async function undo() {
  if (saving) return;
  const last = undoable.pop();
  const isUndone = await save(last.file, last.was, last.label);
  if (!isUndone && labels.get(last.file) === last.label) undoable.push(last);
  go(labels.has(last.file) ? last.file : current);
}

async function suggest() {
  const mine = visit;
  const name = await getSuggestion(current);
  if (mine !== visit) return;
  $("suggestion").textContent = name ? `The model suggests ${name}` : "There is no suggestion";
}

function addChoice(parent, label, key = "") {
  const button = parent.appendChild(document.createElement("button"));
  const part = (tag, className, textContent) =>
    Object.assign(document.createElement(tag), { className, textContent });
  button.append(part("kbd", "", key), part("span", "name", label), part("span", "count", ""));
  button.onclick = () => answer(label);
  choices.set(label, button);
  if (key) keys.set(key, button);
}

function addCommand(id, action, ...names) {
  $(id).onclick = action;
  for (const name of names) keys.set(name, $(id));
}

function filterClasses(text) {
  $("search").value = text;
  for (const name of state.classes) {
    choices.get(name).hidden = !name.toLowerCase().includes(text.toLowerCase());
  }
}

function onSearchKey({ key }) {
  const text = $("search").value.toLowerCase();
  if (key === "Enter") {
    const found = state.classes.filter((name) => !choices.get(name).hidden);
    const exact = found.find((name) => name.toLowerCase() === text);
    if (!exact && found.length !== 1) return;
    choices.get(exact ?? found[0]).click();
  } else if (key !== "Escape") return;
  filterClasses("");
  $("search").blur();
}

function onKey(event) {
  if (event.target instanceof HTMLInputElement || event.altKey) return;
  // By the Shift key and not the letter's case, so that Caps Lock cannot change the class.
  let key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey) key = `Ctrl+${key}`;
  else if (event.shiftKey && LETTERS.includes(key)) key = `⇧${key}`;
  const control = keys.get(key);
  // A key that is held down must not label image after image, or undo them.
  if (event.repeat && !control?.closest("nav")) event.preventDefault();
  else if (control) {
    event.preventDefault();
    control.click();
  }
}

async function start() {
  state = await getState();
  labels = new Map(state.rows);
  document.title = $("title").textContent = state.title;
  // Grades such as 0 to 4 are their own keys, as 1 for grade 0 would invite mistakes.
  const classKeys = state.classes.every((name) => /^\d$/.test(name)) ? state.classes : CLASS_KEYS;
  state.classes.forEach((name, at) => addChoice($("classes"), name, classKeys[at]));
  addChoice($("unsure"), state.cannotTell, keys.has("0") ? "x" : "0");
  addCommand("back", () => move(files()[index() - 1]), "ArrowLeft");
  addCommand("skip", () => move(files()[index() + 1]), "ArrowRight");
  addCommand("resume", () => move(unanswered()[0]), "Home");
  addCommand("undo", undo, "Backspace", "Ctrl+z");
  addCommand("clear", () => answer(""), "Delete");
  addCommand("suggest", suggest, "?");
  addCommand("in", () => viewer.zoomBy(1.4), "+", "=");
  addCommand("out", () => viewer.zoomBy(1 / 1.4), "-");
  addCommand("fit", () => viewer.toggle(), ".");
  addCommand("search", () => $("search").focus(), "/");
  $("search").hidden = state.classes.length < SEARCH_FROM;
  $("search").oninput = () => filterClasses($("search").value);
  $("search").onkeydown = onSearchKey;
  $("position").onkeydown = ({ key }) => key === "Enter" && $("position").blur();
  $("position").onchange = () => move(files()[$("position").value - 1] ?? current);
  $("position").onblur = render;
  document.onkeydown = onKey;
  // Otherwise Space would press a clicked button again, for the next image.
  document.onclick = ({ target, detail }) => detail && target.closest("button")?.blur();
  window.onfocus = refresh;
  setInterval(refresh, REFRESH_MS);
  go(unanswered()[0]);
}

window.onunhandledrejection = ({ reason }) => say("alert", reason.message);
start();
