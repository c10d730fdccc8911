// The top of the page: nodes in trouble, and the runs at a glance.

const ALERTS_IN_SIGHT = 4;
const NO_SCORE = { title: "Score", unit: "plain" };

/** The most telling metric that says how any of `runs` went. */
const scoreOf = (report, runs) =>
  report.metrics.find(({ name }) => runs.some((run) => run.scoreMetric === name)) ?? NO_SCORE;

/** The title that `scores` have in common. Runs that have none yet do not count. */
function scoreHead(scores) {
  const [title, other] = new Set(scores.filter((score) => score !== NO_SCORE).map(({ title }) => title));
  return title && !other ? title : NO_SCORE.title;
}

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

/** One line for each trouble, the gravest first. Nodes of a run that have the same one share a line. */
function alertsOf(report) {
  const alerts = report.runs.flatMap((run) => {
    const latest = (node) => troublesOf(node).at(-1);
    const troubled = run.nodes.filter((node) => latest(node) && latest(node).state !== "interrupted");
    const kind = ({ state, round, reason }) => JSON.stringify([state, round, reason]);
    return [...group(troubled, (node) => kind(latest(node))).values()].map((nodes) => {
      const names = listed(nodes.map(({ name }) => name));
      const where = report.runs.length > 1 ? ` of ${run.title}` : "";
      const trouble = latest(nodes[0]);
      return {
        key: `${run.name} ${nodes[0].id}`,
        who: `${nodes.length > 1 ? "Each of nodes" : "Node"} ${names}${where}`,
        trouble,
        tone: tone(trouble.state),
      };
    });
  });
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

/** A seed that has stopped short, or is not there yet, would drag a mean down, or bring another metric into it. */
function comparable(report, runs) {
  const finished = runs.filter((run) => ["complete", "degraded"].includes(run.state));
  const candidates = finished.length ? finished : runs;
  const score = scoreOf(report, candidates);
  return { score, counted: candidates.filter((run) => scoreOf(report, [run]) === score) };
}

function overviewSection(report) {
  const groups = report.groups.map((group) => ({ ...group, ...comparable(report, group.runs) }));
  const head = scoreHead(groups.map(({ score }) => score));
  const values = (group, key) => group.counted.map((run) => run[key]);
  const part = (some, all) => (some < all ? `${whole(some)} of ${whole(all)}` : whole(all));
  const states = ({ runs }) =>
    [...group(runs, (run) => run.state)].map(([state, those], at) => [
      at > 0 && " ",
      toned(state, those.length < runs.length ? `${those.length} ${state}` : state),
    ]);
  const nodes = (group) => {
    const run = least(group.counted, (run) => run.nodes.filter(isCurrent).length);
    return part(run.nodes.filter(isCurrent).length, run.nodes.length);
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
      head,
      unit: "plain",
      show: (group) => [
        h("b", null, meanAndSpread(values(group, "score"), group.score.unit)),
        ![head, NO_SCORE.title].includes(group.score.title) && ` ${group.score.title}`,
      ],
    },
    { head: "Sent per node", unit: "bytes", show: (group) => meanAndSpread(values(group, "bytes"), "bytes") },
    {
      head: timeHead(report),
      unit: "seconds",
      show: (group) => meanAndSpread(values(group, "seconds"), "seconds"),
    },
  ];
  return h(
    "section",
    { id: "overview", class: "stacks" },
    h("div", { class: "card" }, table("Overview", columns.filter(Boolean), groups)),
    note(
      "The latest values, as means over the nodes that are not in trouble. Time counts from the first round.",
      report.seeds && " ± is the standard deviation over the seeds that have finished.",
    ),
  );
}
