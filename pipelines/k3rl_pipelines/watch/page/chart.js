// One line chart, in SVG.

import { addTip, h, number, percent, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [380, 220, 48, 14, 16, 36];

export const colour = (index) => `var(--series-${index % 6})`;
export const legend = (entries) =>
  h(
    "div",
    { class: "legend" },
    entries.map(([name, tint]) => h("span", { style: { "--tint": tint } }, name)),
  );

/** Round ticks that cover `values`, and the function that places a value between the pixels `from` and `to`. */
function axis(values, from, to, leastStep = 0) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [Math.min(0, 2 * low), Math.max(0, 2 * high) || 1];
  const rough = Math.max((high - low) / 5, leastStep);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  const ticks = Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
  return { ticks, at: (value) => from + ((value / step - first) / (last - first)) * (to - from) };
}

function smoothed(points, weight) {
  let [sum, mass] = [0, 0];
  return points.map((point) => {
    [sum, mass] = [sum * weight + point.y, mass * weight + 1];
    return { ...point, y: sum / mass };
  });
}

/**
 * `series` is [{tint, points: [{x, y, tip, range?, mark?}]}], and `parts` is [{x, name}], where stretches of x begin.
 * With `share`, y is a fraction.
 */
export function chart({ title, series, xLabel = "step", share = false, smoothing = 0, parts = [] }) {
  const points = series.flatMap((line) => line.points);
  const x = axis(
    points.map((point) => point.x),
    LEFT,
    WIDTH - RIGHT,
    1,
  );
  const heights = points.flatMap((point) => point.range ?? point.y);
  const y = axis(share && heights.every((value) => value === 1) ? [0, 1] : heights, HEIGHT - BOTTOM, TOP, share / 100);
  const path = (line, more) => svg("polyline", { points: line.map((p) => `${x.at(p.x)},${y.at(p.y)}`), ...more });
  const text = (words, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, words);
  const rule = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });

  const dot = ({ x: across, y: up, range, mark }) => [
    range && rule(x.at(across), y.at(range[0]), x.at(across), y.at(range[1]), "range"),
    mark
      ? svg("text", { x: x.at(across), y: y.at(up), class: "mark" }, mark)
      : svg("circle", { cx: x.at(across), cy: y.at(up), r: 2.5 }),
  ];
  const line = ({ tint, points }) => {
    const isFew = points.length <= 6;
    const trend = isFew ? points : smoothed(points, smoothing);
    const lines = [path(points, { class: "raw" }), path(trend), isFew && points.map(dot)];
    return svg("g", { class: "series", style: { color: tint } }, lines);
  };
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    y.ticks.map((tick) => [
      rule(LEFT, y.at(tick), WIDTH - RIGHT, y.at(tick), "grid"),
      text(share ? percent(tick) : number(tick), LEFT - 7, y.at(tick) + 3.5, "end"),
    ]),
    x.ticks.map((tick) => text(number(tick), x.at(tick), HEIGHT - BOTTOM + 15, "middle")),
    text(xLabel, (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4, "middle"),
    parts.map((part) => {
      const at = Math.max(LEFT, x.at(part.x));
      return [rule(at, 2, at, HEIGHT - BOTTOM, "part"), text(part.name, at + 4, 10, "start")];
    }),
    series.map(line),
  );
  addTip(picture, (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(picture.getScreenCTM().inverse());
    const distance = (point) => Math.hypot(x.at(point.x) - at.x, y.at(point.y) - at.y);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best)).tip;
  });
  return h("figure", { class: "chart" }, h("figcaption", {}, title), picture);
}
