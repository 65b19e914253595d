// All marks, and the commands that apply them.

import { api, copyable, fill, h, link, saveMark } from "./parts.js";

export async function showMarks(view) {
  const { marks, exclude, command } = await api("marks", {}, { signal: view.signal });
  if (!marks.length) {
    const how = "Open an episode, and press X to drop it, or [ and ] to keep a span. Marks never change the data.";
    return fill(view.main, h("p", {}, "Nothing is marked yet."), h("p.faint", {}, how));
  }
  const line = ({ id, drop, spans }) =>
    h(
      "tr",
      {},
      h("td.number", {}, h("a", { href: link(`episode/${id}`, { marks: "any" }) }, id)),
      h("td", {}, drop ? h("span.tag.marks", {}, "drop") : spans.map(([start, stop]) => h("span.tag.kept", {}, `keep ${start} to ${stop - 1}`))),
      h("td.number", {}, h("button", { onclick: () => saveMark(id, {}).then(() => showMarks(view)) }, "Unmark")),
    );
  fill(
    view.main,
    h(
      "article.finding",
      {},
      h("h2", {}, "Make a store of what is kept"),
      h("p.faint", {}, "It copies no frame. Episodes without a mark stay whole. ", h("a", { href: "api/spans.csv", download: "spans.csv" }, "Download the spans file")),
      copyable(command),
    ),
    exclude &&
      h(
        "article.finding",
        {},
        h("h2", {}, "Or only leave out the dropped episodes"),
        h("p.faint", {}, "Add this to any build command, or to export."),
        copyable(`--exclude ${exclude}`),
      ),
    h("table.marked", {}, h("thead", {}, h("tr", {}, h("th.number", {}, "episode"), h("th", {}, "mark"), h("th"))), h("tbody", {}, marks.map(line))),
  );
}
