// The settings: side by side where the runs differ, and once where they do not.

function settingsSection(report) {
  const groups = report.groups.filter((group) => group.settings.length);
  if (!groups.length) return section("settings", "Settings", null, note("No settings were saved."));
  const tables = groups.map((group) => new Map(group.settings));
  const keys = [...new Set(tables.flatMap((settings) => [...settings.keys()]))];
  const differs = (key) => tables.some((settings) => settings.get(key) !== tables[0].get(key));
  const [different, common] = [keys.filter(differs), keys.filter((key) => !differs(key))];
  const name = { head: "Setting", show: dotted };
  const columns = groups.map((group, at) => ({
    head: named(group),
    value: (key) => tables[at].get(key) ?? "–",
  }));
  const title = `${groups.length > 1 ? "The same in all runs" : "All settings"} (${common.length})`;
  return section(
    "settings",
    "Settings",
    null,
    different.length > 0 &&
      h("div", { class: "card" }, table("Settings that differ", [name, ...columns], different)),
    h(Fold, { title }, () =>
      h("div", { class: "card" }, table(title, [name, { ...columns[0], head: "Value" }], common)),
    ),
  );
}
