// The bill for a period, as `vgpud usage` gives it, with a link to its CSV.

import { h } from "./dom.js";
import { Feed } from "./feed.js";
import { note, table } from "./parts.js";
import { count, printable, size } from "./text.js";

const KEYS = ["tenant", "user", "namespace", "node", "model"];
const MONTHS_OFFERED = 13;
// A long history takes a while to add up, so the page waits in proportion before it asks again.
const pauseMs = (tookMs) => Math.max(60_000, 500 * tookMs);

const twoPlaces = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
});

/** Returns each period's name and bounds. A month begins at midnight in the browser's time zone. */
function periods(now) {
  const start = (monthsAgo) => new Date(now.getFullYear(), now.getMonth() - monthsAgo);
  const months = Array.from({ length: MONTHS_OFFERED }, (_, ago) => [
    start(ago).toLocaleDateString("en-US", { month: "long", year: "numeric" }),
    { since: start(ago) / 1000, until: start(ago - 1) / 1000 },
  ]);
  return new Map([...months, ["All that is recorded", {}]]);
}

function hours(value) {
  return value > 0 && value < 0.005 ? "< 0.01" : twoPlaces.format(value);
}

/** The collector withholds the peak of other namespaces, and sends 0 in its place. */
function peak(bytes) {
  return bytes ? size(bytes) : "–";
}

function cost(cents) {
  return cents === null ? "no price" : twoPlaces.format(cents / 100);
}

function columnsOf(sheet) {
  const keys = sheet.keys.map((key, index) => ({
    title: printable(key[0].toUpperCase() + key.slice(1)),
    cell: (row) => index < row.keys.length && (printable(row.keys[index]) || "–"),
  }));
  const costs = [
    { title: "Used cost", cell: (row) => cost(row.used_cents) },
    { title: "Reserved cost", cell: (row) => cost(row.reserved_cents) },
  ];
  const figures = [
    { title: "GPU hours", cell: (row) => hours(row.gpu_hours) },
    { title: "Reserved GPU hours", cell: (row) => hours(row.reserved_gpu_hours) },
    { title: "Reserved GiB hours", cell: (row) => hours(row.reserved_gib_hours) },
    { title: "Peak memory", cell: (row) => peak(row.memory_peak_bytes) },
    ...(sheet.has_costs ? costs : []),
  ];
  return [...keys, ...figures.map((column) => ({ ...column, numeric: true }))];
}

function sheetView(sheet) {
  return [
    sheet.warnings.map((text) => note(`Warning: ${text}.`)),
    sheet.rows.length
      ? h("div", { class: "bill" }, table("Bill", columnsOf(sheet), [...sheet.rows, sheet.total]))
      : h("p", null, "No usage is recorded for that period."),
    sheet.rows_left_out > 0 &&
      h("p", null, `The total and the CSV include ${count(sheet.rows_left_out, "more row")}.`),
  ];
}

export class BillView {
  title = "Bill";
  #periods = periods(new Date());
  #choices;

  constructor(query, redraw) {
    this.redraw = redraw;
    const [thisMonth] = this.#periods.keys();
    this.#choices = {
      period: this.#periods.has(query.get("period")) ? query.get("period") : thisMonth,
      by: query.get("by") || "tenant",
      then: query.get("then") ?? "",
    };
    this.#ask();
  }

  #question() {
    const { period, by, then } = this.#choices;
    const keys = new Set([by, then].filter(Boolean));
    return new URLSearchParams({ by: [...keys].join(","), ...this.#periods.get(period) });
  }

  #ask() {
    this.feed?.stop();
    this.feed = new Feed(`usage.json?${this.#question()}`, pauseMs, this.redraw);
  }

  #menu(label, name, values) {
    const onchange = (event) => {
      this.#choices[name] = event.target.value;
      history.replaceState(null, "", `#bill?${new URLSearchParams(this.#choices)}`);
      this.#ask();
      this.redraw();
    };
    const chosen = this.#choices[name];
    const options = [...new Set([...values, chosen])].map((value) =>
      h("option", { value, selected: value === chosen }, printable(value) || "nothing"),
    );
    return h(
      "span",
      null,
      h("label", { for: name }, label),
      h("select", { id: name, onchange }, options),
    );
  }

  draw() {
    const { value: sheet, receivedAt } = this.feed;
    const complaint = this.feed.complaint();
    const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
    return [
      h("h1", null, "Bill"),
      h(
        "div",
        { key: "controls", class: "controls" },
        this.#menu("Period", "period", this.#periods.keys()),
        this.#menu("Group by", "by", KEYS),
        this.#menu("Then by", "then", ["", ...KEYS]),
        sheet && h("a", { href: `usage.csv?${this.#question()}`, download: true }, "Download CSV"),
      ),
      complaint && note(complaint),
      sheet ? sheetView(sheet) : !complaint && h("p", null, "Adding up…"),
      sheet &&
        h(
          "p",
          null,
          h(
            "small",
            null,
            `Added up at ${receivedAt.toLocaleTimeString()}. Months are in the time zone ${zone}.`,
          ),
        ),
    ];
  }

  stop() {
    this.feed.stop();
  }
}
