// Drawing the page, and keeping it up to date when it follows a run.

const MOST_IN_DETAIL = 3; // of more runs, the reader chooses one
const PAUSE_MS = 1000;

const data = JSON.parse(document.getElementById("data").textContent);
const problems = {}; // why the last request for each part of `data` failed
const pageTitle = document.title;

/** The content, with each run's status laid over it. */
function assemble({ content, status }) {
  const states = new Map(status.map((run) => [run.name, run]));
  const title = (group, run) =>
    group.runs.length > 1
      ? `${group.label}, ${run.seed == null ? run.name : `seed ${run.seed}`}`
      : group.label;
  const groups = content.groups.map((group) => ({
    ...group,
    runs: group.runs.map((run) => ({
      state: "running",
      rounds: 0,
      nodes: [],
      ...run,
      ...states.get(run.name),
      title: title(group, run),
    })),
  }));
  return { ...content, status, groups, runs: groups.flatMap((group) => group.runs) };
}

function page(report, alerts) {
  const all = report.runs.length <= MOST_IN_DETAIL;
  const chosen = report.runs.find(({ name }) => name === view.run) ?? report.runs[0];
  const runs = all ? report.runs : [chosen];
  const problem = problems.status ?? problems.content;
  const choose = (at) => update({ run: report.runs[at].name });
  return [
    h(
      "header",
      null,
      h("h1", null, "Training report"),
      data.follow &&
        h(
          "span",
          { id: "live", role: "status", class: `state ${problem ? "warn" : "good"}` },
          problem ?? "Live",
        ),
    ),
    alertsSection(alerts),
    overviewSection(report),
    curvesSection(report),
    targetSection(report),
    !all &&
      h(
        "div",
        { id: "detail" },
        menu(
          "One run in detail",
          report.runs.map(({ title }) => title),
          report.runs.indexOf(chosen),
          choose,
        ),
      ),
    nodesSection(report, runs),
    eventsSection(report, runs),
    layersSection(report, runs),
    settingsSection(report),
  ];
}

function update(choices = {}) {
  Object.assign(view, choices);
  const report = assemble(data);
  const alerts = alertsOf(report);
  document.title = (alerts[0]?.tone === "bad" ? "⚠ " : "") + pageTitle;
  render(page(report, alerts), document.querySelector("main"));
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Asks for one part of `data` for as long as the page is open. */
async function follow(part, patience) {
  let [known, before] = [null, 0];
  for (;;) {
    const started = performance.now();
    try {
      const response = await fetch(`${part}.json`, { signal: AbortSignal.timeout(patience) });
      const text = await response.text();
      problems[part] = response.ok ? null : text;
      if (response.ok && text !== known) [known, data[part]] = [text, JSON.parse(text)];
    } catch {
      problems[part] = "The server does not answer. This is the last that it sent.";
    }
    update();
    // A run that is slow to read twice in a row gets as long a rest, since its nodes need the processor more.
    const took = performance.now() - started;
    const rest = part === "content" ? Math.min(took, before) : 0;
    before = took;
    await sleep(Math.max(PAUSE_MS, rest));
    while (document.hidden && part === "content") await sleep(PAUSE_MS / 4);
  }
}

update();
if (data.follow) {
  document.body.classList.add("live");
  follow("status", 20_000);
  follow("content", 600_000);
}
