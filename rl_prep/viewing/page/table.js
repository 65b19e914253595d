// The table of episodes. Its filters are the parts of its address.

import { findings } from "./findings.js";
import { api, count, fill, h, labelled, link, notice, number, select, words } from "./parts.js";

const HEADINGS = { id: "episode", source_episode: "id there" };
const NUMBERS = ["id", "length", "return", "source_episode"];

export async function showTable({ main, about, query, signal }) {
  const filters = h("form.filters", { onsubmit: (event) => event.preventDefault() });
  const results = h("section", {});
  const lasting = about.columns.filter((name) => name !== "split" || about.splits.length > 1);
  const columns = [...lasting, "findings", "marks"];
  let turn = 0;

  // The fields stay as they are, so typing goes on undisturbed.
  function change(changes) {
    history.pushState(null, "", link("episodes", query, { page: null, ...changes }));
    query = new URLSearchParams(location.hash.split("?")[1]);
    return load();
  }

  function field(name, placeholder, type = "text") {
    const onchange = (event) => change({ [name]: event.target.value });
    return h("input", { name, placeholder, type, step: "any", value: query.get(name) ?? "", onchange });
  }

  const range = (name) => labelled(name, field(`least-${name}`, "from", "number"), field(`most-${name}`, "to", "number"));
  const choice = (name, choices) =>
    labelled(name, select(name, [["", "all"], ...choices], query.get(name), (value) => change({ [name]: value })));

  function findingChoice() {
    const kinds = findings.findings.filter((own) => own.episodes).map((own) => own.kind);
    const every = new Set(["any", "none", ...kinds, query.get("findings") ?? "any"]);
    return choice("findings", [...every].map((kind) => [kind, words(kind)]));
  }

  function addTest(event) {
    change({ where: [...query.getAll("where"), event.target.value] });
    event.target.value = "";
  }

  function heading(name) {
    const sort = query.get("sort") ?? "id";
    const way = sort === name ? "ascending" : sort === `-${name}` ? "descending" : null;
    const onclick = () => change({ sort: way === "ascending" || (!way && !lasting.includes(name)) ? `-${name}` : name });
    return h(NUMBERS.includes(name) ? "th.number" : "th", { ariaSort: way }, h("button", { onclick }, HEADINGS[name] ?? name));
  }

  function cell(row, name, href) {
    if (name === "id") return h("td.number", {}, h("a", { href }, row.id));
    if (Array.isArray(row[name])) return h("td", {}, row[name].map((kind) => h(`span.tag.${name}`, {}, words(kind))));
    if (NUMBERS.includes(name)) return h("td.number", {}, number(row[name]));
    return h(`td.${name}`, { title: row[name] ?? "" }, row[name]);
  }

  function line(row) {
    const href = link(`episode/${row.id}`, query);
    const picture = h("img", { src: `api/episodes/${row.id}/thumbnail`, loading: "lazy", alt: "" });
    const onclick = (event) => event.target.closest("a") || (location.hash = href);
    const cells = columns.map((name) => cell(row, name, href));
    return h(row.marks.includes("drop") ? "tr.dropped" : "tr", { onclick }, h("td.thumbnail", {}, picture), cells);
  }

  function pages({ total, start, each, rows }) {
    const turnTo = (label, page, disabled) =>
      h("button", { disabled, onclick: () => change({ page: page || null }).then(() => scrollTo(0, 0)) }, label);
    const shown = total > each ? `${(start + 1).toLocaleString("en")} to ${(start + rows.length).toLocaleString("en")} of ` : "";
    const buttons = [turnTo("Previous", start / each - 1, !start), turnTo("Next", start / each + 1, start + each >= total)];
    return h("div.row.pages", {}, h("span.faint", {}, shown + count(total, "episode")), total > each && buttons);
  }

  async function load() {
    const own = ++turn;
    const tests = query.getAll("where");
    const without = (test) => () => change({ where: tests.filter((other) => other !== test) });
    const chips = h("div.row.tests", {}, tests.map((test) => h("button", { title: "Remove", onclick: without(test) }, `${test}  ×`)));
    const shown = await api("episodes", query, { signal }).then(
      (page) => [
        page.total ? h("table", {}, h("thead", {}, h("tr", {}, h("th"), columns.map(heading))), h("tbody", {}, page.rows.map(line))) : notice("No episode passes these filters."),
        page.total > 0 && pages(page),
      ],
      (error) => notice(error.message),
    );
    if (own === turn) fill(results, tests.length > 0 && chips, shown);
  }

  let kinds = findingChoice();
  const where = h("input", { name: "where", placeholder: "max(reward) > 0", onchange: addTest });
  fill(
    filters,
    range("length"),
    columns.includes("return") && range("return"),
    columns.includes("task") && labelled("task", field("task", "contains")),
    Object.entries(about.choices).map(([name, choices]) => choices.length > 1 && choice(name, choices)),
    kinds,
    choice("marks", ["any", "none", "drop", "spans"]),
    labelled("--where", where),
  );
  addEventListener("findings", () => (kinds.replaceWith((kinds = findingChoice())), load()), { signal });
  fill(main, filters, results);
  await load();
}
