// An episode's cameras. Playing takes JPEG in runs, and a paused frame is replaced by its exact pixels.

import { fill, h, request } from "./parts.js";

const RUN = 16;
const RUNS_AHEAD = 3;
const PROBLEM = 1;

export class Camera {
  constructor(id, name, length, signal) {
    Object.assign(this, { id, name, length, signal, runs: new Map(), last: Promise.resolve() });
    this.canvas = h("canvas", { ariaLabel: name });
    this.problem = h("p.notice", { hidden: true });
    this.element = h("figure", {}, h("div.screen", {}, this.canvas, this.problem), h("figcaption", {}, name));
  }

  /** Each is a picture's file, or the text of why it could not be decoded. */
  async frames(query) {
    const answer = await request(`episodes/${this.id}/frames`, { camera: this.name, ...query }, { signal: this.signal });
    const data = new DataView(await answer.arrayBuffer());
    const frames = [];
    for (let at = 0, size; at < data.byteLength; at += 5 + size) {
      const bytes = new Uint8Array(data.buffer, at + 5, (size = data.getUint32(at + 1, true)));
      frames.push(data.getUint8(at) === PROBLEM ? new TextDecoder().decode(bytes) : new Blob([bytes]));
    }
    return frames;
  }

  /** The runs are asked for one after another, so that the server's decoder goes on where it stood. */
  async playing(step) {
    const first = Math.floor(step / RUN);
    const isWanted = (run) => run >= first && run <= first + RUNS_AHEAD && run * RUN < this.length;
    for (const run of this.runs.keys()) if (!isWanted(run)) this.runs.delete(run);
    for (let run = first; isWanted(run); run++) {
      if (this.runs.has(run)) continue;
      const coming = this.last.then(() => this.frames({ start: run * RUN, count: RUN }));
      this.runs.set(run, coming);
      this.last = coming.catch(() => this.runs.delete(run));
    }
    return (await this.runs.get(first))[step % RUN];
  }

  async picture(step, exact) {
    const frame = exact ? (await this.frames({ start: step, exact }))[0] : await this.playing(step);
    return typeof frame === "string" ? frame : createImageBitmap(frame, { colorSpaceConversion: "none" });
  }

  draw(picture) {
    const hasFailed = typeof picture === "string";
    this.canvas.hidden = hasFailed;
    fill(this.problem, hasFailed && picture).hidden = !hasFailed;
    if (hasFailed) return;
    if (this.canvas.width !== picture.width || this.canvas.height !== picture.height) {
      Object.assign(this.canvas, { width: picture.width, height: picture.height });
      this.canvas.classList.toggle("coarse", picture.height <= 128);
    }
    this.canvas.getContext("2d").drawImage(picture, 0, 0);
    picture.close();
  }
}

/** Moves all cameras together. `onstep` hears of each step once its frames are on the screen. */
export class Player {
  constructor(cameras, length, onstep, onstate) {
    Object.assign(this, { cameras, length, onstep, onstate, step: 0, wanted: 0, rate: 1, isPlaying: false });
  }

  async show(step, exact) {
    const pictures = await Promise.all(this.cameras.map((camera) => camera.picture(step, exact)));
    this.cameras.forEach((camera, at) => camera.draw(pictures[at]));
    this.step = step;
    this.onstep(step, exact);
  }

  /** One loop draws, so a fast hand on the slider skips frames, and never queues them. */
  async run() {
    if (this.isRunning) return;
    this.isRunning = true;
    try {
      while (this.isPlaying || !this.isExact || this.step !== this.wanted) {
        if (this.isPlaying) await this.advance();
        const [step, exact] = [this.wanted, !this.isPlaying];
        if (step === this.step && !exact) continue;
        const before = performance.now();
        await this.show(step, exact);
        this.isExact = exact;
        if (performance.now() - before > 250) this.clock = null; // it waited for the server, and skips nothing for that
      }
    } finally {
      this.isRunning = false;
      this.setPlaying(false);
    }
  }

  async advance() {
    const now = await new Promise(requestAnimationFrame);
    if (!this.isPlaying) return;
    this.clock ??= { time: now, step: this.wanted };
    this.wanted = Math.min(this.clock.step + Math.floor(((now - this.clock.time) * this.rate) / 1000), this.length - 1);
    if (this.wanted === this.length - 1) this.setPlaying(false);
  }

  setPlaying(isPlaying) {
    Object.assign(this, { isPlaying, clock: null });
    this.onstate(isPlaying);
  }

  go(step) {
    this.setPlaying(false);
    this.wanted = Math.max(0, Math.min(step, this.length - 1));
    return this.run();
  }

  toggle() {
    if (this.isPlaying) return this.go(this.step);
    if (this.wanted === this.length - 1) this.wanted = 0;
    this.setPlaying(true);
    return this.run();
  }
}
