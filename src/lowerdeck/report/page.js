"use strict";
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const layers = report.layers.map((layer, index) => ({ ...layer, index }));
const severalMethods = new Set(layers.map((layer) => layer.method)).size > 1;
const ROW_HEIGHT = 26, GUTTER = 64, FIRST_ROWS = 40;
const PLACES = { xnnpack: "XNNPACK", tosa: "TOSA", npu: "NPU", cpu: "CPU" };

// Strings given as children become text nodes, so no name is ever parsed as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("edges").namespaceURI, tag), attributes, children);

const count = (number) => number.toLocaleString("en-US");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const total = (items, key) => items.reduce((sum, item) => sum + (item[key] || 0), 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const distinct = (items, key) => [...new Set(items.map((item) => item[key]).filter(Boolean))];
const operatorOf = (layer) => layer.operator.replace(/^aten\.|\.(default|Tensor)$/g, "");
const nameOf = (layer) => (layer.module ? `${layer.module} (${operatorOf(layer)})` : operatorOf(layer));
const colourOf = (members) => (members.some((l) => l.placement === "cpu") ? "var(--cpu)" : "var(--delegate)");
const chip = (place) => html("span", { class: `chip ${place}` }, PLACES[place]);
const link = (layer) => html("a", { href: "#graph", click: (event) => reveal(layer, event) }, nameOf(layer));
const faint = (text) => html("span", { class: "faint" }, text);

function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 3);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${["", "KiB", "MiB", "GiB"][power]}` : `${size} B`;
}

function accuracy(output) {
  if (output.sqnr_db !== null) return `${output.sqnr_db.toFixed(1)} dB`;
  return output.max_abs_error === 0 ? "exact" : "not finite";
}

// Layers stay in the order in which they run, so a module that is entered twice is two groups.
function groupByModule() {
  const root = { children: [], members: layers, open: true };
  for (const layer of layers) {
    let group = root;
    for (const part of [severalMethods && layer.method, ...layer.module.split(".")].filter(Boolean)) {
      if (group.children.at(-1)?.name !== part) group.children.push({ name: part, children: [], members: [] });
      group = group.children.at(-1);
      group.members.push(layer);
    }
    group.children.push({ name: "", members: [layer] });
  }
  const merged = (group) => {
    const children = group.children?.map(merged);
    if (children?.length !== 1) return { ...group, children };
    return { ...children[0], name: [group.name, children[0].name].filter(Boolean).join(".") };
  };
  return { ...root, children: root.children.map(merged) };
}
const tree = groupByModule();
const groupsOf = (group) => (group.children ?? []).flatMap((child) => (child.children ? [child, ...groupsOf(child)] : []));

function visibleRows(group, query, depth = 0) {
  const matches = (l) => `${nameOf(l)} ${l.placement} ${l.precision}`.toLowerCase().includes(query);
  return group.children.flatMap((child) => {
    if (query && !child.members.some(matches)) return [];
    const open = Boolean(child.children && (child.open || query));
    return [{ group: child, depth, open }, ...(open ? visibleRows(child, query, depth + 1) : [])];
  });
}

function openLargestGroups() {
  for (;;) {
    const rows = visibleRows(tree, "");
    const closed = rows.filter((row) => row.group.children && !row.open).map((row) => row.group);
    const most = largest(closed.map((group) => group.members.length));
    const alike = closed.filter((group) => group.members.length >= 0.8 * most);
    const added = alike.reduce((sum, group) => sum + group.children.length, 0);
    if (!added || (rows.length + added > FIRST_ROWS && rows.length > 3)) return;
    for (const group of alike) group.open = true;
  }
}

const MEASURES = [
  { key: "error_share", title: "Quantization error", colour: "var(--error)", format: percent },
  { key: "cycles", title: "NPU cycles", colour: "var(--cycles)", format: count },
].filter((measure) => total(layers, measure.key) > 0);

function tableRow({ group, depth, open }, scales) {
  const { members, children } = group;
  const toggle = () => { group.open = !group.open; drawGraph(); group.row.querySelector("button").focus(); };
  const reasons = children ? "" : [members[0].fallback_reason, members[0].precision_reason].filter(Boolean).join("; ");
  const name = children
    ? html("button", { click: toggle, "aria-expanded": open }, `${open ? "▾" : "▸"} ${group.name}`)
    : group.name || faint("·");
  const bars = MEASURES.map(({ key, colour, format }, at) => {
    const value = open ? 0 : total(members, key);
    const style = `width:${(60 * value) / scales[at]}px;background:${colour}`;
    return html("td", {}, value ? [html("span", { class: "bar", style }), format(value)] : []);
  });
  group.row = html("tr", {},
    html("td", { style: `padding-left:${8 + 14 * depth}px`, title: children ? "" : members[0].module }, name),
    html("td", {}, children ? faint(`${members.length} layers`) : operatorOf(members[0])),
    html("td", {}, open ? [] : distinct(members, "placement").map(chip)),
    html("td", {}, open ? "" : distinct(members, "precision").join(", ")),
    html("td", { class: "faint" }, open ? "" : members.at(-1).shape.join("×")),
    bars,
    html("td", { class: "faint", title: reasons }, reasons));
  return group.row;
}

function drawEdges(rows) {
  const y = (position) => ROW_HEIGHT * (position + 1.5), x = GUTTER - 7;
  const shown = rows.map((row, position) => ({ ...row, position })).filter((row) => !row.open);
  const orderOf = new Map(shown.flatMap((row, order) => row.group.members.map((layer) => [layer.index, order])));
  const arcs = shown.flatMap(({ group, position }, to) =>
    [...new Set(group.members.flatMap((layer) => layer.reads.map((read) => orderOf.get(read))))]
      .filter((from) => from !== undefined && from !== to)
      .map((from) => {
        const bend = x - Math.min(18 * Math.log2(Math.abs(to - from)), 72), start = y(shown[from].position);
        return svg("path", { d: `M${x} ${start}C${bend} ${start} ${bend} ${y(position)} ${x} ${y(position)}` });
      }));
  const dots = shown.map(({ group, position }) =>
    svg("circle", { cx: x, cy: y(position), r: group.children ? 5.5 : 4, fill: colourOf(group.members) }));
  byId("edges").replaceChildren();
  fill(byId("edges"), { height: ROW_HEIGHT * (rows.length + 1) }, [arcs, dots]);
}

function drawGraph() {
  const rows = visibleRows(tree, byId("filter").value.trim().toLowerCase());
  const scales = MEASURES.map(({ key }) => largest(rows.map((row) => (row.open ? 0 : total(row.group.members, key)))));
  const headings = ["Module", "Operator", "Runs on", "Precision", "Output", ...MEASURES.map((m) => m.title), ""];
  byId("layers").replaceChildren(html("tr", {}, headings.map((heading) => html("th", {}, heading))));
  fill(byId("layers"), {}, rows.map((row) => tableRow(row, scales)));
  drawEdges(rows);
  return rows;
}

function reveal(layer, event) {
  event.preventDefault();
  byId("filter").value = "";
  for (const group of groupsOf(tree)) group.open ||= group.members.includes(layer);
  const { row } = drawGraph().find(({ group, open }) => !open && group.members.includes(layer)).group;
  row.classList.add("chosen");
  row.scrollIntoView({ block: "center" });
}

function chart(title, detail, height, bars) {
  const top = largest(bars.map((bar) => bar.value)) || 1;
  const shapes = bars.map(({ value, colour, label, layer }, x) =>
    svg("rect", { x, y: 1 - value / top, width: 0.9, height: value / top, fill: colour, click: (e) => layer && reveal(layer, e) },
      svg("title", {}, label)));
  return html("div", { class: "chart" }, html("div", {}, title, html("div", { class: "faint" }, detail)),
    svg("svg", { viewBox: `0 0 ${bars.length} 1`, preserveAspectRatio: "none", height, role: "img", "aria-label": title }, shapes));
}

function drawCharts() {
  const perLayer = ({ key, title, colour, format }) =>
    chart(title, `largest ${format(largest(layers.map((layer) => layer[key] || 0)))}`, 44, layers.map((layer) =>
      ({ value: layer[key] || 0, colour, layer, label: `${nameOf(layer)}: ${format(layer[key] || 0)}` })));
  const modules = visibleRows(tree, "").filter((row) => !row.open).map(({ group }) =>
    html("span", { style: `flex-grow:${group.members.length}`, title: group.name },
      group.members.length > layers.length / 50 && group.members[0].module.split(".").slice(0, depthOf(group)).join(".")));
  const steps = report.memory_timeline;
  fill(byId("charts"), {}, [
    html("div", { class: "chart faint" }, "Module", html("div", { class: "modules" }, modules)),
    chart("Placement", "", 16, layers.map((layer) =>
      ({ value: 1, colour: colourOf([layer]), layer, label: `${nameOf(layer)}: ${PLACES[layer.placement]}` }))),
    MEASURES.map(perLayer),
    perLayer({ key: "live_bytes", title: "Memory: live tensors", colour: "var(--memory)", format: bytes }),
    steps.length > 1 && chart("Memory: arena by call", `largest ${bytes(largest(steps.map((step) => step.live_bytes)))}`, 30,
      steps.map((step) => ({
        value: step.live_bytes,
        colour: step.step.endsWith("Backend") ? "var(--delegate)" : "var(--cpu)",
        label: `${step.step}: ${bytes(step.live_bytes)}`,
      }))),
  ]);
  fill(byId("legend"), {}, distinct(layers, "placement").map(chip));
}

// How many parts of the module path all of a group's layers share.
function depthOf({ members }) {
  const paths = members.map((layer) => layer.module.split("."));
  const differing = paths[0].findIndex((part, at) => paths.some((path) => path[at] !== part));
  return differing < 0 ? paths[0].length : differing;
}

function drawFigures() {
  const { npu, outputs } = report;
  const worst = [...outputs].sort((a, b) => (a.sqnr_db ?? Infinity) - (b.sqnr_db ?? Infinity))[0];
  const delegated = layers.filter((layer) => layer.placement !== "cpu");
  const figures = [
    [bytes(report.file_bytes), "file"],
    [`${delegated.length} of ${layers.length}`, `layers on ${PLACES[delegated[0]?.placement] ?? "a delegate"}`],
    worst && [accuracy(worst), outputs.length > 1 ? "lowest SQNR to PyTorch" : "SQNR to PyTorch"],
    report.arena_bytes && [bytes(report.arena_bytes), "arena"],
    report.state_bytes && [bytes(report.state_bytes), "state"],
    npu && [`${npu.milliseconds.toFixed(2)} ms`, `${count(npu.cycles)} cycles, estimated`],
    npu && [bytes(npu.sram_bytes), npu.dram_bytes ? `SRAM; DRAM ${bytes(npu.dram_bytes)}` : "SRAM"],
  ];
  fill(byId("figures"), {}, figures.filter(Boolean).map(([value, label]) =>
    html("div", { class: "figure" }, html("b", {}, value), faint(label))));
  const verified = report.verified_on ? `verified on ${report.verified_on}` : "not verified";
  byId("subtitle").textContent = [report.target, report.quantize ?? "float", verified].join(" · ");
}

function drawFindings() {
  const byReason = (key) => distinct(layers, key).map((reason) => {
    const affected = layers.filter((layer) => layer[key] === reason);
    return [html("details", affected.length > 2 ? {} : { open: "" }, html("summary", {}, reason, faint(` ×${affected.length}`)),
      affected.map((layer) => html("div", {}, link(layer))))];
  });
  const costliest = ({ key, format }) => layers.filter((layer) => layer[key]).sort((a, b) => b[key] - a[key])
    .slice(0, 5).map((layer) => [html("b", {}, format(layer[key])), " ", link(layer)]);
  const findings = [
    ["Why these run on the CPU", byReason("fallback_reason")],
    ...MEASURES.map((measure) => [`${measure.title}: the costliest layers`, costliest(measure)]),
    ["Why these are held wider", byReason("precision_reason")],
    ["Outputs against PyTorch", report.outputs.length < 2 ? [] : report.outputs.map((output) =>
      [`${severalMethods ? output.method : ""} ${output.name}: `, html("b", {}, accuracy(output))])],
    ["Kernels that the app must link", Object.entries(report.kernel_calls).map(([name, calls]) => [name, faint(` ×${calls}`)])],
    ["Notes", report.notes.map((note) => [note])],
  ];
  fill(byId("findings"), {}, findings.filter(([, items]) => items.length).map(([title, items]) =>
    html("section", {}, html("h2", {}, title), html("ul", {}, items.map((item) => html("li", {}, item))))));
}

function setAll(open) {
  for (const group of groupsOf(tree)) group.open = open;
  drawGraph();
}
byId("expand").addEventListener("click", () => setAll(true));
byId("collapse").addEventListener("click", () => setAll(false));
byId("filter").addEventListener("input", drawGraph);
openLargestGroups();
drawFigures();
drawFindings();
drawCharts();
drawGraph();
