"use strict";
// Names come from a model, so they reach the page only as text nodes and through fillText.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { nodes, sections } = data;
const kernels = data.kernels ?? [];
const [boxWidth, boxHeight] = data.box;
const timed = data.kernels !== null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Figures

const number = (figure) => (typeof figure === "number" ? figure : 0);
const sum = (items, figure) => items.reduce((total, item) => total + number(figure(item)), 0);
const greatest = (items, figure) => items.reduce((most, item) => Math.max(most, number(figure(item))), 0);
const threeDigits = (figure) => String(Number(figure.toPrecision(3)));
const percentage = (fraction) => `${Math.round(100 * fraction)}%`;

function quantity(figure, unit = "") {
  if (typeof figure !== "number") return figure === null ? "?" : `${figure} ${unit}`;
  const power = Math.min(Math.max(Math.floor(Math.log10(figure / 0.9995) / 3), 0), 5);
  return figure ? `${threeDigits(figure / 1000 ** power)} ${" kMGTP"[power].trim()}${unit}` : "";
}

function duration(seconds) {
  if (!seconds) return "";
  const [scale, unit] = seconds < 1e-6 ? [1e9, "ns"] : seconds < 1e-3 ? [1e6, "µs"] : [1e3, "ms"];
  return `${threeDigits(seconds * scale)} ${unit}`;
}

const weight = (item) => number(timed ? item.seconds : item.estimate.operations);
const spellWeight = (figure) => (timed ? duration(figure) : quantity(figure, "FLOP"));
const totalWeight = sum(timed ? kernels : nodes, weight);
const share = (item) => (weight(item) ? `${((100 * weight(item)) / totalWeight).toFixed(1)}%` : "");
const heaviest = greatest(nodes, weight);

const RAMP = [[255, 250, 235], [254, 222, 138], [251, 161, 80], [226, 85, 47], [158, 27, 50]];

function heat(fraction) {
  const place = fraction * (RAMP.length - 1), low = Math.min(Math.floor(place), RAMP.length - 2);
  return `rgb(${RAMP[low].map((value, i) => Math.round(value + (RAMP[low + 1][i] - value) * (place - low)))})`;
}

// What each node and kernel is linked to

const kernelsOf = new Map(), nodesOf = new Map();
const link = (map, keys, item) => keys.forEach((key) => map.get(key)?.push(item) ?? map.set(key, [item]));
const keysOf = (item) => (data.stage === "fused" ? [item.name] : item.covers);

for (const item of [...nodes, ...kernels]) {
  item.text = [item.name, item.op, item.result, ...item.covers].join("\n").toLowerCase();
}
for (const kernel of kernels) link(kernelsOf, keysOf(kernel), kernel);
for (const node of nodes) {
  const fraction = heaviest ? weight(node) / heaviest : 0, isEnd = !node.covers.length;
  node.fill = node.problem ? "#f3d9fa" : isEnd ? "#dbe8fb" : fraction ? heat(fraction) : "#fff";
  node.ink = fraction > 0.68 ? "#fff" : "#1c2330";
  Object.assign(node, { from: [], to: [] });
  if (!isEnd) link(nodesOf, keysOf(node), node);
}
for (const [start, end] of data.arrows) {
  nodes[start].to.push(nodes[end]);
  nodes[end].from.push(nodes[start]);
}
const related = (map, item) => [...new Set(keysOf(item).flatMap((key) => map.get(key) ?? []))];

const state = { query: "", chosen: null, marked: new Set(), tab: null };
const matches = (item) => item.text.includes(state.query);

// The graph

const MARGIN = 60, READABLE = 0.42;
const canvas = byId("graph"), overview = byId("overview");
const world = { width: greatest(sections, (s) => s.left + s.width), height: greatest(sections, (s) => s.top + s.height) };
// The point at the centre of the canvas, and the pixels to a point.
const view = { x: 0, y: 0, scale: 1 };

sections
  .flatMap(({ left, top, centres }) => centres.map(([x, y]) => ({ x: left + x, y: top + y })))
  .forEach((centre, i) => Object.assign(nodes[i], centre));

for (const section of sections) {
  section.path = new Path2D();
  section.curves = section.curves.map(([start, end, ...spline]) => {
    const [x, y, ...rest] = spline.map((coordinate, i) => coordinate + (i % 2 ? section.top : section.left));
    const path = new Path2D(`M ${x} ${y} C ${rest.join(" ")}`);
    section.path.addPath(path);
    return { path, ends: [nodes[start], nodes[end]] };
  });
}

// An arrow too long to route is a stub at each end, and a whole line only for the chosen node.
const omitted = sections.flatMap((section) => section.omitted).map(([start, end]) => [nodes[start], nodes[end]]);
const stubs = new Path2D();
for (const [side, ends] of [[1, omitted.map(([start]) => start)], [-1, omitted.map(([, end]) => end)]]) {
  for (const { x, y } of new Set(ends)) {
    stubs.moveTo(x - boxWidth / 3, y + (side * boxHeight) / 2);
    stubs.lineTo(x - boxWidth / 3, y + side * (boxHeight / 2 + 7));
    stubs.arc(x - boxWidth / 3, y + side * (boxHeight / 2 + 9), 2, (-side * Math.PI) / 2, 3 * Math.PI);
  }
}

// From the exit of each section to the entrance of the next: below it, or up the gutter.
const joins = new Path2D();
sections.slice(1).forEach((next, i) => {
  const { left, top, height, exit, gutter } = sections[i], reach = 25;
  const [fromX, fromY, toX] = [left + exit, top + height, next.left + next.entrance];
  joins.moveTo(fromX, fromY);
  if (next.top) return joins.bezierCurveTo(fromX, next.top, toX, fromY, toX, next.top);
  const corners = [[fromX, fromY + reach], [gutter, fromY + reach], [gutter, -reach], [toX, -reach], [toX, 0]];
  corners.slice(1).forEach((corner, j) => joins.arcTo(...corners[j], ...corner, reach / 2));
  joins.lineTo(toX, 0);
});

function prepared(target) {
  const context = target.getContext("2d");
  [target.width, target.height] = [target.clientWidth, target.clientHeight].map((size) => size * devicePixelRatio);
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

function fitted(context, text, width, keepEnd) {
  let kept = keepEnd ? text.slice(-48) : text.slice(0, 48);
  const shown = () => (kept === text ? text : keepEnd ? `…${kept}` : `${kept}…`);
  while (kept && context.measureText(shown()).width > width) kept = keepEnd ? kept.slice(1) : kept.slice(0, -1);
  return shown();
}

function drawLabels(context, node) {
  const left = node.x - boxWidth / 2 + 9, room = boxWidth - 18, figure = spellWeight(weight(node));
  const font = (style) => (context.font = `${style} Inter, system-ui, sans-serif`);
  context.fillStyle = node.ink;
  font("11px");
  const figureWidth = context.measureText(figure).width;
  context.fillText(figure, left + room - figureWidth, node.y - 3);
  context.fillText((node.lower ??= fitted(context, node.covers[0] ?? node.name, room, true)), left, node.y + 13);
  font("600 13px");
  context.fillText((node.upper ??= fitted(context, node.op, room - figureWidth - 4, false)), left, node.y - 3);
}

function drawGraph() {
  const context = prepared(canvas), { clientWidth, clientHeight } = canvas, pixel = 1 / view.scale;
  const [reachX, reachY] = [clientWidth, clientHeight].map((size) => (size / 2) * pixel);
  context.translate(clientWidth / 2, clientHeight / 2);
  context.scale(view.scale, view.scale);
  context.translate(-view.x, -view.y);

  const stroke = (path, colour, width) => {
    Object.assign(context, { strokeStyle: colour, lineWidth: Math.max(width, 0.5 * width * pixel) });
    context.stroke(path);
  };
  const isInSight = (x, y, width, height) =>
    Math.abs(x - view.x) < reachX + width / 2 && Math.abs(y - view.y) < reachY + height / 2;
  const near = sections.filter((s) => isInSight(s.left + s.width / 2, s.top + s.height / 2, s.width, s.height));
  stroke(joins, "#c9cfdb", 3);
  near.forEach((section) => stroke(section.path, "#a6aebd", 1.2));
  stroke(stubs, "#a6aebd", 1.2);
  for (const [start, end] of omitted.filter((ends) => ends.includes(state.chosen))) {
    stroke(new Path2D(`M ${start.x} ${start.y} L ${end.x} ${end.y}`), "#2458d360", 1.2);
  }
  for (const { path, ends } of near.flatMap((section) => section.curves)) {
    if (ends.includes(state.chosen)) stroke(path, "#2458d3", 2);
  }

  for (const node of nodes) {
    if (!isInSight(node.x, node.y, boxWidth, boxHeight)) continue;
    const box = [node.x - boxWidth / 2, node.y - boxHeight / 2, boxWidth, boxHeight];
    const isMarked = state.marked.has(node), isFound = state.query && matches(node);
    context.globalAlpha = !state.query || isFound || isMarked ? 1 : 0.3;
    context.beginPath();
    context.roundRect(...box, view.scale < READABLE ? 0 : 7);
    context.fillStyle = node.fill;
    context.fill();
    context.strokeStyle = isMarked || isFound ? "#2458d3" : "#1c233050";
    context.lineWidth = isMarked ? Math.max(2.5, 2 * pixel) : isFound ? Math.max(1, pixel) : 1;
    context.stroke();
    if (view.scale >= READABLE) drawLabels(context, node);
  }
  drawOverview(reachX, reachY);
}

const overviewScale = Math.min(200 / (world.width + 2 * MARGIN), 150 / (world.height + 2 * MARGIN));
overview.style.width = `${(world.width + 2 * MARGIN) * overviewScale + 2}px`;
overview.style.height = `${(world.height + 2 * MARGIN) * overviewScale + 2}px`;
const byWeight = [...nodes].sort((a, b) => weight(a) - weight(b));

function drawOverview(reachX, reachY) {
  overview.hidden = 2 * reachX >= world.width && 2 * reachY >= world.height;
  const context = prepared(overview), height = Math.max(boxHeight, 1.5 / overviewScale);
  context.scale(overviewScale, overviewScale);
  context.translate(MARGIN, MARGIN);
  for (const node of byWeight) {
    const isFaint = node.covers.length && !node.problem && weight(node) <= heaviest / 10;
    context.fillStyle = state.query && matches(node) ? "#2458d3" : isFaint || state.query ? "#dde1e9" : node.fill;
    context.fillRect(node.x - boxWidth / 2, node.y - height / 2, boxWidth, height);
  }
  Object.assign(context, { strokeStyle: "#2458d3", lineWidth: 1 / overviewScale });
  context.strokeRect(view.x - reachX, view.y - reachY, 2 * reachX, 2 * reachY);
}

let isDrawPending = false;

function keptInSight(centre, extent, pixels) {
  const least = Math.min(pixels / 4 / view.scale, extent / 2);
  return Math.min(Math.max(centre, least), extent - least);
}

function look(changes) {
  Object.assign(view, changes);
  view.x = keptInSight(view.x, world.width, canvas.clientWidth);
  view.y = keptInSight(view.y, world.height, canvas.clientHeight);
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    drawGraph();
  });
}

function fittingScale() {
  const [width, height] = [canvas.clientWidth - MARGIN, canvas.clientHeight - 2 * MARGIN];
  return Math.max(Math.min(width / world.width, height / world.height, 1), 1e-3);
}

const fit = () => look({ x: world.width / 2, y: world.height / 2, scale: fittingScale() });

function pointAt({ offsetX, offsetY }) {
  const [x, y] = [offsetX - canvas.clientWidth / 2, offsetY - canvas.clientHeight / 2];
  return { x: view.x + x / view.scale, y: view.y + y / view.scale };
}

function nodeAt(event) {
  const { x, y } = pointAt(event);
  return nodes.find((node) => Math.abs(node.x - x) <= boxWidth / 2 && Math.abs(node.y - y) <= boxHeight / 2);
}

function zoom(factor, { x, y } = view) {
  const scale = Math.min(Math.max(view.scale * factor, fittingScale() / 2), 3), kept = view.scale / scale;
  look({ scale, x: x + (view.x - x) * kept, y: y + (view.y - y) * kept });
}

const pan = (x, y) => look({ x: view.x + x / view.scale, y: view.y + y / view.scale });

let drag = null;
canvas.onpointerdown = (event) => (drag = { x: event.clientX, y: event.clientY, distance: 0 });
window.onpointermove = (event) => {
  if (!drag || !event.buttons) return;
  const [x, y] = [drag.x - event.clientX, drag.y - event.clientY];
  drag = { x: event.clientX, y: event.clientY, distance: drag.distance + Math.hypot(x, y) };
  pan(x, y);
};
window.onpointerup = (event) => {
  if (drag && drag.distance < 4 && event.target === canvas) choose(nodeAt(event) ?? null, { reveal: false });
  drag = null;
};
canvas.onpointermove = (event) => {
  const node = nodeAt(event);
  canvas.style.cursor = node ? "pointer" : "";
  canvas.title = node ? [node.op, node.name, node.result].join("\n") : "";
};
canvas.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), pointAt(event));
};
canvas.onkeydown = ({ key }) => {
  const step = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] }[key];
  if (step) pan(...step);
  else zoom({ "+": 1.4, "=": 1.4, "-": 1 / 1.4 }[key] ?? 1);
};
overview.onpointerdown = overview.onpointermove = ({ buttons, offsetX, offsetY }) => {
  if (buttons) look({ x: offsetX / overviewScale - MARGIN, y: offsetY / overviewScale - MARGIN });
};
byId("zoom-in").onclick = () => zoom(1.4);
byId("zoom-out").onclick = () => zoom(1 / 1.4);
byId("fit").onclick = fit;

// The tables. Only the rows in sight exist.

const ROW_HEIGHT = 27;
const words = (title, width, value, className = "") => ({ title, width, value, className, text: value });
const figures = (title, width, value, spell) =>
  ({ title, width, value, className: "figure", text: (item) => spell(value(item), item) });
const operator = words("Operator", "minmax(0, 1fr)", (item) => item.op);
const time = figures("Time", "60px", (item) => item.seconds, duration);
const shareOfWhole = { ...figures("Share", "58px", weight, (_, item) => share(item)), className: "figure bar" };
const cost = (title, key) =>
  figures(title, "58px", (node) => node.estimate[key], (figure, node) =>
    typeof node[key] === "string" ? `~${quantity(figure)}` : quantity(node[key]));
const rate = (title, width, key) => figures(title, width, (item) => item[key] / item.seconds / 1e9, (n) => n.toFixed(0));

const tables = {
  Nodes: {
    items: nodes.filter((node) => node.covers.length),
    columns: [
      words("Node", "minmax(0, 2.7fr)", (node) => node.name, "name"),
      operator,
      cost("FLOP", "operations"),
      cost("Bytes", "traffic"),
      ...(timed ? [time] : []),
      shareOfWhole,
    ],
  },
  Kernels: timed && {
    items: [...kernels],
    columns: [
      words("Covers", "minmax(0, 2.3fr)", (kernel) => kernel.covers[0], "name"),
      { ...operator, title: "Work" },
      rate("GFLOP/s", "66px", "operations"),
      rate("GB/s", "44px", "traffic"),
      figures("Of limit", "60px", (kernel) => kernel.of_limit, percentage),
      time,
      shareOfWhole,
    ],
  },
};
let listed = [];

function sortBy(table, column) {
  const isFigure = column.className.includes("figure"), collator = new Intl.Collator("en", { numeric: true });
  table.descending = table.order === column ? !table.descending : isFigure;
  table.order = column;
  const order = isFigure ? (a, b) => number(a) - number(b) : collator.compare;
  table.items.sort((a, b) => (table.descending ? -1 : 1) * order(column.value(a), column.value(b)));
}

function showTab(name) {
  const table = tables[(state.tab = name)];
  for (const tab of byId("tabs").children) tab.ariaSelected = tab.textContent === name;
  byId("table").hidden = !table;
  byId("facts").hidden = Boolean(table);
  listed = (table ?? tables.Nodes).items.filter(matches);
  byId("matches").textContent = state.query ? `${listed.length} found` : "";
  if (!table) return;
  const header = (column) =>
    element("button", {
      role: "columnheader",
      className: column.className.includes("figure") ? "figure" : "",
      ariaSort: table.order !== column ? null : table.descending ? "descending" : "ascending",
      onclick: () => (sortBy(table, column), showTab(name)),
    }, column.title);
  byId("table").style.setProperty("--widths", table.columns.map((column) => column.width).join(" "));
  byId("columns").replaceChildren(...table.columns.map(header));
  byId("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  byId("scroller").scrollTop = 0;
  showRows();
}

function showRows() {
  const table = tables[state.tab], { scrollTop, clientHeight } = byId("scroller");
  if (!table) return;
  const first = Math.floor(scrollTop / ROW_HEIGHT), most = greatest(table.items, weight) || 1;
  const cell = (item, column) => {
    const text = column.text(item), fraction = weight(item) / most;
    const made = element("span", { role: "cell", className: column.className, title: text }, element("bdi", {}, text));
    if (column === shareOfWhole) {
      made.style.background = `linear-gradient(to left, ${heat(0.15 + fraction / 3)} ${100 * fraction}%, transparent 0)`;
    }
    return made;
  };
  const rows = listed.slice(first, first + Math.ceil(clientHeight / ROW_HEIGHT) + 1).map((item, i) => {
    const className = item === state.chosen ? "row selected" : "row";
    const cells = table.columns.map((column) => cell(item, column));
    const row = element("div", { role: "row", className, onclick: () => choose(item) }, ...cells);
    row.style.top = `${(first + i) * ROW_HEIGHT}px`;
    return row;
  });
  byId("rows").replaceChildren(...rows);
}

// The chosen node or kernel

const MOST_LINKS = 40;
const definitions = (pairs) =>
  pairs
    .filter(([, ...parts]) => parts.some(Boolean))
    .flatMap(([term, ...parts]) => [element("dt", {}, term), element("dd", {}, ...parts)]);
const caption = (item) => `${item.name} (${item.op})`;

function links(items) {
  const buttons = items.slice(0, MOST_LINKS).map((item) => element("button", { onclick: () => choose(item) }, caption(item)));
  return items.length > MOST_LINKS ? [...buttons, `and ${items.length - MOST_LINKS} more`] : buttons;
}

function describe(item) {
  const isKernel = !item.from, inKernels = isKernel ? [] : related(kernelsOf, item);
  const amounts = ({ operations, traffic }, seconds) => {
    const spell = (figure, unit) => (seconds ? quantity(figure / seconds, `${unit}/s`) : quantity(figure, unit));
    return [spell(operations, "FLOP"), spell(traffic, "B")].filter((text) => text && text !== "?").join(", ");
  };
  const only = isKernel ? item : inKernels.length === 1 && inKernels[0];
  return [
    ["problem", item.problem],
    ["result", item.result],
    ["time", item.seconds && `${duration(item.seconds)}, ${share(item)} of the run`],
    ["cost", amounts(item)],
    ["kernel", ...links(data.stage === "fused" ? [] : inKernels)],
    ["speed", only && `${amounts(only, only.seconds)}: ${percentage(only.of_limit)} of the ${only.limit} limit`],
    isKernel && data.stage !== "fused"
      ? ["covers", ...links(related(nodesOf, item))]
      : ["covers", item.covers.filter((name) => name !== item.name).join(", ")],
    ["from", ...links(item.from ?? [])],
    ["to", ...links(item.to ?? [])],
  ];
}

function choose(item, { reveal = true } = {}) {
  const marked = !item ? [] : item.from ? [item] : related(nodesOf, item);
  Object.assign(state, { chosen: item, marked: new Set(marked) });
  byId("details").hidden = !item;
  if (item) {
    const heading = element("h2", {}, caption(item));
    byId("details").replaceChildren(heading, element("dl", {}, ...definitions(describe(item))));
  }
  const centre = marked.reduce((best, node) => (weight(node) > weight(best) ? node : best), marked[0]);
  look(reveal && centre ? { x: centre.x, y: centre.y, scale: Math.max(view.scale, 0.85) } : {});
  const top = listed.indexOf(item) * ROW_HEIGHT, scroller = byId("scroller");
  if (top >= 0 && (top < scroller.scrollTop || top + ROW_HEIGHT > scroller.scrollTop + scroller.clientHeight)) {
    scroller.scrollTop = top - scroller.clientHeight / 2;
  }
  showRows();
}

// The start

byId("search").oninput = (event) => {
  state.query = event.target.value.toLowerCase();
  showTab(state.tab);
  look({});
};
byId("search").onkeydown = ({ key }) => {
  if (key === "Enter" && listed.length) choose(listed[(listed.indexOf(state.chosen) + 1) % listed.length]);
};
byId("scroller").onscroll = showRows;
window.onresize = () => (look({}), showRows());

document.title = `${data.title} · plait`;
byId("title").append(data.title, element("small", {}, data.stage === "loaded" ? "as loaded" : data.stage));
byId("headline").append(...definitions(data.headline));
byId("facts").append(...definitions(data.facts));
const hasFormulas = nodes.some((node) => typeof node.operations === "string");
byId("measure").textContent =
  timed ? "Time" : hasFormulas ? `Arithmetic, with free sizes at ${data.assumed}` : "Arithmetic";
byId("greatest").textContent = spellWeight(heaviest);
byId("ramp").style.background = `linear-gradient(to right, ${RAMP.map((colour) => `rgb(${colour})`)})`;
byId("legend").hidden = !heaviest;
for (const name of ["Nodes", ...(timed ? ["Kernels"] : []), "Model"]) {
  byId("tabs").append(element("button", { role: "tab", onclick: () => showTab(name) }, name));
  if (tables[name]) sortBy(tables[name], shareOfWhole);
}
showTab("Nodes");
fit();
choose(nodes.find((node) => node.problem) ?? tables.Nodes.items[0] ?? null, { reveal: view.scale < READABLE });
