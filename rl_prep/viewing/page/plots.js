// Lines over the steps, for an episode's columns and for a sample's series.

import { h, number } from "./parts.js";

const COLOURS = 10; // as style.css has them
export const colour = (dimension) => `c${dimension % COLOURS}`;

/** `value(step, dimension)` is null where there is none. Returns the canvas with its range, and `only` to single one out. */
export function lines(steps, dimensions, value, signal) {
  const canvas = h("canvas", {});
  const [high, low] = [h("span.high", {}), h("span.low", {})];
  let chosen = [...Array(dimensions).keys()];

  function draw() {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
    Object.assign(canvas, { width, height });
    let [least, most] = [Infinity, -Infinity];
    for (const dimension of chosen) {
      for (let step = 0; step < steps; step++) {
        const own = value(step, dimension);
        if (Number.isFinite(own)) [least, most] = [Math.min(least, own), Math.max(most, own)];
      }
    }
    [high.textContent, low.textContent] = least > most ? ["", ""] : [number(most), least < most ? number(least) : ""];
    const [pen, margin, style] = [canvas.getContext("2d"), 8 * devicePixelRatio, getComputedStyle(canvas)];
    const heightOf = (own) => height - margin - (most > least ? (own - least) / (most - least) : 0.5) * (height - 2 * margin);
    Object.assign(pen, { lineWidth: 1.5 * devicePixelRatio, lineJoin: "round", lineCap: "round" });
    for (const dimension of chosen) {
      pen.strokeStyle = style.getPropertyValue(`--${colour(dimension)}`);
      pen.beginPath();
      for (let step = 0, isDown = false; step < steps; step++) {
        const own = value(step, dimension);
        const point = [((step + 0.5) * width) / steps, heightOf(own)];
        if (!isDown) pen.moveTo(...point);
        if ((isDown = Number.isFinite(own))) pen.lineTo(...point);
      }
      pen.stroke();
    }
  }

  const observer = new ResizeObserver(draw);
  observer.observe(canvas);
  signal.addEventListener("abort", () => observer.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw, { signal });
  const only = (dimension) => ((chosen = dimension === null ? [...Array(dimensions).keys()] : [dimension]), draw());
  return { element: h("div.lines", {}, canvas, high, low), only };
}

/** Calls `go` with the step under the pointer, for as long as that is held down. */
export function scrubbing(element, steps, go) {
  const follow = (event) => {
    const { left, width } = element.getBoundingClientRect();
    go(Math.floor(((event.clientX - left) / width) * steps));
  };
  element.onpointerdown = (event) => (element.setPointerCapture(event.pointerId), follow(event));
  element.onpointermove = (event) => element.hasPointerCapture(event.pointerId) && follow(event);
  element.append(h("div.cursor", {}));
  return element;
}

function title(column) {
  const kind = { action: "the action that followed the frame", reward: "the reward for that action" }[column.role];
  const about = kind ?? (column.follows ? "after that action" : column.role);
  const shown = column.size > column.dimensions.length && `the first ${column.dimensions.length} of ${column.size.toLocaleString("en")} values`;
  return h("h3", {}, column.name, h("span.faint", {}, [about !== column.name && about, shown].filter(Boolean).join(" · ")));
}

/** A column of an episode, with its values at the cursor. Each step in `data` has a flag, and then those values. */
export function columnPlot(column, data, steps, go, signal) {
  const width = column.dimensions.length + 1;
  const value = (step, dimension) => (data[step * width] ? data[step * width + 1 + dimension] : null);
  const plot = lines(steps, width - 1, value, signal);
  const outputs = column.dimensions.map(() => h("output", {}));
  const keys = column.dimensions.map((name, dimension) => {
    const onclick = () => {
      const isAlone = keys[dimension].ariaPressed !== "true";
      keys.forEach((key, other) => (key.ariaPressed = String(isAlone && other === dimension)));
      plot.only(isAlone ? dimension : null);
    };
    return h(`button.${colour(dimension)}`, { title: `${name} (click to show it alone)`, onclick }, h("span", {}, name), outputs[dimension]);
  });
  const element = h("section.plot", {}, title(column), scrubbing(plot.element, steps, go), h(column.texts ? "div.keys.texts" : "div.keys", {}, keys));
  element.dataset.column = column.name;
  function show(step) {
    outputs.forEach((output, dimension) => {
      const own = value(step, dimension);
      output.textContent = own === null ? "none" : (column.texts?.[own] ?? number(own));
    });
  }
  return { element, show };
}
