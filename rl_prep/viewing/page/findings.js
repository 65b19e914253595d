// What `inspect` finds. The server looks in the background, and each view hears of the result.

import { api, copyable, count, fill, h, link, notice, words } from "./parts.js";

export let findings = { running: "numbers", checked: "", error: "", findings: [] };

export async function watchFindings(method = "GET") {
  do {
    const before = JSON.stringify(findings);
    findings = await api("findings", {}, { method });
    method = "GET";
    if (JSON.stringify(findings) !== before) dispatchEvent(new Event("findings"));
  } while (findings.running && (await new Promise((done) => setTimeout(done, 700, true))));
}

function state() {
  const check = (label) => h("button", { onclick: () => watchFindings("POST") }, label);
  if (findings.running) return h("span.faint", {}, findings.checked ? "The numbers are checked. Checking the frames…" : "Checking…");
  if (findings.checked === "frames") return h("span.faint", {}, "Everything is checked.");
  if (findings.checked) return [h("span.faint", {}, "The numbers are checked, but not the frames."), check("Check every frame")];
  return [h("span.faint", {}, "Nothing is checked yet. A check reads the whole folder."), check("Check it")];
}

function entry(finding) {
  const place = ([id, step]) => h("a.tag", { href: link(`episode/${id}`, { findings: finding.kind, step }) }, `episode ${id}, step ${step}`);
  const all = h("a", { href: link("episodes", { findings: finding.kind }) }, `${count(finding.episodes, "episode")} in the table`);
  return h(
    "article.finding",
    {},
    h("h2", {}, words(finding.kind)),
    h("p", {}, finding.message),
    h("p.faint", {}, finding.remedy),
    finding.command && copyable(finding.command),
    finding.episodes > 0 && h("div.row.places", {}, finding.places.map(place), all),
  );
}

export function showFindings({ main, signal }) {
  const isClean = () => findings.checked && !findings.running && !findings.findings.length;
  const show = () =>
    fill(main, h("div.row.title", {}, state()), findings.error && notice(findings.error), findings.findings.map(entry), isClean() && h("p", {}, "Nothing was found."));
  addEventListener("findings", show, { signal });
  show();
}
