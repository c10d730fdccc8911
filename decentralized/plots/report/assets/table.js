// Tables. A column has a `head`, and a `value` for each row. That is shown in its `unit`, unless it has a `show`.
// In a saved file, the columns in its `more` follow it.

function table(title, columns, rows) {
  const align = (column) => (column.unit ? "number" : null);
  const shown = (column, row) =>
    column.show?.(row) ?? (column.unit ? format(column.value(row), column.unit) : column.value(row));
  const line = (row) =>
    h(
      "tr",
      null,
      columns.map((column) =>
        h(
          Steady,
          {
            tag: "td",
            class: align(column),
            "data-head": typeof column.head === "string" ? column.head : null,
          },
          h("span", null, shown(column, row)),
        ),
      ),
    );
  const heads = columns.map((column) => h("th", { scope: "col", class: align(column) }, column.head));
  return h(
    "div",
    { class: "scroll", tabIndex: 0, role: "region", "aria-label": title },
    h("table", null, h("thead", null, h("tr", null, heads)), h("tbody", null, rows.map(line))),
  );
}

const cellsOf = (columns, rows) => [
  columns.map(({ head }) => head),
  ...rows.map((row) => columns.map(({ value }) => value(row))),
];

/** A table that can be saved. It shows the first `most` rows, and its file has all. */
function tableCard(title, columns, rows, most = Infinity) {
  const saved = columns.flatMap((column) => [column, ...(column.more ?? [])]);
  const csv = () => asCsv(cellsOf(saved, rows));
  return h(
    "div",
    { class: "card" },
    h("div", { class: "title" }, h("h3", null, title), saveButton(title, "csv", csv)),
    table(title, columns, rows.slice(0, most)),
    rows.length > most && note(`The first ${whole(most)} of ${whole(rows.length)} rows. The CSV has all.`),
  );
}
