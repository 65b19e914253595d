// One episode: its cameras above its plots, and its marks.

import { Camera, Player } from "./cameras.js";
import { api, count, fill, h, link, number, request, saveMark, select, words } from "./parts.js";
import { columnPlot, scrubbing } from "./plots.js";

const ROLES = ["action", "state", "reward", "derived"];
const USUAL_RATE = 10;
const KEYS = "Space plays · ← → step, ten with Shift · Home, End · [ and ] keep a span · X drops · P, N change the episode";

/** The buttons and the timeline for an episode's marks. */
function marking(episode, player) {
  const buttons = h("div.row", {});
  const bands = h("div.bands", {});
  const list = h("div.row.spans", {});
  let [mark, begun, saving] = [{ drop: episode.drop, spans: episode.spans }, null, Promise.resolve()];

  function band(kind, start, stop, title) {
    const element = h(`div.${kind}`, { title });
    Object.assign(element.style, { left: `${(100 * start) / episode.length}%`, width: `${(100 * (stop - start)) / episode.length}%` });
    return element;
  }

  /** Changes wait for each other, so that none is made on marks that are out of date. */
  function save(change) {
    const done = saving.then(async () => ((mark = await saveMark(episode.id, { ...mark, ...change(mark) })), show()));
    saving = done.catch(() => {});
    return done;
  }

  const drop = () => save((own) => ({ drop: !own.drop }));
  const begin = () => ((begun = player.wanted), show());
  function end() {
    const ends = [begun ?? 0, player.wanted].sort((one, other) => one - other);
    begun = null;
    return save((own) => ({ spans: [...own.spans, [ends[0], ends[1] + 1]] }));
  }

  function show() {
    fill(
      buttons,
      h("button", { onclick: begin, title: "[" }, begun === null ? "Keep from here" : `Keeping from ${begun}`),
      h("button", { onclick: end, title: "]" }, "to here"),
      h("button.drop", { onclick: drop, title: "X", ariaPressed: String(mark.drop) }, mark.drop ? "Dropped" : "Drop"),
    );
    fill(
      bands,
      mark.spans.map(([start, stop]) => band("kept", start, stop, "")),
      begun !== null && band("kept", begun, begun + 1, ""),
      episode.spots.map(({ kind, step }) => band("spot", step, step + 1, words(kind))),
    );
    const remove = (start) => () => save((own) => ({ spans: own.spans.filter((span) => span[0] !== start) }));
    fill(
      list,
      episode.spots.map(({ kind, step }) => h("button.tag.findings", { onclick: () => player.go(step) }, `${words(kind)} at step ${step}`)),
      mark.spans.map(([start, stop]) => h("button.tag.kept", { title: "Remove", onclick: remove(start) }, `keep ${start} to ${stop - 1}  ×`)),
    );
  }

  show();
  return { buttons, bands, list, drop, begin, end, show };
}

function facts(episode, about) {
  const end = episode.end === "terminal" ? "ends in a termination" : "times out";
  const own = [count(episode.length, "row"), episode.return !== null && `return ${number(episode.return)}`, end];
  return [...own, about.splits.length > 1 && episode.split, episode.source].filter(Boolean).join(" · ");
}

export async function showEpisode({ main, about, id, query, signal }) {
  const filters = new URLSearchParams(link("", query, { step: null, plot: null }).split("?")[1]);
  const episode = await api(`episodes/${id}`, filters, { signal });
  const { length } = episode;
  const cameras = episode.cameras.map((name) => new Camera(id, name, length, signal));
  const [play, place, sample, stack] = [h("button.play", {}), h("output.place", {}), h("a", {}, "Its sample"), h("div", {})];
  const plots = [];
  const added = query.getAll("plot");
  let noting;

  // Browsers limit how often a page may change its address.
  const note = () => history.replaceState(null, "", link(`episode/${id}`, filters, { step: player.step || null, plot: added }));
  function onstep(step, exact) {
    main.style.setProperty("--cursor", `${(100 * (step + 0.5)) / length}%`);
    Object.assign(main.dataset, { step, exact });
    place.textContent = `step ${step} of ${length - 1}${about.fps ? ` · ${(step / about.fps).toFixed(2)} s` : ""}`;
    timeline.ariaValueNow = step;
    sample.href = link("samples", { at: `${id}:${step}` });
    for (const plot of plots) plot.show(step);
    clearTimeout(noting);
    if (exact) noting = setTimeout(() => signal.aborted || note(), 150);
  }

  const player = new Player(cameras, length, onstep, (isPlaying) => (play.textContent = isPlaying ? "Pause" : "Play"));
  const go = (step) => player.go(step);
  const setSpeed = (speed) => Object.assign(player, { rate: (about.fps ?? USUAL_RATE) * speed, clock: null });
  const marks = marking(episode, player);
  const timeline = scrubbing(h("div.timeline", { role: "slider", ariaLabel: "step", ariaValueMax: length - 1 }, marks.bands), length, go);
  const neighbour = (name) => episode[name] && link(`episode/${episode[name]}`, filters, { plot: added });
  const visit = (name) => () => neighbour(name) && (location.hash = neighbour(name));
  play.onclick = () => player.toggle();
  signal.addEventListener("abort", () => player.setPlaying(false));
  setSpeed(1);

  async function addPlot(column) {
    const waiting = stack.appendChild(h("section.plot", {}));
    const answer = await request(`episodes/${id}/values`, { column: column.name }, { signal });
    const plot = columnPlot(column, new Float64Array(await answer.arrayBuffer()), length, go, signal);
    waiting.replaceWith(plot.element);
    plots.push(plot);
    plot.show(player.step);
  }

  const usual = ROLES.flatMap((role) => episode.columns.filter((column) => column.role === role));
  const others = episode.columns.filter((column) => !usual.includes(column));
  const more = select("plot", [["", "Plot another column…"], ...others.map((column) => column.name)], "", (name) => {
    more.value = "";
    more.blur();
    if (!name || added.includes(name)) return;
    added.push(name);
    note();
    addPlot(others.find((column) => column.name === name));
  });

  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || (event.altKey && !"[]".includes(event.key)) || event.target.matches("select")) return;
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      " ": () => player.toggle(),
      ArrowLeft: () => go(player.wanted - stride),
      ArrowRight: () => go(player.wanted + stride),
      Home: () => go(0),
      End: () => go(length),
      "[": marks.begin,
      "]": marks.end,
      x: marks.drop,
      p: visit("previous"),
      n: visit("next"),
    }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    event.preventDefault();
    if (event.key === " ") event.target.blur?.(); // a focused button would also take the key for a click
    action();
  }

  async function onfindings() {
    episode.spots = (await api(`episodes/${id}`, {}, { signal })).spots;
    marks.show();
  }

  addEventListener("keydown", onkeydown, { signal });
  addEventListener("findings", onfindings, { signal });
  const speeds = [0.25, 0.5, 1, 2, 4].map((speed) => [String(speed), about.fps ? `${speed}×` : `${speed * USUAL_RATE} a second`]);
  const speed = select("speed", speeds, "1", (value) => (setSpeed(value), speed.blur()));
  const step = (name, label) => h("button", { disabled: !episode[name], onclick: visit(name), title: `The ${name} episode` }, label);
  fill(
    main,
    h(
      "div.row.title",
      {},
      h("a", { href: link("episodes", filters) }, "Episodes"),
      h("span.faint", {}, "/"),
      h("h2", {}, `Episode ${id}`),
      h("span.faint.grow", {}, facts(episode, about)),
      step("previous", "Previous"),
      step("next", "Next"),
    ),
    episode.task !== null && h("p.task", {}, String(episode.task)),
    h(
      "div.stage",
      {},
      cameras.length > 0 && h("div.cameras", {}, cameras.map((camera) => camera.element)),
      timeline,
      h("div.row", {}, play, speed, place, h("span.grow", {}, sample), marks.buttons),
      marks.list,
    ),
    stack,
    h("div.row.footer", {}, others.length > 0 && more, h("span.faint", {}, KEYS)),
  );
  for (const column of [...usual, ...others.filter((own) => added.includes(own.name))]) addPlot(column);
  await go(Number.parseInt(query.get("step")) || 0);
}
