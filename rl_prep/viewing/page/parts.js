// What every view uses: elements, requests, addresses and numbers.

/** An element. Strings become text nodes, so nothing from the data is ever read as markup. */
export function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export async function request(path, query = {}, options = {}) {
  const answer = await fetch(`api/${path}?${new URLSearchParams(query)}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The page cannot reach rl-prep view. Is it still running?");
  });
  if (answer.ok) return answer;
  const isOurs = answer.headers.get("Content-Type") === "application/json";
  throw new Error(isOurs ? (await answer.json()).error : await answer.text());
}

export const api = async (...given) => (await request(...given)).json();

/** The address of a view. A change to null or "" takes that part away. */
export function link(path, query = {}, changes = {}) {
  const parts = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    parts.delete(name);
    for (const own of [value].flat()) if (own !== null && own !== "") parts.append(name, own);
  }
  return `#/${path}${parts.size ? `?${parts}` : ""}`;
}

export function number(value) {
  if (value === null || value === undefined) return "";
  return Number.isInteger(value) || !Number.isFinite(value) ? String(value) : String(Number(value.toPrecision(5)));
}

export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
export const words = (kind) => kind.replaceAll("_", " ");
export const notice = (...children) => h("p.notice", {}, children);
export const labelled = (label, ...controls) => h("label", {}, h("span", {}, label), h("div.row", {}, controls));

/** `choices` are values, or [value, label]. */
export function select(name, choices, value, onchange) {
  const pairs = choices.map((own) => (Array.isArray(own) ? own : [own, own]));
  const options = pairs.map(([own, label]) => h("option", { value: own, selected: own === value }, label));
  return h("select", { name, ariaLabel: name, onchange: (event) => onchange(event.target.value) }, options);
}

export function copyable(text) {
  const onclick = async (event) => {
    await navigator.clipboard.writeText(text);
    event.target.textContent = "Copied";
  };
  return h("div.copyable", {}, h("pre", {}, text), h("button", { onclick }, "Copy"));
}

export function saveMark(id, mark) {
  return api(`episodes/${id}/mark`, {}, { method: "PUT", body: JSON.stringify(mark) });
}
