// One chart per metric, with a line and a band for each run, or for each group of seeds.

const MOST_READ_TOGETHER = 5; // of more lines, the readout gives the nearest, so that it fits the screen

const AXES = {
  rounds: { button: "Rounds", label: "Round", unit: "plain" },
  bytes: { button: "Bytes", label: "Bytes sent per node", unit: "bytes" },
  time: { button: "Time", label: "Seconds since the first round", unit: "seconds" },
};

function curvesSection(report) {
  const chart = (metric) => {
    const lines = report.groups.filter((group) =>
      group.curves[metric.at]?.x[view.axis]?.some((x) => x != null),
    );
    if (!lines.length)
      return h(
        "div",
        { class: "card" },
        h("h3", null, metric.title),
        note(`Not logged against ${view.axis}.`),
      );
    const make = (width) => curveFigure(report, lines, metric, width);
    return h(Chart, {
      key: metric.name,
      title: metric.title,
      make,
      inputs: [report.metrics, view.axis, view.node],
    });
  };
  const cards = (metrics) => h("div", { class: "cards" }, metrics.map(chart));
  const diagnostics = report.metrics.filter((metric) => metric.diagnostic);
  const choices = Object.fromEntries(Object.entries(AXES).map(([axis, { button }]) => [axis, button]));
  return section(
    "curves",
    "Curves",
    buttons("axis", "Horizontal axis", choices),
    h(
      "div",
      { class: "legend" },
      report.groups.map((group) => named(group)),
    ),
    cards(report.metrics.filter((metric) => !metric.diagnostic)),
    note(report.metrics.length ? curveCaption(report, report.metrics) : "No metrics yet."),
    diagnostics.length > 0 &&
      h(Fold, { title: `Diagnostics (${diagnostics.length})` }, () => cards(diagnostics)),
  );
}

function curveCaption(report, metrics) {
  const cut = metrics.some((metric) => metric.window) ? " A curve that diverges runs off the top." : "";
  if (report.seeds) return `Line: mean over the seeds. Band: ± one standard deviation.${cut}`;
  const chosen = view.node ? ` Black: node ${view.node.name} of ${view.node.title}.` : "";
  return `Line: mean over the nodes. Band: lowest to highest node.${chosen}${cut}`;
}

/** A saved picture has no readout to tell how many seeds a line is the mean of. */
function withSeeds(points) {
  const [{ group }] = points;
  const [fewest, most] = extent(points, (point) => point.count);
  return {
    ...group,
    label: `${group.label} (${fewest < most ? `${fewest} to ` : ""}${counted(most, "seed")})`,
  };
}

function pointsOf(group, metric) {
  const { x: axes, nodes, ...columns } = group.curves[metric.at];
  const own = view.node?.run === group.runs[0].name ? nodes?.[view.node.id] : null;
  const far = metric.window ? 100 * max(metric.window, Math.abs) : Infinity;
  const drawable = (value) => value && Math.max(-far, Math.min(value, far)); // a browser draws no line to 1e30
  const points = columns.last.map((key, at) => {
    const pick = (table) =>
      Object.fromEntries(Object.entries(table).map(([name, column]) => [name, column[at]]));
    return {
      ...pick(columns),
      ...pick(axes),
      group,
      key,
      x: axes[view.axis][at],
      y: drawable(columns.mean[at]),
      y1: drawable(columns.low[at]),
      y2: drawable(columns.high[at]),
      own: own?.[at],
      ownY: drawable(own?.[at]),
    };
  });
  return points.filter((point) => point.x != null && point.y != null);
}

function curveFigure(report, groups, metric, width) {
  const all = groups.map((group) => pointsOf(group, metric));
  const [shortest, longest] = extent(all, (points) => points.at(-1)?.x);
  // Beside a run that sends 20 times as much, another would be a vertical line.
  const log = view.axis === "bytes" && shortest > 0 && longest > 20 * shortest;
  const rows = all
    .map((points) => points.filter((point) => !log || point.x > 0))
    .filter((points) => points.length);
  const { unit, label: real } = AXES[view.axis];
  const label = view.axis === "time" && report.simulated ? "Simulated seconds" : real;
  const [low, high] = metric.window ?? extent(rows.flat().flatMap((point) => [point.low, point.high]));
  const margin = high > low ? 0 : Math.abs(high) / 10 || 1;
  const value = (number) => format(number, metric.unit);
  const ticks = {
    rounds: {},
    time: { tickFormat: (x) => format(x) },
    bytes: { tickFormat: (x) => (!log || Number.isInteger(Math.log10(x)) ? format(x, unit) : "") },
  };
  const clip = Boolean(metric.window);
  const options = {
    height: Math.min(300, Math.max(220, 0.56 * width)),
    marginLeft: Math.max(54, 6.4 * max([low, high], (end) => value(end).length)),
    marginRight: 22,
    marginTop: 12,
    marginBottom: 38,
    x: {
      ...roundAxis(log ? undefined : [0, longest || 1]),
      ...ticks[view.axis],
      inset: clip ? 3 : 0,
      type: log ? "log" : "linear",
      label: log ? `${label} (log scale)` : label,
      grid: true,
    },
    y: {
      domain: [low - margin, high + margin],
      label: null,
      grid: true,
      ticks: 5,
      tickSize: 0,
      inset: 6,
      tickFormat: value,
    },
    marks: [...rows.map((points) => band(points, clip)), ...rows.map((points) => line(points, clip))],
  };
  const describe = (points) =>
    points.map((point) => [
      named(point.group),
      ": ",
      h("b", null, value(point.mean)),
      point.count > 1 && report.seeds && plusOrMinus(point.spread, metric.unit),
      point.own != null && `, node ${view.node.name}: ${value(point.own)}`,
      h("br"),
      h(
        "small",
        null,
        roundsOf(point),
        view.axis !== "rounds" && `, ${format(point.x, unit)}`,
        report.seeds
          ? `; ${counted(point.count, "seed")}`
          : `; ${value(point.low)} to ${value(point.high)} over ${counted(point.count, "node")}`,
      ),
    ]);
  const spread = report.seeds
    ? { standard_deviation: "spread", seeds: "count" }
    : { lowest: "low", highest: "high", nodes: "count" };
  const fields = {
    first_round: "first",
    last_round: "last",
    bytes_sent: "bytes",
    seconds: "time",
    mean: "mean",
    ...spread,
  };
  const csv = () => [
    ["run", "metric", ...Object.keys(fields)],
    ...all
      .flat()
      .map((point) => [
        point.group.label,
        metric.name,
        ...Object.values(fields).map((field) => point[field]),
      ]),
  ];
  return {
    ...{ options, rows, describe, csv },
    together: rows.length <= MOST_READ_TOGETHER,
    groups: report.seeds ? rows.map(withSeeds) : groups,
    caption: curveCaption(report, [metric]),
  };
}

function band(points, clip) {
  const { colour } = points[0].group;
  const range = { x: "x", y1: "y1", y2: "y2", clip };
  return points.length > 1
    ? Plot.areaY(points, { ...range, fill: colour, fillOpacity: 0.15 })
    : Plot.ruleX(points, { ...range, stroke: colour, strokeOpacity: 0.15, strokeWidth: 7 });
}

function line(points, clip) {
  const { group } = points[0];
  const own = points.filter((point) => point.own != null);
  return [
    Plot.line(points, { x: "x", y: "y", clip, strokeWidth: 1.8, ...pen(group) }),
    points.length <= 30 ? Plot.dot(points, { x: "x", y: "y", clip, r: 2.2, fill: group.colour }) : null,
    own.length ? Plot.line(own, { x: "x", y: "ownY", clip, stroke: "black", strokeWidth: 1.2 }) : null,
  ];
}
