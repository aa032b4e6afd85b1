// A plot of the last minutes, with the latest figures above it, or those under the pointer.

import { element } from "./tables.js";

const SPANS_SECONDS = [30, 60, 120, 300];
const MARGIN = { left: 62, right: 2, top: 8, bottom: 20 };

function shape(name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return node;
}

// A round step of which four cover `peak`.
function gridStep(peak) {
  const power = 10 ** Math.floor(Math.log10(peak / 4));
  return power * [1, 2, 2.5, 5, 10].find((multiple) => 4 * multiple * power >= peak);
}

export class Plot {
  #points = [];
  #pointer = null;

  // `series` and `headline` name fields of the points. The scale reaches at least `floor`.
  constructor(card, { series, headline, format, floor }) {
    Object.assign(this, { series, headline, format, floor });
    this.output = element("output", "", "–");
    this.legend = element("div", "legend");
    this.svg = shape("svg", { role: "img", "aria-label": `${card.textContent} over time` });
    card.append(this.output, this.legend, this.svg);
    this.svg.addEventListener("pointermove", (event) => this.#point(event.offsetX));
    this.svg.addEventListener("pointerleave", () => this.#point(null));
    new ResizeObserver(() => this.#draw()).observe(card);
  }

  // A point without a series's field leaves a gap in it.
  add(seconds, values) {
    const isShown = (point) => point.seconds >= seconds - SPANS_SECONDS.at(-1) && point.seconds < seconds;
    this.#points = [...this.#points.filter(isShown), { seconds, ...values }];
    this.#draw();
  }

  #point(x) {
    this.#pointer = x;
    this.#draw();
  }

  #draw() {
    const points = this.#points;
    if (!points.length) return;
    const [right, bottom] = [this.svg.clientWidth - MARGIN.right, this.svg.clientHeight - MARGIN.bottom];
    const now = points.at(-1).seconds;
    const span = SPANS_SECONDS.find((each) => each >= now - points[0].seconds) ?? SPANS_SECONDS.at(-1);
    const step = gridStep(Math.max(this.floor, ...points.flatMap((point) => this.series.map((name) => point[name] ?? 0))));
    const x = (seconds) => right - ((now - seconds) / span) * (right - MARGIN.left);
    const y = (value) => bottom - (value / (4 * step)) * (bottom - MARGIN.top);

    const shapes = [0, 1, 2, 3, 4].map((line) => line * step).flatMap((value) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, value ? this.format(value) : "0"),
    ]);
    for (const [ago, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
      shapes.push(shape("text", { x: x(now - ago), y: bottom + 16, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"));
    }
    for (const name of this.series) {
      for (const run of unbroken(points, name)) {
        const trace = run.map((point) => `${x(point.seconds)},${y(point[name])}`).join(" L");
        const base = `M${x(run[0].seconds)},${bottom} L${trace} V${bottom} Z`;
        shapes.push(shape("path", { class: `area ${name}`, d: base }));
        shapes.push(shape("path", { class: `trace ${name}`, d: `M${trace} h0` }));
      }
    }

    let shown = points.at(-1);
    if (this.#pointer !== null) {
      const distance = (point) => Math.abs(x(point.seconds) - this.#pointer);
      shown = points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest));
      shapes.push(shape("line", { class: "cursor", x1: x(shown.seconds), x2: x(shown.seconds), y1: MARGIN.top, y2: bottom }));
    }
    this.svg.replaceChildren(...shapes);
    this.output.textContent = this.format(shown[this.headline]);
    this.legend.replaceChildren(
      ...this.series.map((name) => element("span", name, `${name} `, element("b", "", this.format(shown[name])))),
    );
  }
}

function unbroken(points, name) {
  const runs = [[]];
  for (const point of points) {
    if (point[name] === undefined) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}
