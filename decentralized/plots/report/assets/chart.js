// A chart whose values can be read by pointer, tap and keyboard, and that saves as SVG and CSV.
//
// `make(width)` is called anew when one of `inputs` changes, and returns:
//   options    for Observable Plot
//   rows       lists of spots. Each has an `x`, a `y` and a `key`, which grows along its row.
//   describe   the lines to show for a list of spots: one, or with `together` one of each row
//   csv        a function that gives the rows of the file
//   pick       optional: what a click on a spot does
//   groups, ramp, caption   optional: the key to its lines or colours, and what the saved picture shows

function draw(options, width) {
  return Plot.plot({ width, figure: false, style: { fontSize: "11px" }, ...options });
}

function drawRamp(chart, options) {
  return chart.legend("color", {
    width: 240,
    marginLeft: 24,
    marginRight: 24,
    ticks: 3,
    tickSize: 3,
    height: 44,
    ...options,
  });
}

/** An axis of whole rounds. */
const roundAxis = (domain) => ({
  domain,
  label: "Round",
  labelAnchor: "center",
  labelArrow: "none",
  tickSize: 0,
  tickSpacing: 70,
  tickFormat: (round) => (Number.isInteger(round) ? whole(round) : ""),
});

function useWidth(ref) {
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    setWidth(ref.current.clientWidth);
    const observer = new ResizeObserver(() =>
      requestAnimationFrame(() => setWidth(ref.current?.clientWidth ?? 0)),
    );
    observer.observe(ref.current);
    return () => observer.disconnect();
  }, []);
  return width;
}

function build(make, width) {
  const figure = make(width);
  const picture = draw(figure.options, width);
  const [x, y] = ["x", "y"].map((axis) => picture.scale(axis).apply);
  const pictures = [picture, figure.ramp && drawRamp(picture, figure.ramp)].filter(Boolean);
  return { ...figure, pictures, place: (spot) => [x(spot.x), Math.max(0, y(spot.y))] };
}

/** The cursor is the pointer's place or a row and a key, so it outlives an update of the spots. */
function locate({ rows, place }, cursor) {
  if (cursor.pointer) {
    const distance = (spot) => Math.hypot(...place(spot).map((at, axis) => at - cursor.pointer[axis]));
    const nearest = rows.map((spots, row) => ({ row, spot: least(spots, distance) }));
    return least(nearest, ({ spot }) => distance(spot));
  }
  const row = Math.min(cursor.row, rows.length - 1);
  return { row, spot: least(rows[row], (spot) => Math.abs(spot.key - cursor.key)) };
}

function spotsAt(figure, cursor) {
  const { spot } = locate(figure, cursor);
  if (!figure.together) return [spot];
  const left = (cursor.pointer ?? figure.place(spot))[0];
  return figure.rows.map((spots) =>
    !cursor.pointer && spots.includes(spot)
      ? spot
      : least(spots, (other) => Math.abs(figure.place(other)[0] - left)),
  );
}

/** Where a key takes the cursor, if it is one that does. */
function moved(figure, cursor, key) {
  const { row, spot } = locate(figure, cursor);
  const spots = figure.rows[row];
  const within = (at, list) => Math.max(0, Math.min(at, list.length - 1));
  const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[
    key
  ];
  if (along) return { row, key: spots[within(spots.indexOf(spot) + along, spots)].key };
  const across = { ArrowUp: -1, ArrowDown: 1 }[key];
  return across && { row: within(row + across, figure.rows), key: spot.key };
}

function Chart({ title, make, inputs }) {
  const canvas = useRef();
  const width = useWidth(canvas);
  const figure = useMemo(() => width && build(make, width), [width, ...inputs]);
  const [cursor, setCursor] = useState(null);
  useLayoutEffect(() => canvas.current.replaceChildren(...(figure.pictures ?? [])), [figure]);

  const start = { row: 0, key: Number.MAX_SAFE_INTEGER }; // the newest value
  const pointed = (event) => {
    const box = canvas.current.getBoundingClientRect();
    return { pointer: [event.clientX - box.left, event.clientY - box.top] };
  };
  const onKeyDown = (event) => {
    const next = !event.altKey && moved(figure, cursor ?? start, event.key);
    if (next) setCursor(next);
    else if (event.key === "Escape") setCursor(null);
    else if (figure.pick && ["Enter", " "].includes(event.key))
      figure.pick(locate(figure, cursor ?? start).spot);
    else return;
    event.preventDefault();
  };
  const listeners = {
    onKeyDown,
    onPointerDown: (event) => setCursor(pointed(event)),
    onPointerMove: (event) => setCursor(pointed(event)),
    onPointerLeave: (event) => event.pointerType === "mouse" && setCursor(null), // a finger lifts to let you read
    onPointerCancel: () => setCursor(null),
    onClick: (event) => figure.pick?.(locate(figure, pointed(event)).spot),
    onFocus: () => setCursor((now) => now ?? start),
    onBlur: () => setCursor(null),
  };

  const spots = figure && cursor ? spotsAt(figure, cursor) : [];
  const places = spots.map((spot) => figure.place(spot));
  const side = mean(places, ([left]) => left) > width / 2 ? "right" : "left";
  const box = cursor && canvas.current.getBoundingClientRect();
  const level =
    box && innerHeight - box.bottom < Math.min(box.top, 80 + 40 * spots.length) ? "above" : "below";
  return h(
    "div",
    { class: "card" },
    h(
      "div",
      { class: "title" },
      h("h3", null, title),
      saveButton(title, "svg", () => asSvg(title, make(SAVED_WIDTH))),
      saveButton(title, "csv", () => asCsv(figure.csv())),
    ),
    h(
      "div",
      {
        class: "chart",
        tabIndex: 0,
        role: "application",
        "aria-label": `${title}. The arrow keys read its values.`,
        ...listeners,
      },
      h("div", { ref: canvas, class: "canvas", "aria-hidden": true }),
      places.map(([left, top]) => h("i", { class: "cursor", style: { left: `${left}px`, top: `${top}px` } })),
      h(
        "div",
        { class: `readout ${side} ${level}`, role: "status" },
        spots.length > 0 &&
          figure
            .describe(spots)
            .filter(Boolean)
            .map((line) => h("div", null, line)),
      ),
    ),
  );
}
