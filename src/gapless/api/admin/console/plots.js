
const MARGIN = { left: 46, right: 6, top: 14, bottom: 20 };
const NARROW = 360; // pixels, below which three times do not fit
const GAP = 60; // seconds without a sample that break the line: no server was running

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// The least of 2, 4, 10, 20, 40… units that holds the value, so that half of it is round too.
function ceiling(value, unit) {
  const power = unit * 10 ** Math.floor(Math.log10(Math.max(value / unit, 1)));
  return [2, 4, 10].map((step) => step * power).find((top) => top >= value);
}

function unbroken(points) {
  const runs = [];
  points.forEach((point, n) => {
    if (!n || point.time - points[n - 1].time > GAP) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

// Draws points of {time, value}, oldest first. `unitFor` picks the axis's unit from the greatest value.
function plot(figure, points, words, unitFor = () => 1) {
  const svg = figure.querySelector("svg");
  const { width, height } = svg.getBoundingClientRect();
  figure.querySelector("b").textContent = points.length ? words(points.at(-1).value) : "";
  if (!points.length) {
    const middle = { x: width / 2, y: height / 2, "text-anchor": "middle" };
    return svg.replaceChildren(shape("text", middle, "A sample is taken every 10 seconds."));
  }

  const greatest = Math.max(...points.map((point) => point.value));
  const top = ceiling(greatest, unitFor(greatest));
  const end = points.at(-1).time, start = Math.min(points[0].time, end - 60);
  const x = (time) => MARGIN.left + ((time - start) / (end - start)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => MARGIN.top + (1 - value / top) * (height - MARGIN.top - MARGIN.bottom);

  const levels = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: "grid", x1: x(start), x2: x(end), y1: y(value), y2: y(value) }),
    shape("text", { x: x(start) - 6, y: y(value) + 4, "text-anchor": "end" }, words(value)),
  ]);
  const middle = width < NARROW ? [] : [[(start + end) / 2, "middle"]];
  const times = [[start, "start"], ...middle, [end, "end"]].map(([time, anchor]) =>
    shape("text", { x: x(time), y: height - 4, "text-anchor": anchor }, new Date(time * 1000).toLocaleTimeString()),
  );
  const lines = unbroken(points).flatMap((run) => {
    const line = `M${run.map((point) => `${x(point.time)},${y(point.value)}`).join("L")}h0`;
    const area = `${line}V${y(0)}H${x(run[0].time)}Z`;
    return [shape("path", { class: "area", d: area }), shape("path", { class: "line", d: line })];
  });
  svg.replaceChildren(...levels, ...times, ...lines);
}
