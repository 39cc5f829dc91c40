// Shows one record as a line that opens to its key, headers and value.

import { element, tag } from "./dom.js";
import { asJson, asText, isText, preview } from "./record_bytes.js";
import { bytes, counted, whole } from "./units.js";

const absent = (word) => element("i", "quiet", word);

/** Shows an excerpt by `show`, and tells null and empty bytes apart. */
function orAbsent(excerpt, show) {
  if (excerpt === null) return absent("null");
  return excerpt.size === 0 ? absent("empty") : show(excerpt);
}

const inline = (excerpt) => orAbsent(excerpt, () => element("code", "", asText(excerpt), excerpt.is_cut && "…"));
const brief = (excerpt) => orAbsent(excerpt, () => element("code", "", preview(excerpt)));

/** Returns the term and the description of a key or a value. */
function field(title, excerpt) {
  const json = excerpt && asJson(excerpt);
  const isBinary = excerpt !== null && !isText(excerpt);
  const facts = excerpt && [bytes(excerpt.size), json && "JSON", isBinary && "not text"].filter(Boolean).join(", ");
  const cut = excerpt?.is_cut && tag("warn", "cut short");
  return [
    element("dt", "", title, facts && element("span", "quiet", ` ${facts}`), cut),
    element(
      "dd",
      title.toLowerCase(),
      orAbsent(excerpt, () => element("pre", "", json ?? asText(excerpt))),
      isBinary && element("pre", "base64", element("span", "quiet", "base64 "), excerpt.bytes.base64),
    ),
  ];
}

function headers({ headers, header_count }) {
  const lines = headers.map(({ name, value }) => element("li", "", inline(name), " = ", inline(value)));
  const omitted = header_count - headers.length;
  return [
    element("dt", "", "Headers", omitted > 0 && tag("warn", `${counted(omitted, "header")} left out`)),
    element("dd", "headers", header_count === 0 ? absent("none") : element("ul", "", lines)),
  ];
}

/** Creates a record's element. `aloneHref` leads to the record by itself, and is null if it is shown so already. */
export function record(row, aloneHref) {
  const key = `${row.partition} ${row.offset} ${aloneHref === null}`;
  const first = whole(row.offset);
  const offsets = row.unreadable ? `offsets ${first} to ${whole(row.last_offset)}` : `offset ${first}`;
  const place = element("span", "place", `partition ${row.partition}, ${offsets}`);
  if (row.unreadable) {
    const text = `: not shown, since ${row.unreadable}. Read them with raudal consume.`;
    return element("p", { class: "record warn", "data-key": key }, place, text);
  }
  const isCut = [row.key, row.value, ...row.headers.map((header) => header.value)].some((part) => part?.is_cut);
  const more = isCut || row.header_count > row.headers.length ? "Show more of this record" : "Show this record alone";
  return element(
    "details",
    { class: "record", "data-key": key, open: aloneHref === null && "" },
    element(
      "summary",
      "",
      element("span", "quiet time", row.time),
      place,
      element("span", "key", brief(row.key)),
      element("span", "value", brief(row.value)),
    ),
    element("dl", "", field("Key", row.key), headers(row), field("Value", row.value)),
    aloneHref !== null && element("a", { href: aloneHref }, more),
  );
}
