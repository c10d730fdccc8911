// Faults and other events, by round and by the node that they are about.

/** What a node says of a neighbour goes to that neighbour. It is never red: the fault may be the witness's. */
function eventsOf(run) {
  const logged = run.events.map(({ node, neighbour, round, kind, detail }) => ({
    about: neighbour ?? node,
    witness: neighbour == null ? null : node,
    tone: neighbour != null && tone(kind) === "bad" ? "warn" : tone(kind),
    ...{ round, kind, detail },
  }));
  const troubles = run.nodes.flatMap((node) =>
    troublesOf(node).map(({ state, round, reason }) => ({
      about: node.id,
      round: round ?? run.rounds,
      kind: state,
      detail: reason,
      tone: tone(state),
    })),
  );
  return [...troubles, ...logged].sort((a, b) => a.round - b.round || a.about - b.about);
}

const witnessOf = (run, { witness }) => (witness == null ? "" : nameOf(run, witness));

function eventsSection(report, runs) {
  const pair = (run) => {
    const events = eventsOf(run);
    if (!events.length) return note(`None were logged in ${run.title}.`);
    const columns = [
      { head: "Round", unit: "whole", value: ({ round }) => round },
      { head: "Node", value: ({ about }) => nameOf(run, about) },
      {
        head: "Event",
        value: ({ kind }) => kind,
        show: ({ kind, tone }) => h("span", { class: `state ${tone}` }, kind),
      },
      { head: "Seen by", value: (event) => witnessOf(run, event) },
      { head: "Detail", value: ({ detail }) => detail },
    ];
    const make = (width) => eventsFigure(run, events, columns, width);
    return [
      h(
        "div",
        { class: "pair" },
        h(Chart, {
          title: titled(report, run, "Timeline"),
          make,
          inputs: [report.metrics, report.status, run.name],
        }),
        tableCard(titled(report, run, "Events"), columns, events, 200),
      ),
      run.eventCount > run.events.length &&
        note(
          `Of ${whole(run.eventCount)} events, the ${whole(run.events.length)} of the rarest kinds are kept.`,
        ),
    ];
  };
  return section("events", "Faults and events", null, runs.map(pair));
}

function eventsFigure(run, events, columns, width) {
  const nodes = [...group(events, (event) => event.about)].sort(([a], [b]) => a - b);
  const rows = nodes.map(([about, own], y) =>
    [...group(own, (event) => event.round)].map(([round, here]) => ({
      key: round,
      x: round,
      y,
      about,
      here,
    })),
  );
  const labels = nodes.map(([about]) => `Node ${shorten(nameOf(run, about), Math.floor(width / 28))}`);
  const row = Math.min(30, 340 / nodes.length);
  const dots = (kind) =>
    Plot.dot(
      rows.flat().filter(({ here }) => here.some(({ tone }) => tone === kind)),
      {
        ...{ x: "x", y: "y", fill: TONES[kind], stroke: "white", strokeWidth: 0.8, className: kind },
        r: Math.max(3, Math.min(kind === "bad" ? 6.5 : 4.5, row / 2)),
      },
    );
  const options = {
    height: row * nodes.length + 44,
    marginLeft: 14 + 6.4 * max(labels, (label) => label.length),
    marginTop: 6,
    marginBottom: 38,
    x: { ...roundAxis([0, Math.max(1, run.rounds, events.at(-1).round)]), grid: true, inset: 8 },
    y: {
      domain: [nodes.length - 0.5, -0.5],
      label: null,
      grid: true,
      tickSize: 0,
      ticks: [...nodes.keys()].filter((y) => y % Math.ceil(14 / row) === 0),
      tickFormat: (y) => labels[y],
    },
    marks: ["calm", "good", "warn", "bad"].map(dots),
  };
  const describe = ([{ about, key, here }]) => [
    h("b", null, `Node ${nameOf(run, about)}, round ${whole(key)}`),
    ...here
      .slice(0, 8)
      .map((event) => [
        event.kind,
        event.witness != null && `, as node ${witnessOf(run, event)} saw`,
        event.detail && `: ${event.detail}`,
      ]),
    here.length > 8 && "…",
  ];
  return { options, rows, describe, csv: () => cellsOf(columns, events) };
}
