// The Review view: label, move and discard the inputs in the inbox. Each change is saved at once.

import { $, call, make, note, percent, send, showBlob } from "./common.js";

const FIRST_SHOWN = 24;
const MAX_OPTIONS = 500;
const COMPANIONS = 32;
const UNGROUPED = "none";
const LOOKS = {
  new_class: (group) => `Looks like a new class of ${group.nearest}`,
  new_style: (group) => `Looks like a new style of ${group.nearest}`,
  new_task: () => "Looks like something new",
};

let tasks = [];
let groups = new Map(); // by id
let inputs = new Map(); // by id; each gains its `group` and its `tile`
let cards = new Map(); // by key; kept between renders, with whatever is typed in them
let loaded = false;
let takesText = false;
let saving = Promise.resolve();

const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const say = (text, failed = false) => Object.assign($("status"), { textContent: text, className: failed ? "bad" : "note" });
const selected = () => [...inputs.values()].filter((input) => input.selected);

// Saving

function save(changed, review, apply, message) {
  if (!changed.length) return say("Select some inputs first.");
  const body = JSON.stringify({ inputs: changed.map((input) => input.id), ...review });
  saving = saving.then(async () => {
    try {
      await call("inbox/reviews", { method: "POST", body });
    } catch (error) {
      return say(`Not saved. ${error.status ? error.message : "The server does not answer."}`, true);
    }
    const next = tileAfter(changed);
    for (const input of changed) apply(Object.assign(input, { selected: false }));
    render();
    next?.focus();
    say(message);
  });
}

function label(changed, task, name) {
  const [taskName, className] = [task.trim(), name.trim()];
  const apply = (input) => Object.assign(input, { task: taskName, label: className });
  save(changed, { task: taskName, label: className }, apply, `Labelled ${count(changed.length, "input")} ${className}.`);
}

function accept(changed) {
  const suggested = changed.filter((input) => input.suggested);
  if (!suggested.length) return say(changed.length ? "There is no suggestion to accept." : "Select some inputs first.");
  for (const same of Map.groupBy(suggested, ({ suggested }) => JSON.stringify([suggested.task, suggested.label])).values()) {
    label(same, same[0].suggested.task, same[0].suggested.label);
  }
}

function move(changed, group, message = `Moved ${count(changed.length, "input")}.`) {
  const beside = (groups.get(group)?.inputs ?? []).filter((id) => inputs.has(id)).slice(0, COMPANIONS);
  const apply = (input) => Object.assign(input, { group, moved: true, task: null, label: null });
  save(changed, { beside }, apply, message);
}

function unlabel(changed) {
  const labelled = changed.filter((input) => input.label);
  const message = `Unlabelled ${count(labelled.length, "input")}.`;
  for (const [group, same] of Map.groupBy(labelled, (input) => input.moved && input.group)) {
    if (group) move(same, group, message);
    else save(same, {}, (input) => Object.assign(input, { task: null, label: null }), message);
  }
}

function discard(changed) {
  if (changed.length > 1 && !confirm(`Delete these ${changed.length} inputs for good?`)) return;
  save(changed, { discard: true }, (input) => inputs.delete(input.id), `Discarded ${count(changed.length, "input")}.`);
}

// Drawing

const previews = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    previews.unobserve(target);
    send(`inbox/${target.input.id}/${takesText ? "text" : "picture"}`).then(
      async (reply) => (takesText ? target.firstChild.append((await reply.json()).text) : showBlob(target.firstChild, await reply.blob())),
      (error) => error.status !== 404 && setTimeout(() => previews.observe(target), 2000),
    );
  }
}, { rootMargin: "300px" });

function tileOf(input) {
  const { name, reason, suggested } = input;
  if (!input.tile) {
    const guess = suggested ? `Suggested: ${suggested.label}, of ${suggested.task} (${percent(suggested.confidence)})` : "No suggestion";
    const caption = make("span", {}, suggested ? `${suggested.label}?` : "?");
    input.tile = make("button", { className: "tile", input, title: `${name}\n${reason}\n${guess}` }, takesText ? make("q", {}) : make("img", { alt: "" }), caption);
    input.tile.onclick = () => {
      input.selected = !input.selected;
      render();
    };
    previews.observe(input.tile);
  }
  input.tile.lastChild.hidden = Boolean(input.label);
  input.tile.ariaPressed = Boolean(input.selected);
  return input.tile;
}

function labelForm(members, task, name, action) {
  const field = (text, list, value) => {
    const input = make("input", { value: value ?? "", placeholder: text, ariaLabel: text, required: true, maxLength: 100, autocomplete: "off" });
    input.setAttribute("list", list);
    return input;
  };
  const [taskField, classField] = [field("Task", "task-names", task), field("Class", "class-names", name)];
  classField.onfocus = async () => {
    const name = taskField.value.trim();
    await lookUp(name);
    listNames("class-names", classesOf(name));
  };
  const form = make("form", { className: "row" }, taskField, classField, make("button", {}, action));
  form.onsubmit = (event) => {
    event.preventDefault();
    label(members(), taskField.value, classField.value);
  };
  return form;
}

/** Only the first tasks are listed at the start. */
async function lookUp(name) {
  if (!name || tasks.length < MAX_OPTIONS || tasks.some((task) => task.name === name)) return;
  tasks.push(...(await call("tasks", { query: { search: name, limit: MAX_OPTIONS } }).catch(() => [])));
}

const classesOf = (name) => [
  ...(tasks.find((task) => task.name === name)?.classes ?? []),
  ...[...inputs.values()].filter((input) => input.task === name).map((input) => input.label),
];

function listNames(id, names) {
  $(id).replaceChildren(...[...new Set(names)].slice(0, MAX_OPTIONS).map((name) => new Option(name)));
}

function newCard({ title, about, task, name, isStyle, action }) {
  const card = make("article", { className: "card group", ariaLabel: title, shown: FIRST_SHOWN });
  card.size = note("", "span");
  card.tiles = make("div", { className: "tiles" });
  card.more = make("button", { className: "more" });
  card.more.onclick = () => {
    card.shown *= 4;
    render();
  };
  card.append(make("div", { className: "row" }, make("h3", {}, title), card.size, note(about, "span")), card.tiles, card.more);
  if (action) {
    const form = labelForm(() => card.members, task, name, action);
    if (isStyle) form.append(make("button", { type: "button", onclick: () => accept(card.members) }, "Accept all suggestions"));
    form.append(make("button", { type: "button", onclick: () => discard(card.members) }, "Discard all"));
    card.append(form);
  }
  return card;
}

/** The card that an input belongs on. Cards are drawn in order of rank. */
function placeOf(input) {
  const group = groups.get(input.group);
  if (input.label) {
    const [task, name] = [input.task, input.label];
    return { key: JSON.stringify([task, name]), rank: groups.size + 2, title: name, about: `Labelled, in the task ${task}`, task, name, action: "Rename" };
  }
  if (group) {
    const task = group.kind === "new_task" ? "" : group.nearest;
    const isStyle = group.kind === "new_style"; // its classes are known, and may be mixed
    return { key: group.group, rank: group.number, title: `Group ${group.number}`, about: LOOKS[group.kind](group), task, isStyle, action: "Label all" };
  }
  if (input.reason === "reported") return { key: "reported", rank: 0, title: "Reported", about: "Someone said that the answer was wrong" };
  return { key: UNGROUPED, rank: groups.size + 1, title: "In no group", about: "Unknown or doubtful, and unlike the rest" };
}

/** Leaves alone the children that stay, so that they keep the focus. */
function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index]));
}

function render() {
  const places = [...Map.groupBy(inputs.values(), (input) => placeOf(input).key).values()]
    .map((members) => ({ ...placeOf(members[0]), members }))
    .sort((a, b) => a.rank - b.rank || a.key.localeCompare(b.key));
  cards = new Map(places.map((place) => [place.key, Object.assign(cards.get(place.key) ?? newCard(place), { members: place.members })]));
  for (const { members, shown, size, tiles, more } of cards.values()) {
    size.textContent = count(members.length, "input");
    setChildren(tiles, members.slice(0, shown).map(tileOf));
    Object.assign(more, { hidden: members.length <= shown, textContent: `Show more (${members.length - shown} hidden)` });
  }
  setChildren($("groups"), [...cards.values()]);
  // One tab stop for each card. The arrow keys move within it.
  for (const tile of document.querySelectorAll(".tile")) tile.tabIndex = tile.previousSibling ? -1 : 0;

  const labelled = [...inputs.values()].filter((input) => input.label);
  const targets = places.filter((place) => place.action).map(({ key, title, task }) => new Option(groups.has(key) ? title : `${title} (${task})`, key));
  $("move").replaceChildren(new Option("Move to…", ""), ...targets, new Option("No group", UNGROUPED));
  $("summary").textContent = inputs.size ? `${count(inputs.size, "input")}, ${labelled.length} labelled` : "The inbox is empty";
  $("selection").hidden = !selected().length;
  $("selected").textContent = `${selected().length} selected`;
  $("learn").hidden = !labelled.length;
  listNames("task-names", [...labelled.map((input) => input.task), ...tasks.map((task) => task.name)]);
}

// The keyboard

function tileAfter(changed) {
  const tiles = [...document.querySelectorAll(".tile")];
  const staying = (tile) => !changed.includes(tile.input);
  const first = tiles.findIndex((tile) => !staying(tile));
  return tiles.slice(first).find(staying) ?? tiles.findLast(staying) ?? tiles[0];
}

function step(tile, key) {
  const tiles = [...document.querySelectorAll(".tile")];
  const index = tiles.indexOf(tile);
  const onward = key === "ArrowRight" || key === "ArrowDown" ? tiles.slice(index + 1) : tiles.slice(0, index).reverse();
  if (key === "ArrowLeft" || key === "ArrowRight") return onward[0];
  const line = onward.find((other) => other.offsetTop !== tile.offsetTop)?.offsetTop;
  const distance = (other) => Math.abs(other.offsetLeft - tile.offsetLeft);
  return onward.filter((other) => other.offsetTop === line).sort((a, b) => distance(a) - distance(b))[0];
}

function onKey(event) {
  const tile = event.target.closest(".tile");
  if (!tile || event.ctrlKey || event.metaKey || event.altKey) return;
  const chosen = selected().length ? selected() : [tile.input];
  const choose = (field) => {
    for (const input of chosen) input.selected = true;
    render();
    field.focus();
  };
  const actions = {
    a: () => accept(chosen),
    delete: () => discard(chosen),
    backspace: () => discard(chosen),
    u: () => unlabel(chosen),
    l: () => choose($("selection").querySelector("input")),
    m: () => choose($("move")),
    g: () => tile.closest(".group").querySelector("input")?.focus(),
  };
  const isArrow = event.key.startsWith("Arrow");
  const action = isArrow ? () => step(tile, event.key)?.focus() : actions[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  if (isArrow || !event.repeat) action(); // the focus moves on, so a held key would hit other inputs
}

function deselect() {
  const [first] = selected();
  for (const input of inputs.values()) input.selected = false;
  render();
  first?.tile.focus();
}

// Loading

async function load() {
  say("Grouping…");
  const listing = await call("inbox");
  const all = new Map(listing.inputs.toReversed().map((input) => [input.id, { ...input, group: UNGROUPED }]));
  const isDone = (group) => group.inputs.every((id) => all.get(id).label);
  const ranked = listing.groups.toSorted((a, b) => isDone(a) - isDone(b));
  groups = new Map(ranked.map((group, index) => [group.group, { ...group, number: index + 1 }]));
  const grouped = listing.groups.flatMap((group) => group.inputs.map((id) => [id, Object.assign(all.get(id), { group: group.group })]));
  [inputs, cards] = [new Map([...grouped, ...all]), new Map()];
  render();
  say("");
}

function setUp() {
  $("selected").after(labelForm(selected, "", "", "Label"));
  $("accept").onclick = () => accept(selected());
  $("discard").onclick = () => discard(selected());
  $("unlabel").onclick = () => unlabel(selected());
  $("deselect").onclick = deselect;
  $("moving").onsubmit = (event) => {
    event.preventDefault();
    const key = $("move").value;
    if (groups.has(key) || key === UNGROUPED) move(selected(), key);
    else if (key) label(selected(), ...JSON.parse(key));
  };
  $("move").onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    $("moving").requestSubmit();
  };
  $("regroup").onclick = () => load().catch((error) => say(error.message, true));
  $("groups").onkeydown = onKey;
  $("review").addEventListener("keydown", (event) => event.key === "Escape" && deselect());
}

export async function show(health, workload) {
  takesText = workload.text;
  $("reviewing").hidden = !health.inbox;
  $("no-inbox").hidden = Boolean(health.inbox);
  if (!health.inbox) return;
  if (!loaded) setUp();
  loaded = true;
  const own = $("namespace").value;
  $("command").textContent = `expertgate learn --inbox PLACE${own === "default" ? "" : ` --namespace ${own}`}`;
  tasks = await call("tasks", { query: { limit: MAX_OPTIONS } });
  await load();
}
