// Draws a line chart of the last few minutes. Its legend shows the newest values, or those under the pointer.

import { element, seconds } from "./shared.js";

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

/** Returns a round number that is at least `value`, for the top of the axis. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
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
  #legend = element("div", "legend");
  #plot = shape("svg", { "aria-hidden": "true" });

  constructor(section, names, format) {
    this.names = names;
    this.format = format;
    section.append(this.#legend, this.#plot);
    this.#plot.onpointermove = this.#plot.onpointerleave = (event) => {
      this.#pointerX = event.type === "pointermove" ? event.clientX - this.#plot.getBoundingClientRect().left : null;
      this.#draw();
    };
  }

  /** Adds a sample and redraws. `values` has one entry for each line, which is null if that line has no value. */
  add(time, values) {
    const isRecent = (sample) => sample.time < time && sample.time >= time - LONGEST_SPAN_SECONDS;
    this.#samples = [...this.#samples.filter(isRecent), { time, values }];
    this.#draw();
  }

  #draw() {
    const samples = this.#samples;
    if (samples.length === 0) return;
    const width = this.#plot.clientWidth;
    const now = samples.at(-1).time;
    const span = Math.max(SHORTEST_SPAN_SECONDS, Math.round(now - samples[0].time));
    const top = ceiling(Math.max(2, ...samples.flatMap((sample) => sample.values)));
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
      shape("text", { y: BOTTOM + 13 }, `${seconds(span)} ago`),
      shape("text", { x: width, y: BOTTOM + 13, "text-anchor": "end" }, "now"),
    );
    const entry = (value, index) =>
      element("span", "quiet", `${this.names[index]} `, element("b", COLOURS[index], this.format(value)));
    this.#legend.replaceChildren(...(pointed ?? samples.at(-1)).values.map(entry));
  }
}
