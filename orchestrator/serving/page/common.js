// Building elements, and calling the server.
// Names come from users' data, so they enter the page only as text nodes.

export const $ = (id) => document.getElementById(id);
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const namespace = new URLSearchParams(location.search).get("namespace");

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}
export const note = (text, tag = "p") => make(tag, { className: "note" }, text);

export function showBlob(image, blob) {
  image.src = URL.createObjectURL(blob);
  image.onload = () => URL.revokeObjectURL(image.src);
  image.onerror = () => {
    URL.revokeObjectURL(image.src);
    image.style.visibility = "hidden";
  };
  return image;
}

export async function send(path, { query = {}, ...options } = {}) {
  // A header is bytes, and a key may be any text.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const search = new URLSearchParams(Object.entries({ ...query, namespace }).filter(([, value]) => value));
  const reply = await fetch(`${path}?${search}`, { ...options, headers: { Authorization: `Bearer ${key}` } });
  if (reply.ok) return reply;
  if (reply.status === 401) $("login").hidden = false;
  const body = await reply.json().catch(() => ({ error: `The server replied ${reply.status}.` }));
  throw Object.assign(new Error(body.error), { status: reply.status });
}

export const call = async (path, options) => (await send(path, options)).json();
