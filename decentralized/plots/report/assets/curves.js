// One chart per metric, with a line and a band for each run, or for each group of seeds.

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
    note(report.metrics.length ? curveCaption(report) : "No metrics yet."),
    diagnostics.length > 0 &&
      h(Fold, { title: `Diagnostics (${diagnostics.length})` }, () => cards(diagnostics)),
  );
}

function curveCaption(report) {
  if (report.seeds) return "Line: mean over the seeds. Band: ± one standard deviation.";
  const chosen = view.node ? ` Black: node ${view.node.name} of ${view.node.title}.` : "";
  return `Line: mean over the nodes. Band: lowest to highest node.${chosen}`;
}

function pointsOf(group, metric) {
  const { x: axes, nodes, ...columns } = group.curves[metric.at];
  const own = view.node?.run === group.runs[0].name ? nodes?.[view.node.id] : null;
  const points = columns.last.map((key, at) => {
    const pick = (table) =>
      Object.fromEntries(Object.entries(table).map(([name, column]) => [name, column[at]]));
    return {
      ...pick(columns),
      ...pick(axes),
      group,
      key,
      x: axes[view.axis][at],
      y: columns.mean[at],
      own: own?.[at],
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
  const { label, unit } = AXES[view.axis];
  const [low, high] = extent(rows.flat().flatMap((point) => [point.low, point.high]));
  const margin = high > low ? 0 : Math.abs(high) / 10 || 1;
  const value = (number) => format(number, metric.unit);
  const ticks = {
    rounds: {},
    time: { tickFormat: (x) => format(x) },
    bytes: { tickFormat: (x) => (!log || Number.isInteger(Math.log10(x)) ? format(x, unit) : "") },
  };
  const options = {
    height: Math.min(300, Math.max(220, 0.56 * width)),
    marginLeft: 54,
    marginRight: 22,
    marginTop: 12,
    marginBottom: 38,
    x: {
      ...roundAxis(log ? undefined : [0, longest || 1]),
      ...ticks[view.axis],
      type: log ? "log" : "linear",
      label: log ? `${label} (log scale)` : label,
      grid: !log,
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
    marks: [...rows.map(band), ...rows.map(line)],
  };
  const describe = (points) =>
    points.map((point) => [
      named(point.group),
      ": ",
      h("b", null, value(point.y)),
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
  return { options, rows, together: true, describe, csv, groups, caption: curveCaption(report) };
}

function band(points) {
  const { colour } = points[0].group;
  const range = { x: "x", y1: "low", y2: "high" };
  return points.length > 1
    ? Plot.areaY(points, { ...range, fill: colour, fillOpacity: 0.15 })
    : Plot.ruleX(points, { ...range, stroke: colour, strokeOpacity: 0.15, strokeWidth: 7 });
}

function line(points) {
  const { group } = points[0];
  const own = points.filter((point) => point.own != null);
  return [
    Plot.line(points, { x: "x", y: "y", strokeWidth: 1.8, ...pen(group) }),
    points.length <= 30 ? Plot.dot(points, { x: "x", y: "y", r: 2.2, fill: group.colour }) : null,
    own.length ? Plot.line(own, { x: "x", y: "own", stroke: "black", strokeWidth: 1.2 }) : null,
  ];
}
