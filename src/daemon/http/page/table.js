// Creates a table. The node searches, sorts and pages its rows, as the card's keys of the address say.

import { address, changingAddress } from "./address.js";
import { element } from "./dom.js";
import { whole } from "./units.js";

/** Creates a heading. Its button sorts in the column's usual order, then in the other, and then worst first again. */
function heading(id, { title, sort, isNumber }) {
  const attributes = { scope: "col", class: isNumber && "number" };
  if (!sort) return element("th", attributes, title);
  const order = address().get(`${id}.sort`) === sort ? (address().get(`${id}.order`) ?? "ascending") : null;
  const cycle = [null, ...(isNumber ? ["descending", "ascending"] : ["ascending", "descending"]), null];
  const next = cycle[cycle.indexOf(order) + 1];
  const changes = { [`${id}.sort`]: next && sort, [`${id}.order`]: next, [`${id}.skip`]: null };
  return element("th", { ...attributes, "aria-sort": order }, element("button", changingAddress(changes), title));
}

function pager(id, { rows, matching, skip, page_size }) {
  const button = (label, to, isDisabled) =>
    element("button", { ...changingAddress({ [`${id}.skip`]: to || null }), "aria-disabled": isDisabled }, label);
  const end = skip + rows.length;
  return element(
    "div",
    { class: "pager", "data-key": "pager" },
    element("span", "quiet", `${whole(skip + 1)} to ${whole(end)} of ${whole(matching)}`),
    button("Previous", Math.max(0, skip - page_size), skip === 0),
    button("Next", end, end >= matching),
  );
}

/**
 * Returns the nodes of a table for the card `id`. `listing` is an array of rows, or one page of them from the node.
 * `key` returns what tells a row from the others, so that the row keeps its elements when it moves.
 */
export function table(id, columns, listing, { key, empty = "None." } = {}) {
  const rows = Array.isArray(listing) ? listing : listing.rows;
  if (rows.length === 0) {
    return element("p", "quiet", listing.total > 0 ? `No match among ${whole(listing.total)}.` : empty);
  }
  const cell = (row, { title, cell, isNumber }) =>
    element("td", { class: isNumber && "number", "data-label": title }, cell(row));
  const line = (row) =>
    element(
      "tr",
      { "data-key": key?.(row) },
      columns.map((column) => cell(row, column)),
    );
  const headings = columns.map((column) => heading(id, column));
  return [
    element(
      "table",
      { "aria-labelledby": `${id}-title` },
      element("thead", "", element("tr", "", headings)),
      element("tbody", "", rows.map(line)),
    ),
    listing.matching > rows.length && pager(id, listing),
  ];
}
