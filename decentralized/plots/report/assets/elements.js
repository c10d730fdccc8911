// The page's small parts. Preact changes only what differs, so an update keeps the focus and the selection.
// It sets strings as text and never parses them, so a user's words stay words.

const { Plot, Component, h, render, useLayoutEffect, useMemo, useRef, useState } = libraries;
const { csvFormatRows, deviation, extent, group, least, max, mean, median, min, sum } = libraries;

/** What the reader has chosen. */
const view = {
  axis: "rounds",
  colourBy: "score",
  baseline: null,
  run: null,
  target: null,
  goal: null,
  node: null,
};

const note = (...text) => h("p", { class: "note" }, ...text);
const toned = (word, text = word) => h("span", { class: `state ${tone(word)}` }, text);

/** How a group's line is drawn. Dashes tell groups apart once the colours have run out. */
const pen = ({ colour, dashes }) => ({ stroke: colour, strokeDasharray: [null, "6 3", "2 3"][dashes % 3] });

function swatch({ colour, dashes }) {
  return h("i", {
    class: "swatch",
    style: { borderTop: `3px ${["solid", "dashed", "dotted"][dashes % 3]} ${colour}` },
  });
}

const named = (group, text = group.label) => h("span", { class: "name" }, swatch(group), text);

/** A dotted name, which wraps between its words. */
const dotted = (name) => name.split(/(?<=[._])/).map((word) => [word, h("wbr")]);

/** The title of a card about one run, which names the run unless it is the only one. */
const titled = (report, run, title) => (report.runs.length > 1 ? `${title}: ${run.title}` : title);

function section(id, title, controls, ...body) {
  const heading = h("div", { class: "heading" }, h("h2", null, title), controls);
  return h("section", { id, key: id }, heading, ...body);
}

/** Buttons that set `view[key]` to one of the keys of `choices`. */
function buttons(key, label, choices) {
  const button = ([value, text]) =>
    h(
      "button",
      { key: value, "aria-pressed": view[key] === value, onClick: () => update({ [key]: value }) },
      text,
    );
  return h(
    "div",
    { class: "switch", role: "group", "aria-label": label },
    Object.entries(choices).map(button),
  );
}

/** A menu of `texts`. `onChoose` gets the position of one. */
function menu(label, texts, chosen, onChoose) {
  const options = texts.map((text, at) => h("option", { value: at }, text));
  const onChange = (event) => onChoose(Number(event.target.value));
  return h("label", null, label, h("select", { "aria-label": label, value: chosen, onChange }, options));
}

/** Closed at first. What it holds is made only while it is open. */
function Fold({ title, children: make }) {
  const [open, setOpen] = useState(false);
  const onToggle = (event) => setOpen(event.target.open);
  return h("details", { onToggle }, h("summary", null, title), open && make());
}

/** An element whose text stays while the reader has selected some of it, so that a number can be copied. */
class Steady extends Component {
  element = { current: null };

  shouldComponentUpdate() {
    const selection = getSelection();
    return selection.isCollapsed || !selection.getRangeAt(0).intersectsNode(this.element.current);
  }

  render({ tag, children, ...attributes }) {
    return h(tag, { ...attributes, ref: this.element }, children);
  }
}
