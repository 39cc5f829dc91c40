// Draws a line chart of the last few minutes. Its legend shows the newest values, or those under the pointer.

import { element, update } from "./dom.js";
import { seconds } from "./units.js";

const SHORTEST_SPAN_SECONDS = 15;
const LONGEST_SPAN_SECONDS = 300;
const COLOURS = ["first", "second"];
const [TOP, BOTTOM] = [12, 106];

/** Creates an SVG element. */
function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

/** Returns a number that is at least `value`, for the top of the axis. It is round in units that grow by `base`. */
function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = unit * 10 ** Math.floor(Math.log10(value / unit));
  return power * [1, 2, 3, 4, 6, 8, 10, 20].find((step) => step * power >= value);
}

/** Splits `points` at each null, and returns the runs of points in between. */
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (point === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length > 0);
}

export class Chart {
  #samples = [];
  #pointerX = null;
  #isInterrupted = false;
  #legend = element("div", "legend");
  #plot = shape("svg", { "aria-hidden": "true" });

  constructor(id, title, names, format, base = 1000) {
    this.base = base;
    this.names = names;
    this.format = format;
    this.section = element("section", { id }, element("h3", "", title), this.#legend, this.#plot);
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
    this.#plot.onpointermove = this.#plot.onpointerleave = (event) => {
      this.#pointerX = event.type === "pointermove" ? event.clientX - this.#plot.getBoundingClientRect().left : null;
      this.#draw();
    };
  }

  /** Adds a sample and redraws. `values` has one entry for each line, which is null if that line has no value. */
  add(time, values) {
    const isRecent = (sample) => sample.time < time && sample.time >= time - LONGEST_SPAN_SECONDS;
    this.#samples = [...this.#samples.filter(isRecent), { time, values }];
    this.#isInterrupted = false;
    this.#draw();
  }

  /** Stops showing the newest sample as the present, until the next one is added. */
  interrupt() {
    this.#isInterrupted = true;
    this.#draw();
  }

  #showLegend(sample) {
    const entry = (name, index) =>
      element("span", "quiet", `${name} `, element("b", COLOURS[index], this.format(sample?.values[index] ?? null)));
    update(this.#legend, this.names.map(entry));
  }

  #draw() {
    const samples = this.#samples;
    if (samples.length === 0) {
      this.#showLegend(null);
      return;
    }
    const width = this.#plot.clientWidth;
    const now = samples.at(-1).time;
    const span = Math.max(SHORTEST_SPAN_SECONDS, Math.round(now - samples[0].time));
    const top = ceiling(Math.max(2, ...samples.flatMap((sample) => sample.values)), this.base);
    const x = (time) => width * Math.max(0, 1 - (now - time) / span);
    const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
    const pointed = this.#pointerX === null ? undefined : samples.find(({ time }) => x(time) >= this.#pointerX);

    const curves = COLOURS.flatMap((colour, index) => {
      const points = samples.map(({ time, values }) => (values[index] === null ? null : [x(time), y(values[index])]));
      return stretches(points).flatMap((stretch) => {
        const curve = `M${stretch.join("L")}h0`;
        const area = `${curve}V${BOTTOM}H${stretch[0][0]}Z`;
        return [
          shape("path", { class: `area ${colour}`, d: area }),
          shape("path", { class: `curve ${colour}`, d: curve }),
        ];
      });
    });
    this.#plot.replaceChildren(
      ...[0, top / 2, top].map((value) => shape("line", { x2: width, y1: y(value), y2: y(value) })),
      ...(pointed ? [shape("line", { x1: x(pointed.time), x2: x(pointed.time), y1: TOP, y2: BOTTOM })] : []),
      ...curves,
      ...[top / 2, top].map((value) => shape("text", { y: y(value) - 3 }, this.format(value))),
      shape("text", { y: BOTTOM + 14 }, `${seconds(span)} ${this.#isInterrupted ? "earlier" : "ago"}`),
      shape("text", { x: width, y: BOTTOM + 14, "text-anchor": "end" }, this.#isInterrupted ? "last answer" : "now"),
    );
    this.#showLegend(pointed ?? (this.#isInterrupted ? null : samples.at(-1)));
  }
}
