// The form that chooses a topic's records. Its fields are kept in the address, under `records.`.

import { address, link } from "./address.js";
import { element } from "./dom.js";

const PREFIX = "records.";
/** The starts that need a value, with its label and an example. */
const PLACES = new Map([
  ["offset", { label: "Offset", example: "1500" }],
  ["time", { label: "Time (UTC)", example: "1h or 2026-01-31 09:00" }],
]);
/** The attributes that keep a browser from correcting what is typed, or offering it to the next user. */
const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

const chosen = (name) => address().get(PREFIX + name);

/** Returns the query for the records that the address describes. */
export const recordQuery = () => ({
  ...Object.fromEntries(["from", "at", "partitions", "cursor", "limit"].map((name) => [name, chosen(name)])),
  [chosen("key_format") === "base64" ? "key_base64" : "key"]: chosen("key"),
});

/** Returns the `href` of this view with other records. With `keepsOthers`, the keys not in `choices` stay. */
export function recordsLink(choices, keepsOthers = false) {
  const kept = [...address()].filter(([key]) => keepsOthers || !key.startsWith(PREFIX));
  const given = Object.entries(choices).filter(([, value]) => value !== "");
  return link(Object.fromEntries([...kept, ...given.map(([name, value]) => [PREFIX + name, value])]));
}

function select(name, options) {
  const choices = Object.entries(options).map(([value, text]) => element("option", { value }, text));
  return element("select", { name, id: `records-${name}` }, choices);
}

const input = (name, placeholder) => element("input", { name, id: `records-${name}`, placeholder, ...VERBATIM });

const labelled = (text, control) => element("div", "", element("label", { for: control.id }, text), control);

/** Returns the form, and a function that fills it in from the address. `onSubmit` gets the `href` of its records. */
export function recordForm(onSubmit) {
  const from = select("from", { newest: "Newest", oldest: "Oldest", offset: "An offset", time: "A time" });
  const at = input("at");
  const controls = [
    labelled("Start at", from),
    labelled("", at),
    labelled("Partitions", input("partitions", "3, 0-5 or all")),
    labelled("Key", input("key", "any")),
    labelled("Key is", select("key_format", { "": "Text", base64: "Base64" })),
  ];
  const form = element("form", { "aria-label": "Choose records" }, controls, element("button", "action", "Show"));

  function showPlace() {
    const place = PLACES.get(from.value);
    at.parentElement.hidden = at.disabled = place === undefined;
    at.previousElementSibling.textContent = place?.label ?? "";
    at.placeholder = place?.example ?? "";
  }
  from.onchange = showPlace;
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit(recordsLink(Object.fromEntries(new FormData(form))));
  };
  function fillIn() {
    for (const control of form.querySelectorAll("[name]")) {
      control.value = chosen(control.name) ?? control.options?.[0].value ?? "";
    }
    showPlace();
  }
  return { form, fillIn };
}
