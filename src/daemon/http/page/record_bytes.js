// Turns a record's bytes into text for people. An excerpt from the node has `bytes`, which is a string or `{base64}`.

/** JSON that is nested more deeply is indented no further, so that its layout stays in proportion to its size. */
const MAX_INDENTS = 16;
const PREVIEW_CHARACTERS = 200;
/** Characters that are invisible or change the direction of text. Tabs and line feeds are kept. */
const HIDDEN = /[^\P{Cc}\t\n]|[\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/gu;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;

const hex = (character, digits) => character.charCodeAt(0).toString(16).padStart(digits, "0");
const printable = (text) => text.replace(HIDDEN, (character) => `\\u${hex(character, 4)}`);

export const isText = (excerpt) => typeof excerpt.bytes === "string";

/** Returns the excerpt as text. Of bytes that are not UTF-8, only printable ASCII is shown as it is. */
export const asText = (excerpt) =>
  isText(excerpt)
    ? printable(excerpt.bytes)
    : atob(excerpt.bytes.base64).replace(/[^ -[\]-~]/g, (byte) => `\\x${hex(byte, 2)}`);

/** Returns the start of the excerpt, on one line. */
export function preview(excerpt) {
  const characters = [...asText(excerpt).slice(0, 2 * PREVIEW_CHARACTERS + 1)];
  const start = characters.slice(0, PREVIEW_CHARACTERS).join("").replace(/\s+/g, " ");
  return characters.length > PREVIEW_CHARACTERS ? `${start}…` : start;
}

function isJson(text) {
  try {
    return typeof JSON.parse(text) === "object";
  } catch {
    return false;
  }
}

/**
 * Returns the excerpt laid out as JSON, or null if it is no JSON. Only the space between its tokens changes. Printing
 * the parsed value would round large numbers, reorder keys and drop repeated ones.
 */
export function asJson(excerpt) {
  if (!isText(excerpt) || excerpt.is_cut || !isJson(excerpt.bytes)) return null;
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENTS))}`;
  const layOut = (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (token === "{" || token === "[" || token === ",") return token + newLine();
    if (token === "}" || token === "]") return newLine() + token;
    if (token === ":") return ": ";
    return token.startsWith('"') ? token : token.replace(/\s/g, "");
  };
  return printable(excerpt.bytes.match(JSON_TOKEN).map(layOut).join(""));
}
