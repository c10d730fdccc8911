// Saving a chart as SVG, and its numbers as CSV.

const SVG = "http://www.w3.org/2000/svg";
const SAVED_WIDTH = 480;
const FONT = "system-ui, sans-serif";

/** `make` gives the file's text. */
function saveButton(title, ending, make) {
  const onClick = () => {
    const link = document.createElement("a");
    const type = { svg: "image/svg+xml", csv: "text/csv" }[ending];
    link.href = URL.createObjectURL(new Blob([make()], { type }));
    const words = title.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["chart"];
    link.download = `${words.join("-").slice(0, 100)}.${ending}`;
    link.click();
    setTimeout(URL.revokeObjectURL, 60_000, link.href);
  };
  const format = ending.toUpperCase();
  return h("button", { class: "save", "aria-label": `Save ${title} as ${format}`, onClick }, format);
}

/** Text that a spreadsheet would run as a formula gets a leading quote. */
function asCsv(rows) {
  const harmless = (cell) =>
    typeof cell === "string" && /^(\s*[=+\-@]|[\t\r])/.test(cell) ? `'${cell}` : cell;
  return `${csvFormatRows(rows.map((row) => row.map(harmless)))}\n`;
}

/** Lines that fit `width` in the saved picture's font. A word is cut only if it fills a line. */
function wrap(text, width, weight = "normal") {
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = `${weight} 12px ${FONT}`;
  const fits = (line) => ruler.measureText(line.trimEnd()).width <= width;
  const lines = [""];
  for (const piece of text.split(/(?<=\s)/).flatMap((word) => (fits(word) ? word : [...word])))
    lines.push(fits(lines.at(-1) + piece) ? lines.pop() + piece : piece);
  return lines;
}

/** The chart with its title and its key, so that the file can stand alone. */
function asSvg(title, { options, groups = [], ramp, caption }) {
  const chart = draw(options, SAVED_WIDTH);
  const parts = [chart, ramp && drawRamp(chart, ramp)].filter(Boolean);
  let y = 2;
  const root = document.createElementNS(SVG, "svg");
  const add = (tag, attributes, text = "") => {
    const element = root.appendChild(document.createElementNS(SVG, tag));
    for (const [name, value] of Object.entries(attributes))
      if (value != null) element.setAttribute(name, value);
    element.textContent = text;
  };
  const write = (text, x, attributes = {}) => {
    for (const line of wrap(text, SAVED_WIDTH - x - 16, attributes["font-weight"]))
      add("text", { x, y: (y += 16), ...attributes }, line);
  };
  write(title, 8, { "font-weight": "bold" });
  y += 4;
  for (const part of parts) {
    part.setAttribute("x", part === chart ? 0 : 120);
    part.setAttribute("y", y);
    y += Number(root.appendChild(part).getAttribute("height"));
  }
  for (const group of groups) {
    const { stroke, strokeDasharray } = pen(group);
    add("path", { d: `M8,${y + 12}h20`, stroke, "stroke-width": 2.5, "stroke-dasharray": strokeDasharray });
    write(group.label, 34);
  }
  if (caption) write(caption, 8, { "font-size": 11, fill: "#555" });
  const frame = { width: SAVED_WIDTH, height: y + 10, viewBox: `0 0 ${SAVED_WIDTH} ${y + 10}` };
  const font = { "font-family": FONT, "font-size": 12, style: "background: white" };
  for (const [name, value] of Object.entries({ ...frame, ...font })) root.setAttribute(name, value);
  const notInXml = /[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g;
  return new XMLSerializer().serializeToString(root).replace(notInXml, " ");
}
