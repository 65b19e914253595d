// The frame around the views, and which of them an address shows.

import { showEpisode } from "./episode.js";
import { findings, showFindings, watchFindings } from "./findings.js";
import { showMarks } from "./marks.js";
import { api, count, fill, h, link, notice } from "./parts.js";
import { showSamples } from "./samples.js";
import { showTable } from "./table.js";

const VIEWS = { episodes: showTable, episode: showEpisode, samples: showSamples, findings: showFindings, marks: showMarks };
const problem = document.querySelector("#problem");

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name === "AbortError") return;
  fill(problem, event.reason.message).hidden = false;
});
problem.onclick = () => (problem.hidden = true);

const about = await api("about");
const tabs = about.episodes ? ["episodes", "samples", "findings", "marks"] : ["samples"];
let leaving = new AbortController();
let isWatching = false;

function showHeader(view) {
  const sizes = about.episodes ? [count(about.episodes, "episode"), count(about.rows, "row")] : [];
  const facts = [about.kind.replace(/^an? /, ""), ...sizes, about.fps && `${about.fps} steps a second`];
  const tab = (name) =>
    h(
      "a",
      { href: link(name), ariaCurrent: name.startsWith(view) ? "page" : null },
      name,
      name === "findings" && findings.findings.length > 0 && h("span.badge", {}, findings.findings.length),
    );
  fill(
    document.querySelector("header"),
    h("h1", { title: about.path }, about.name),
    h("span.faint", {}, facts.filter(Boolean).join(" · ")),
    h("nav", {}, tabs.map(tab)),
  );
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const address = new URL(location.hash.slice(1) || "/", location.origin);
  const [, asked, id] = address.pathname.split("/");
  const view = Object.hasOwn(VIEWS, asked) && about.episodes ? asked : tabs[0];
  const main = h("main", {});
  document.querySelector("main").replaceWith(main);
  document.title = `${about.name} · ${id ? `episode ${id}` : view}`;
  problem.hidden = true;
  showHeader(view);
  addEventListener("findings", () => showHeader(view), { signal });
  try {
    await VIEWS[view]({ main, about, id, query: address.searchParams, signal });
  } catch (error) {
    if (!signal.aborted) fill(main, notice(error.message), h("a", { href: link(tabs[0]) }, `Back to the ${tabs[0]}`));
  }
  if (about.episodes && !isWatching) watchFindings();
  isWatching = true;
}

addEventListener("hashchange", route);
route();
