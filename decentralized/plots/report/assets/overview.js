// The top of the page: nodes in trouble, and the runs at a glance.

const ALERTS_IN_SIGHT = 4;
const NO_SCORE = { title: "Score", unit: "plain" };

/** The metric that says how `run` went. */
const scoreOf = (report, run) => report.metrics.find(({ name }) => name === run.scoreMetric) ?? NO_SCORE;

/** What has happened to a node, in the order in which it did. A restart is a failure that it came back from. */
function troublesOf(node) {
  const failures = (node.restarts ?? []).map((failure) => ({ ...failure, state: "restarted" }));
  if (node.state === "restarting") return [...failures.slice(0, -1), node];
  return isHealthy(node) ? failures : [...failures, node];
}

function describeTrouble({ state, round, date, reason, seconds, logged, elsewhere }) {
  const after = round == null ? "" : round ? ` after round ${whole(round)}` : " before its first round";
  // The logs may have been read before its last rounds.
  const into =
    round && seconds != null && logged >= round ? `, ${format(seconds, "seconds")} into training` : "";
  const at = date == null ? "" : `, at ${clock(date)}`;
  const why = reason ? `: ${reason}` : "";
  switch (state) {
    case "silent":
      return `fell silent${after}${into}${at}. It was killed, or it is frozen.`;
    case "stalled":
      return `stalled${after}${into}${at}. It is alive, but its own work takes far longer than before.`;
    case "lost":
      return `was lost${after}. The nodes here cannot reach it${elsewhere ? " on its machine" : ""}.`;
    case "restarting":
      return `is restarting. It failed${after}${at}${why}`;
    case "restarted":
      return `was restarted. It had failed${after}${at}${why}`;
    default:
      return `${state}${after}${into}${at}${why}`;
  }
}

/** One line for each node in trouble, the gravest first. */
function alertsOf(report) {
  const alerts = report.runs.flatMap((run) =>
    run.nodes.flatMap((node) => {
      const trouble = troublesOf(node).at(-1);
      const where = report.runs.length > 1 ? ` of ${run.title}` : "";
      return trouble && trouble.state !== "interrupted"
        ? [
            {
              key: `${run.name} ${node.id}`,
              who: `Node ${node.name}${where}`,
              trouble,
              tone: tone(trouble.state),
            },
          ]
        : [];
    }),
  );
  return alerts.sort((a, b) => (b.tone === "bad") - (a.tone === "bad"));
}

function alertsSection(alerts) {
  const line = ({ key, who, trouble, tone }) =>
    h(Steady, { tag: "p", key, class: `alert ${tone}` }, h("b", null, who), " ", describeTrouble(trouble));
  const others = alerts.slice(ALERTS_IN_SIGHT);
  return h(
    "div",
    { id: "alerts", role: "alert" },
    alerts.slice(0, ALERTS_IN_SIGHT).map(line),
    others.length > 0 && h(Fold, { title: `${whole(others.length)} more` }, () => others.map(line)),
  );
}

/** A seed that has stopped short, or is not there yet, would drag a mean down. */
function comparable(runs) {
  const finished = runs.filter((run) => ["complete", "degraded"].includes(run.state));
  return finished.length ? finished : runs;
}

function overviewSection(report) {
  const groups = report.groups.map((group) => ({ ...group, counted: comparable(group.runs) }));
  const score = (group) => scoreOf(report, group.counted[0]);
  const titles = new Set(groups.map((group) => score(group).title));
  const values = (group, key) => group.counted.map((run) => run[key]);
  const part = (some, all) => (some < all ? `${whole(some)} of ${whole(all)}` : whole(all));
  const states = ({ runs }) =>
    [...group(runs, (run) => run.state)].map(([state, those]) => [
      those.length < runs.length && ` ${those.length} `,
      toned(state),
    ]);
  const nodes = (group) => {
    const run = least(group.counted, (run) => run.nodes.filter(isHealthy).length);
    return part(
      run.nodes.filter((node) => isHealthy(node) || node.state === "interrupted").length,
      run.nodes.length,
    );
  };
  const columns = [
    { head: "Run", show: (group) => named(group) },
    { head: "State", show: states },
    report.seeds && {
      head: "Seeds",
      unit: "whole",
      show: (group) => part(group.counted.length, group.runs.length),
    },
    { head: "Nodes", unit: "whole", show: nodes },
    { head: "Rounds", unit: "whole", value: (group) => mean(values(group, "rounds")) },
    {
      head: titles.size > 1 ? "Score" : [...titles][0],
      unit: "plain",
      show: (group) => [
        h("b", null, meanAndSpread(values(group, "score"), score(group).unit)),
        titles.size > 1 && ` ${score(group).title}`,
      ],
    },
    { head: "Sent per node", unit: "bytes", show: (group) => meanAndSpread(values(group, "bytes"), "bytes") },
    { head: "Time", unit: "seconds", show: (group) => meanAndSpread(values(group, "seconds"), "seconds") },
  ];
  return h(
    "section",
    { id: "overview", class: "stacks" },
    h("div", { class: "card" }, table("Overview", columns.filter(Boolean), groups)),
    note(
      "The latest values, as means over the nodes that are running or complete. Time counts from the first round.",
      report.seeds && " ± is the standard deviation over the seeds that have finished.",
    ),
  );
}
