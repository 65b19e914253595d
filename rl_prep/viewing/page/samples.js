// The samples as the model gets them.

import { api, fill, h, labelled, link, notice, number, select } from "./parts.js";
import { colour, lines } from "./plots.js";

const PIXELS = {
  symmetric: "Batches have these pixels from -1 to 1.",
  unit: "Batches have these pixels from 0 to 1.",
  imagenet: "Batches have these pixels scaled by ImageNet's mean and deviation.",
};

function bars(values, reach) {
  return values.map((value, dimension) => {
    const bar = h(`div.${colour(dimension)}`, {});
    const share = (50 * (value ?? 0)) / reach;
    Object.assign(bar.style, { height: `${Math.abs(share)}%`, top: `${50 - Math.max(share, 0)}%` });
    return h("div", { title: number(value) }, bar);
  });
}

function tile(own, reach) {
  if (!own.picture) return h("div.bars", { title: own.name }, bars(own.values, reach[own.name] || 1));
  const onload = ({ target }) => target.classList.toggle("coarse", target.naturalHeight <= 128);
  return h("img", { src: own.picture, alt: own.name, title: own.name, onload });
}

function card(own, reach, about, signal) {
  const href = link(`episode/${own.episode}`, { step: own.step });
  const series = Object.entries(own.series).map(([name, steps]) => [
    h("span.faint", {}, name),
    lines(steps.length, steps[0].length, (step, dimension) => steps[step][dimension], signal).element,
  ]);
  const panels = own.panels.map((panel) =>
    h(`figure.${panel.mark}`, {}, panel.tiles.map((part) => tile(part, reach)), h("figcaption", {}, panel.caption.join("\n"))),
  );
  return h("div.card", {}, h("h3", {}, about.episodes ? h("a", { href }, own.title) : own.title), h("div.panels", {}, panels), series);
}

/** Vectors of one key share their scale. */
function reaches(groups) {
  const reach = Object.create(null);
  const cards = groups.flatMap((group) => group.samples).flatMap((sample) => sample.cards);
  for (const { name, values } of cards.flatMap((own) => own.panels).flatMap((panel) => panel.tiles)) {
    if (values) reach[name] = Math.max(reach[name] ?? 0, ...values.map(Math.abs));
  }
  return reach;
}

export async function showSamples({ main, about, query, signal }) {
  const at = query.get("at") ?? "";
  const asked = query.get("score") ?? about.scores.at(-1);
  const score = about.scores.includes(asked) && !at ? asked : "";
  const split = query.get("split") ?? (score ? about.splits.at(-1) : "train");
  const seed = Number.parseInt(query.get("seed")) || 0;
  const change = (changes) => (location.hash = link("samples", query, { at: null, ...changes }));
  const orders = [...about.scores.map((name) => [name, `the worst mistakes of ${name}`]), ["none", "some of each class"]];
  const results = h("section", {}, h("p.faint", {}, "Making the samples…"));
  fill(
    main,
    h(
      "div.filters",
      {},
      about.splits.length > 1 && labelled("split", select("split", about.splits, split, (value) => change({ split: value }))),
      about.scores.length > 0 && labelled("show", select("score", orders, score || "none", (value) => change({ score: value }))),
      labelled("episode:step", h("input", { name: "at", value: at, placeholder: "3:17,5:0", onchange: (event) => change({ at: event.target.value }) })),
      !score && h("button", { onclick: () => change({ seed: seed + 1, score: about.scores.length ? "none" : null }) }, "Other samples"),
    ),
    h("p.faint", {}, `The recipe is ${about.recipe}. Padding has a dashed outline, and a target an orange one. ${PIXELS[about.normalize] ?? ""}`),
    results,
  );
  const groups = await api("samples", { at, score, split, seed }, { signal }).catch((error) => error);
  if (groups instanceof Error) return fill(results, notice(groups.message));
  const reach = reaches(groups);
  const sample = (own) => h("article.sample", {}, own.note && h("span.tag.findings", {}, own.note), own.cards.map((part) => card(part, reach, about, signal)));
  const shown = groups.map((group) => [group.heading && h("h2", {}, group.heading), h("div.samples", {}, group.samples.map(sample))]);
  fill(results, groups.length ? shown : notice(score ? "This score makes no mistake here." : "There is no sample to show."));
}
