// Signs in, shows the view that the address names, and keeps it up with the server.

import { $, call, namespace } from "./common.js";
import * as reference from "./reference.js";
import * as review from "./review.js";
import * as home from "./try.js";

const POLL_MS = 3000;

const views = { docs: ["api", reference], review: ["review", review] };
const [viewId, view] = views[location.pathname.split("/").pop()] ?? ["home", home];
let shownVersion = null;

async function showNamespaces() {
  const names = await call("namespaces");
  const current = namespace ?? names[0];
  $("namespace").replaceChildren(...names.map((name) => new Option(name, name, false, name === current)));
  $("namespace").hidden = names.length === 1 && current === "default";
}

async function refresh() {
  let problem = "";
  try {
    const health = await call("healthz");
    $("version").textContent = "version" in health ? `version ${health.version}` : "";
    problem = health.problem ?? "";
    if (health.version !== shownVersion && $("login").hidden) {
      await showNamespaces();
      await view.show(health, await call("workload"));
      $(viewId).hidden = false;
      shownVersion = health.version;
    }
  } catch (error) {
    if (error.status === 401) problem = sessionStorage.getItem("key") ? "That key is wrong." : "";
    else problem = error.status ? error.message : "The server does not answer.";
  }
  if (problem || $("login").hidden) Object.assign($("problem"), { textContent: problem, hidden: !problem });
}

async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  location.reload(); // nothing that another key was shown may stay
};
$("namespace").onchange = ({ target }) => (location.search = new URLSearchParams({ namespace: target.value }));
for (const link of document.querySelectorAll("nav a")) link.search = location.search;
poll();
