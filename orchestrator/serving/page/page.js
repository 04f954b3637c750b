// Names come from users' data, so they enter the page only as text nodes.

const POLL_MS = 3000;
const MAX_TASKS = 200;
const MAX_ANSWERS = 200;
const UPLOADS = 4;

const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const onDocs = location.pathname.endsWith("/docs");
let key = sessionStorage.getItem("key");
let tasks = [];
let shownVersion;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}
const note = (text, tag = "p") => make(tag, { className: "note" }, text);

async function call(path, options) {
  // A header is bytes, and a key may be any text.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const reply = await fetch(path, { ...options, headers: { Authorization: `Bearer ${bytes}` } });
  if (reply.status === 401) $("login").hidden = false;
  const body = await reply.json().catch(() => ({ error: `The server replied ${reply.status}.` }));
  if (!reply.ok) throw Object.assign(new Error(body.error), { status: reply.status });
  return body;
}

// Answers

function showRecord(record) {
  const { input, known, gate, version, nearest, ...own } = record;
  const { task, confidence, pictures, ...answer } = known ? own : (nearest ?? {});
  const said = Object.values(answer).filter((value) => typeof value === "string").join(", ");
  const certainty = confidence === undefined ? "" : ` ${percent(confidence)} sure of task and label.`;
  if (!known) {
    const guess = nearest ? (said ? `The nearest is ${said}, of the task ${task}.` : `The nearest task is ${task}.`) : "There are no tasks yet.";
    return [make("h3", {}, "Unknown"), make("p", {}, guess)];
  }
  const bars = Object.entries(gate).sort((a, b) => b[1] - a[1]).map(([name, value]) =>
    make("div", { className: "gate" }, make("span", {}, name), make("progress", { value }), make("span", {}, percent(value))),
  );
  const drawn = Object.entries(pictures ?? {}).map(([name, png]) =>
    make("img", { className: "drawn", src: `data:image/png;base64,${png}`, alt: name, title: name }),
  );
  return [make("h3", {}, said), ...drawn, make("p", {}, "Task ", make("b", {}, task), ".", certainty), note("The gates' probabilities"), ...bars];
}

function addCard(file) {
  const picture = make("img", { src: URL.createObjectURL(file), alt: "" });
  picture.onload = () => URL.revokeObjectURL(picture.src);
  picture.onerror = () => {
    URL.revokeObjectURL(picture.src);
    picture.style.visibility = "hidden";
  };
  const body = make("div", {}, note(file.name), make("p", {}, "Waiting…"));
  $("answers").prepend(make("article", { className: "card answer" }, picture, body));
  $("answers").children[MAX_ANSWERS]?.remove();
  return body;
}

function ask(files) {
  const waiting = [...files].reverse().map((file) => [file, addCard(file)]);
  const work = async () => {
    while (waiting.length) {
      const [file, body] = waiting.pop();
      try {
        const record = await call("predict", { method: "POST", body: file });
        body.replaceChildren(note(`${file.name} · version ${record.version}`), ...showRecord(record));
      } catch (error) {
        body.className = "failed";
        body.replaceChildren(note(file.name, "div"), make("p", {}, error.message));
      }
    }
  };
  for (let n = 0; n < UPLOADS; n++) work();
}

// Tasks

function showTasks() {
  const wanted = $("filter").value.trim().toLowerCase();
  const matches = (name) => name.toLowerCase().includes(wanted);
  const found = tasks.filter((task) => [task.name, ...(task.classes ?? [])].some(matches));
  const entries = found.slice(0, MAX_TASKS).map((task) => {
    const facts = [task.classes && `${task.classes.length} classes`, task.parent && `from ${task.parent}`];
    const classes = (task.classes ?? []).map((name) => make("span", {}, name));
    return make(
      "details", {},
      make("summary", {}, make("b", {}, task.name), note(facts.filter(Boolean).join(", "), "span")),
      make("div", { className: "classes" }, ...classes),
      note(task.reason),
    );
  });
  if (found.length > MAX_TASKS) entries.push(note(`And ${found.length - MAX_TASKS} more.`));
  $("tasks").replaceChildren(...(found.length ? entries : [note(tasks.length ? "None matches." : "None yet.")]));
}

// The API

function typeOf(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  return schema.items ? `list of ${typeOf(schema.items)}` : (schema.format ?? schema.type ?? "any");
}

const terms = (pairs) => make("dl", {}, ...pairs.flatMap(([term, text]) => [make("dt", {}, term), make("dd", {}, text)]));
const field = (name, schema, text) => [name, [typeOf(schema), text ?? schema.description].filter(Boolean).join(". ")];

function showApi({ paths, components }) {
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => {
      const reply = route.responses[200].content?.["application/json"];
      return make(
        "article", { className: "card" },
        make("h3", {}, make("code", {}, `${method.toUpperCase()} ${path}`)),
        make("p", {}, route.description),
        terms([
          ...(route.parameters ?? []).map((p) => field(p.in === "query" ? `?${p.name}` : p.name, p.schema, p.description)),
          ...Object.keys(route.requestBody?.content ?? {}).map((type) => ["body", type]),
          ...(reply ? [field("reply", reply.schema)] : []),
          ...(route.security ? [["key", "Authorization: Bearer KEY, if the server has one"]] : []),
        ]),
      );
    }),
  );
  const schemas = Object.entries(components.schemas).map(([name, schema]) =>
    make(
      "article", { className: "card" },
      make("h3", {}, name),
      schema.description && make("p", {}, schema.description),
      terms(Object.entries(schema.properties).map(([key, property]) => field(key, property))),
    ),
  );
  $("routes").replaceChildren(...routes);
  $("schemas").replaceChildren(...schemas);
}

// Keeping up with the server

async function refresh() {
  let problem = "";
  try {
    const health = await call("healthz");
    $("version").textContent = `version ${health.version}`;
    problem = health.problem ?? "";
    if (health.version !== shownVersion && $("login").hidden) {
      if (onDocs) showApi(await call("openapi.json"));
      else showTasks((tasks = await call("tasks")));
      $(onDocs ? "api" : "home").hidden = false;
      shownVersion = health.version;
    }
  } catch (error) {
    if (error.status === 401) problem = key ? "That key is wrong." : "";
    else problem = error.status ? error.message : "The server does not answer.";
  }
  Object.assign($("problem"), { textContent: problem, hidden: !problem });
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("key").value.trim()));
  $("login").hidden = true;
  refresh();
};
$("filter").oninput = showTasks;
$("files").onchange = ({ target }) => {
  ask(target.files);
  target.value = "";
};
document.onpaste = (event) => ask(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") ask(event.dataTransfer.files);
};
refresh();
setInterval(refresh, POLL_MS);
