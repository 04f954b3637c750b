// The Try view: answers for dropped files and typed texts, and the list of tasks.

import { $, call, make, note, percent, showBlob } from "./common.js";

const PAGE = 100;
const TYPING_MS = 200;
const MAX_ANSWERS = 200;
const UPLOADS = 4;
const TOP_LABELS = 3;

let tasks = [];
let hasClasses = false;
let listings = 0;
let typing;
let hasInbox = false;
let workload = {};

// Answers

const bar = (className, name, value) =>
  make("div", { className }, make("span", {}, name), make("progress", { value }), make("span", {}, percent(value)));

const drawn = (pictures) =>
  Object.entries(pictures ?? {}).map(([name, png]) =>
    make("img", { className: `drawn ${name}`, src: `data:image/png;base64,${png}`, alt: name, title: name }),
  );

function showRecord(record) {
  const { input, text, truncated, known, gate, version, nearest, top, ...own } = record;
  const { task, confidence, pictures, ...answer } = known ? own : (nearest ?? {});
  const said = Object.values(answer).filter((value) => typeof value === "string").join(", ");
  const certainty = confidence === undefined ? "" : ` ${percent(confidence)} sure of task and label.`;
  const labels = (top ?? []).map((each) => bar("top", each.task === task ? each.label : `${each.label} (${each.task})`, each.confidence));
  if (top) labels.unshift(note("The top labels"));
  if (!known) {
    const guess = nearest ? (said ? `The nearest is ${said}, of the task ${task}.` : `The nearest task is ${task}.`) : "There are no tasks yet.";
    return [make("h3", {}, "Unknown"), make("p", {}, guess), ...labels];
  }
  const gates = Object.entries(gate).sort((a, b) => b[1] - a[1]).map(([name, value]) => bar("gate", name, value));
  return [make("h3", {}, said), ...drawn(pictures), make("p", {}, "Task ", make("b", {}, task), ".", certainty), ...labels, note("The gates' probabilities"), ...gates];
}

function formOf(file) {
  const form = new FormData();
  form.append("file", file);
  return form;
}

function reportButton(file) {
  const outcome = note("", "span");
  const button = make("button", {}, "This is wrong");
  button.onclick = async () => {
    try {
      await call("inbox", { method: "POST", body: formOf(file) });
      button.disabled = true;
      outcome.replaceChildren("Sent to ", make("a", { href: `review${location.search}` }, "Review"), ".");
    } catch (error) {
      outcome.textContent = error.message;
    }
  };
  return make("p", { className: "row" }, button, outcome);
}

function heatMapButton(file, task) {
  const row = make("p", {});
  const button = make("button", {}, "Show the evidence");
  button.onclick = async () => {
    button.disabled = true;
    try {
      const record = await call("predict", { method: "POST", body: formOf(file), query: { task, pictures: true, reject: "false" } });
      row.replaceChildren(...drawn(record.pictures), note(`Red marks the evidence for ${record.label}.`, "span"));
    } catch (error) {
      row.replaceChildren(note(error.message, "span"));
    }
  };
  row.append(button);
  return row;
}

function addCard(file) {
  const body = make("div", {}, note(file.name), make("p", {}, "Waiting…"));
  const preview = !workload.text && showBlob(make("img", { alt: "" }), file);
  $("answers").prepend(make("article", { className: preview ? "card answer" : "card" }, preview, body));
  $("answers").children[MAX_ANSWERS]?.remove();
  return body;
}

function ask(files) {
  const query = { task: $("picker").value, top_k: hasClasses && TOP_LABELS };
  const waiting = [...files].reverse().map((file) => [file, addCard(file)]);
  const work = async () => {
    while (waiting.length) {
      const [file, body] = waiting.pop();
      try {
        const record = await call("predict", { method: "POST", body: formOf(file), query });
        const quoted = workload.text ? [make("blockquote", {}, record.text)] : [];
        if (record.truncated) quoted.push(note("The text is long, so only this start of it was read."));
        body.replaceChildren(note(`${file.name} · version ${record.version}`), ...quoted, ...showRecord(record));
        const task = record.task ?? record.nearest?.task;
        if (workload.heat_maps && task) body.append(heatMapButton(file, task));
        if (hasInbox) body.append(reportButton(file));
      } catch (error) {
        body.className = "failed";
        body.replaceChildren(note(file.name, "div"), make("p", {}, error.message));
      }
    }
  };
  for (let n = 0; n < UPLOADS; n++) work();
}

// Tasks

function taskEntry(task) {
  const facts = [task.classes && `${task.classes.length} classes`, task.parent && `from ${task.parent}`];
  const classes = (task.classes ?? []).map((name) => make("span", {}, name));
  return make(
    "details", {},
    make("summary", {}, make("b", {}, task.name), note(facts.filter(Boolean).join(", "), "span")),
    make("div", { className: "classes" }, ...classes),
    note(task.reason),
  );
}

async function showTasks(offset = 0) {
  const search = $("filter").value.trim();
  const listing = ++listings;
  const found = await call("tasks", { query: { search, offset, limit: PAGE + 1 } });
  if (listing !== listings) return; // a later search has begun
  tasks = [...tasks.slice(0, offset), ...found.slice(0, PAGE)];
  hasClasses ||= Boolean(tasks[0]?.classes);
  const more = make("button", { onclick: () => updateTasks(tasks.length) }, "Show more");
  const entries = [...tasks.map(taskEntry), ...(found.length > PAGE ? [more] : [])];
  $("tasks").replaceChildren(...(tasks.length ? entries : [note(search ? "None matches." : "None yet.")]));
  showPicker();
}

const updateTasks = (offset) => showTasks(offset).catch((error) => $("tasks").replaceChildren(note(error.message)));

function showPicker() {
  const picked = $("picker").value;
  const names = new Set([picked, ...tasks.map((task) => task.name)].filter(Boolean));
  const options = [...names].map((name) => new Option(name, name, false, name === picked));
  $("picker").replaceChildren(new Option("Any task", ""), ...options);
}

export async function show(health, traits) {
  hasInbox = health.inbox;
  workload = traits;
  await showTasks();
  $("filter").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(updateTasks, TYPING_MS);
  };
  $("files").onchange = () => {
    ask($("files").files);
    $("files").value = "";
  };
  $("files").onchange(); // for those that were chosen while the page was loading
  $("typing").hidden = !workload.text;
  $("typing").onsubmit = (event) => {
    event.preventDefault();
    ask([new File([$("text").value], "typed")]);
    $("text").value = "";
  };
  $("text").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("typing").requestSubmit();
  };
  document.onpaste = (event) => ask(event.clipboardData.files);
  document.ondragover = document.ondragleave = document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") ask(event.dataTransfer.files);
  };
}
