// What was shared: a picture by layer and round, and a table of the layers.

function layersSection(report, runs) {
  const pair = (run) =>
    h(
      "div",
      { class: "pair", key: run.name },
      h(Chart, {
        title: titled(report, run, "Sent by layer and round"),
        make: (width) => layersFigure(run.layers, width),
        inputs: [run.layers],
      }),
      layersTable(titled(report, run, "Each layer"), run.layers),
    );
  const logged = runs.filter((run) => run.layers);
  return section(
    "layers",
    "What was shared",
    null,
    logged.map(pair),
    note(
      logged.length
        ? "The part of each layer's parameters that a node sent in a round, as a mean over the nodes."
        : "Nothing was logged.",
    ),
  );
}

function layersTable(title, { names, sizes, overall }) {
  const sent = sizes.map((size, layer) => size * overall[layer]);
  const total = sum(sent);
  const columns = [
    { head: "Layer", value: (layer) => names[layer], show: (layer) => dotted(names[layer]) },
    { head: "Parameters", unit: "whole", value: (layer) => sizes[layer] },
    { head: "Sent per round", unit: "percent", value: (layer) => overall[layer] },
    { head: "Part of all sent", unit: "percent", value: (layer) => (total ? sent[layer] / total : null) },
  ];
  return tableCard(title, columns, [...names.keys()]);
}

function layersFigure({ names, sizes, shares, first, last }, width) {
  const [x1, x2] = [first[0] - 0.5, last.at(-1) + 0.5];
  const rows = shares.map((row, layer) =>
    row.map((share, at) => ({
      key: last[at],
      x: x1 + ((at + 0.5) * (x2 - x1)) / row.length,
      y: layer,
      at,
      share,
      first: first[at],
      last: last[at],
    })),
  );
  const labels = names.map((name) => shorten(name, Math.floor(width / 20)));
  const row = Math.min(30, Math.max(1, 400 / names.length));
  const [top, bottom] = [-0.5, names.length - 0.5];
  const options = {
    height: row * names.length + 44,
    marginLeft: 14 + 6.4 * max(labels, (label) => label.length),
    marginTop: 6,
    marginBottom: 38,
    x: roundAxis([x1, x2]),
    y: {
      domain: [bottom, top],
      label: null,
      tickSize: 0,
      ticks: [...names.keys()].filter((layer) => layer % Math.ceil(14 / row) === 0),
      tickFormat: (layer) => labels[layer],
    },
    // Large layers send a few percent, which only a square root makes visible.
    color: { type: "sqrt", scheme: "viridis", domain: [0, 1] },
    marks: [
      Plot.raster(shares.flat(), {
        width: first.length,
        height: names.length,
        x1,
        x2,
        y1: top,
        y2: bottom,
        imageRendering: "pixelated",
      }),
    ],
  };
  const describe = ([spot]) => {
    const message = sum(sizes, (size, layer) => size * shares[layer][spot.at]);
    return [
      h("b", null, names[spot.y]),
      roundsOf(spot),
      `${format(spot.share, "percent")} of its ${counted(sizes[spot.y], "parameter")}`,
      message > 0 && `${format((spot.share * sizes[spot.y]) / message, "percent")} of all that was sent`,
    ];
  };
  const csv = () => [
    ["layer", "parameters", "first_round", "last_round", "part_sent"],
    ...rows.flat().map((spot) => [names[spot.y], sizes[spot.y], spot.first, spot.last, spot.share]),
  ];
  const ramp = {
    label: "Part sent",
    ticks: [0, 0.05, 0.25, 0.5, 1],
    tickFormat: (share) => format(share, "percent"),
  };
  return { options, rows, describe, csv, ramp };
}
