// Numbers and states in words.

const whole = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const UNITS = {
  plain(value) {
    const size = Math.abs(value);
    if (size !== 0 && (size < 1e-4 || size >= 1e7))
      return Number(value.toPrecision(3)).toExponential().replace("+", "");
    return size >= 1000 ? whole(value) : String(Number(value.toPrecision(4)));
  },
  percent: (value) => `${Number((100 * value).toPrecision(4))}%`,
  bytes(value) {
    const power = Math.min(5, Math.floor(Math.log10(Math.max(1, Math.abs(value) * 1.0005)) / 3));
    return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
  },
  seconds(value) {
    const [size, name] =
      value >= 7200
        ? [3600, "h"]
        : value >= 600
          ? [60, "min"]
          : value < 0.1 && value > 0
            ? [1e-3, "ms"]
            : [1, "s"];
    return `${UNITS.plain(Number((value / size).toPrecision(3)))} ${name}`;
  },
  whole,
};

const format = (value, unit = "plain") => (value == null ? "–" : UNITS[unit](value));

/** The mean of `values` and, if there are several, their sample standard deviation. */
function meanAndSpread(values, unit) {
  const spread = deviation(values);
  return [format(mean(values), unit), spread != null && plusOrMinus(spread, unit)];
}

const plusOrMinus = (spread, unit) => h("small", null, ` ± ${format(Number(spread.toPrecision(2)), unit)}`);

const roundsOf = ({ first, last }) =>
  first === last ? `Round ${whole(last)}` : `Rounds ${whole(first)}–${whole(last)}`;

/** The time of day, with the day unless that is today. */
function clock(seconds) {
  const date = new Date(1000 * seconds);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
}

/** The CSS class of a state, or of a kind of event. */
function tone(word) {
  if (["complete", "back", "joined", "resumed"].includes(word)) return "good";
  if (["failed", "silent", "lost", "diverging"].includes(word)) return "bad";
  return ["running", "decentralizepy"].includes(word) ? "calm" : "warn";
}

const isHealthy = (node) => ["running", "complete"].includes(node.state);
const isCurrent = (node) => isHealthy(node) || node.state === "interrupted"; // it kept up with its run
const listed = (texts, most = 12) =>
  texts.slice(0, most).join(", ") + (texts.length > most ? ` and ${whole(texts.length - most)} more` : "");
const timeHead = (report) => (report.simulated ? "Simulated time" : "Time");
const shorten = (text, most) => (text.length <= most ? text : `…${text.slice(1 - most)}`);
