// What it took each run to reach a target score.

const COSTS = [
  { axis: "bytes", head: "Sent per node", unit: "bytes", less: "less", more: "more" },
  { axis: "time", unit: "seconds", less: "faster", more: "slower" },
  { axis: "rounds", head: "Rounds", unit: "plain", less: "fewer", more: "more" },
];

const hasEnded = (run) => !["running", "interrupted", "silent"].includes(run.state);

/** A seed that may yet go on has not missed a target, so it counts only while none has ended. */
function judged({ runs }) {
  const ended = runs.filter(hasEnded);
  return ended.length ? ended : runs;
}

/** The best score that all runs reach, leaving aside those that got less than halfway from the usual start. */
function commonTarget(runs, metric) {
  const sign = metric.rising ? 1 : -1;
  const scores = runs.flatMap((run) =>
    run.bests[metric.at] ? [run.bests[metric.at].value.map((value) => sign * value)] : [],
  );
  const bests = scores.map((values) => values.at(-1));
  const starts = scores.map(([first]) => first).filter((first) => !(sign * first > metric.window?.[1]));
  const halfway = (median(starts) + max(bests)) / 2; // a loss that had diverged at once is no measure
  const common = min(bests.filter((best) => best >= halfway));
  const step = 10 ** (Math.floor(Math.log10(Math.abs(common) || 1)) - 2);
  return sign * Number((Math.floor(common / step + 1e-9) * step).toPrecision(3));
}

/** For each seed that reached `target`, the rounds, bytes and time at which it first did. */
function arrivals(runs, metric, target) {
  return runs.flatMap((run) => {
    const bests = run.bests[metric.at];
    const at = bests?.value.findIndex((value) => (metric.rising ? value >= target : value <= target)) ?? -1;
    return at < 0 ? [] : [Object.fromEntries(COSTS.map(({ axis }) => [axis, bests[axis]?.[at]]))];
  });
}

/** None if a seed missed the target: the mean of the others would flatter the group. */
const costOf = ({ runs, reached }, axis) =>
  reached.length === runs.length ? mean(reached, (arrival) => arrival[axis]) : null;

function costColumn(report, { axis, unit, less, more, head = timeHead(report) }, baseline) {
  const compares = (row) => axis !== "time" || row.group.simulated === baseline.group.simulated;
  const factor = (row) =>
    compares(row) && costOf(row, axis) && costOf(baseline, axis)
      ? costOf(baseline, axis) / costOf(row, axis)
      : null;
  const inWords = (row) => {
    if (row === baseline || !factor(row)) return null;
    const times = Number(Math.max(factor(row), 1 / factor(row)).toPrecision(3));
    const text = times === 1 ? "the same" : `${format(times)}× ${factor(row) > 1 ? less : more}`;
    return h("span", { class: `factor ${times > 1 && factor(row) > 1 ? "good" : ""}` }, text);
  };
  const values = (row) => (costOf(row, axis) == null ? [] : row.reached.map((arrival) => arrival[axis]));
  return {
    head,
    unit,
    value: (row) => costOf(row, axis),
    show: (row) => [meanAndSpread(values(row), unit), inWords(row)],
    more: [
      report.seeds && { head: `${head}, standard deviation`, value: (row) => deviation(values(row)) },
      { head: `${head}, times ${less} than ${baseline.group.label}`, value: factor },
    ].filter(Boolean),
  };
}

/** A comma parts thousands, as in the page's own numbers, or else is a decimal point. */
const asNumber = (text) =>
  Number(text.replaceAll(",", /^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$/.test(text) ? "" : "."));

function targetSection(report) {
  const goals = report.metrics.filter((metric) => metric.rising != null);
  if (!goals.length) return null;
  const metric = goals.find(({ name }) => name === view.goal) ?? goals[0];
  const scale = metric.unit === "percent" ? 100 : 1;
  const usual = String(
    Number(((commonTarget(report.groups.flatMap(judged), metric) || 0) * scale).toPrecision(3)),
  );
  const typed = asNumber(view.target?.replace("%", "").trim() || usual);
  const target = Number((typed / scale).toPrecision(12));
  const rows = report.groups.map((group) => ({
    group,
    runs: judged(group),
    reached: arrivals(judged(group), metric, target),
  }));
  const baseline = rows[view.baseline] ?? rows.find((row) => costOf(row, "rounds") != null) ?? rows[0];
  const reached = ({ runs, reached }) => {
    if (report.seeds) return `${reached.length} of ${counted(runs.length, "seed")}`;
    return reached.length ? "yes" : runs.every(hasEnded) ? "no" : "not yet";
  };
  const columns = [
    { head: "Run", value: ({ group }) => group.label, show: ({ group }) => named(group) },
    { head: "Reached", value: reached },
    ...COSTS.map((cost) => costColumn(report, cost, baseline)),
  ];
  const input = h("input", {
    "aria-label": "Target",
    "aria-invalid": Number.isNaN(typed),
    value: view.target ?? usual,
    placeholder: usual,
    onFocus: (event) => update({ target: event.target.value }), // or an update would change it under the caret
    onInput: (event) => update({ target: event.target.value }),
  });
  const controls = [
    menu(
      "Score",
      goals.map(({ title }) => title),
      goals.indexOf(metric),
      (at) => update({ goal: goals[at].name, target: null }),
    ),
    h("label", null, metric.rising ? "at least" : "at most", input, scale > 1 && "%"),
    rows.length > 1 &&
      menu(
        "Compare with",
        rows.map(({ group }) => group.label),
        rows.indexOf(baseline),
        (at) => update({ baseline: at }),
      ),
  ];
  const title = Number.isNaN(typed)
    ? "The target should be a number"
    : `Until ${metric.title.toLowerCase()} reaches ${format(target, metric.unit)}`;
  return section(
    "target",
    "Cost of a target",
    controls,
    h("div", { class: "stacks" }, tableCard(title, columns, rows)),
    note("Up to the first logged round in which the mean over the nodes met the target."),
  );
}
