// A run's nodes: its graph, coloured by score, traffic or the weight that each received, and a table.

const TONES = { good: "#0b7a55", warn: "#b06a00", bad: "#c62828", calm: "#616e7c" };

function nodesSection(report, runs) {
  const choices = { score: scoreHead(runs.map((run) => scoreOf(report, [run]))), bytes: "Traffic" };
  if (runs.some((run) => run.nodes.some((node) => node.weight != null))) choices.weight = "Weight received";
  const pair = (run) => {
    const make = (width) => networkFigure(report, run, runs, width);
    const inputs = [report.metrics, report.status, run.name, view.colourBy, view.node];
    return h(
      "div",
      { class: "pair", key: run.name },
      Object.keys(run.network.places).length > 0 &&
        h(Chart, { title: titled(report, run, "Network"), make, inputs }),
      tableCard(titled(report, run, "Each node"), nodeColumns(report, run), run.nodes, 500),
    );
  };
  return section(
    "nodes",
    "Nodes",
    buttons("colourBy", "Colour by", choices),
    runs.map(pair),
    note(
      "A ring marks a node in trouble, and white means that it has no current value. ",
      choices.weight && "Weight is the mean mixing weight that others gave a node. ",
      !report.seeds && "Choose a node in the graph to see it in the curves. ",
      ...new Set(runs.map((run) => run.network.note)),
    ),
  );
}

function nodeColumns(report, run) {
  const score = scoreOf(report, [run]);
  const column = (head, key, unit) => ({ head, unit, value: (node) => node[key] });
  const some = (test) => run.nodes.some(test);
  return [
    column("Node", "name"),
    { ...column("State", "state"), show: (node) => toned(node.state) },
    column("Round", "round", "whole"),
    column(score.title, "score", score.unit),
    column("Sent", "bytes", "bytes"),
    column("Time", "seconds", "seconds"),
    some((node) => node.weight != null) && column("Weight", "weight", "plain"),
    some((node) => node.restarts?.length) && {
      head: "Restarts",
      unit: "whole",
      value: (node) => node.restarts?.length,
    },
  ].filter(Boolean);
}

/** The usual distance from a place to the nearest other, from a sample. Rings are denser than meshes. */
function spacing(spots) {
  const nearest = (one) => min(spots, (other) => Math.hypot(one.x - other.x, one.y - other.y) || null);
  return (
    median(
      spots.filter((_, at) => at % Math.ceil(spots.length / 40) === 0),
      nearest,
    ) ?? Infinity
  );
}

function networkFigure(report, run, shown, width) {
  const { places, edges } = run.network;
  const known = new Map(run.nodes.map((node) => [node.id, node]));
  const current = (node) => (node && isCurrent(node) ? node[view.colourBy] : null);
  const spots = Object.entries(places).map(([id, [x, y]]) => {
    const [key, node] = [Number(id), known.get(Number(id))];
    return { key, x, y, node, name: nameOf(run, key), value: current(node) };
  });
  const height = Math.min(width, spots.length <= 16 ? 290 : 440);
  const r = Math.min(15, Math.max(2.5, 0.2 * height * spacing(spots)));
  const side = (width - height) / 2;

  // Runs with the same score share a scale, so that one colour means one value on the whole page.
  const alike = shown.filter((other) => view.colourBy !== "score" || other.scoreMetric === run.scoreMetric);
  const [low = 0, high = 0] = extent(
    alike.flatMap((other) => other.nodes),
    current,
  );
  const score = scoreOf(report, [run]);
  const [label, unit] = {
    score: [score.title, score.unit],
    bytes: ["Bytes sent", "bytes"],
    weight: ["Weight received", "plain"],
  }[view.colourBy];
  const margin = format(low, unit) === format(high, unit) ? Math.abs(high) / 10 || 1 : 0;
  const isChosen = (spot) => view.node?.run === run.name && view.node.id === spot.key;
  const at = { x: "x", y: "y", r };
  const isDark = ({ value }) => value != null && (margin > 0 || value < low + 0.6 * (high - low));
  const troubled = spots.filter(({ node }) => node && !isCurrent(node));
  const inside = spots.every(({ name }) => 3.4 * name.length < r - 1);
  const options = {
    height,
    ...{ marginTop: 0, marginBottom: 0, marginLeft: side, marginRight: side, inset: r + (inside ? 6 : 16) },
    x: { axis: null, domain: [-1, 1] },
    y: { axis: null, domain: [-1, 1] },
    color: { type: "linear", scheme: "viridis", domain: [low - margin, high + margin] },
    marks: [
      Plot.line(
        edges.flatMap((edge) => [places[edge[0]], places[edge[1]], [NaN, NaN]]),
        {
          stroke: "#7b8794",
          strokeWidth: 1,
          strokeOpacity: Math.min(0.7, Math.max(0.06, 6 / Math.sqrt(edges.length || 1))),
        },
      ),
      Plot.dot(spots, { ...at, fill: "white", stroke: "#3e4c59", strokeWidth: 0.6 }),
      Plot.dot(spots, { ...at, fill: "value" }),
      ...["warn", "bad"].map((kind) =>
        Plot.dot(
          troubled.filter(({ node }) => tone(node.state) === kind),
          { ...at, stroke: TONES[kind], strokeWidth: 3, className: kind },
        ),
      ),
      Plot.dot(spots.filter(isChosen), { ...at, r: r + 3, stroke: "black", strokeWidth: 2 }),
      ...(inside
        ? [true, false].map((dark) =>
            Plot.text(
              spots.filter((spot) => isDark(spot) === dark),
              { ...at, text: "name", fill: dark ? "white" : "black" },
            ),
          )
        : [
            Plot.text(r >= 10 ? spots : [], {
              ...at,
              text: ({ name }) => shorten(name, 14),
              dy: r + 8,
              fill: "black",
              stroke: "white",
            }),
          ]),
    ],
  };
  const pick = (spot) =>
    update({
      node:
        isChosen(spot) || !spot.node
          ? null
          : { run: run.name, title: run.title, id: spot.key, name: spot.name },
    });
  const neighbours = (id) => edges.filter((edge) => edge.includes(id)).map(([a, b]) => (a === id ? b : a));
  const columns = nodeColumns(report, run).slice(1);
  return {
    options,
    rows: [spots],
    ramp: spots.some(({ value }) => value != null) && {
      label,
      ticks: margin ? [low] : 3,
      tickFormat: (value) => format(value, unit),
    },
    pick: report.seeds ? null : pick,
    describe: ([spot]) => describeNode(run, spot, score, neighbours(spot.key)),
    csv: () => [
      ["Node", "x", "y", "Neighbours", ...columns.map(({ head }) => head)],
      ...spots.map(({ key, name, x, y, node }) => [
        name,
        x,
        y,
        neighbours(key)
          .map((id) => nameOf(run, id))
          .join("; "),
        ...columns.map(({ value }) => node && value(node)),
      ]),
    ],
  };
}

const nameOf = (run, id) => run.names[id] ?? String(id);

function describeNode(run, { name, node }, score, neighbours) {
  const given = Object.entries(node?.weights ?? {}).map(
    ([id, weight]) => `${format(weight)} to node ${nameOf(run, id)}`,
  );
  const logs =
    !node || node.elsewhere
      ? ["No logs in these folders"]
      : [
          `${score.title}: ${format(node.score, score.unit)}`,
          `Sent ${format(node.bytes, "bytes")} in ${counted(node.logged, "round")}`,
        ];
  return [
    [h("b", null, `Node ${name}`), node && !isHealthy(node) && ` ${describeTrouble(node)}`],
    ...logs,
    node?.weight != null && `Mean weight received: ${format(node.weight)}`,
    given.length > 0
      ? `Gave ${listed(given)}`
      : neighbours.length > 0 && `Neighbours: ${listed(neighbours.map((id) => nameOf(run, id)))}`,
  ];
}
