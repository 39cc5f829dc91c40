// Provides polling, units and elements to the page's other scripts. Text always becomes text nodes, never markup.

const TIMEOUT_MS = 20000;
const troubles = new Map();

export const find = (selector) => document.querySelector(selector);

export function element(name, className, ...children) {
  const made = document.createElement(name);
  made.className = className;
  made.append(...children);
  return made;
}

export const tag = (className, text) => element("span", `tag ${className}`, text);

/** Fetches `path` repeatedly while the page is visible, and passes each JSON response to `show`. */
export async function poll(path, pauseMs, show) {
  for (;;) {
    if (!document.hidden) {
      try {
        // Build the URL without credentials, because `fetch` refuses a URL that has a password in it.
        const url = new URL(path, location.origin + location.pathname);
        const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
        if (!response.ok) throw new Error(await response.text());
        show(await response.json());
        troubles.delete(path);
      } catch (error) {
        troubles.set(path, error.message);
      }
      find("#trouble").hidden = troubles.size === 0;
      find("#trouble").textContent = `Out of date, since the node does not answer: ${[...troubles.values()][0]}`;
    }
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}

const rounded = (value) => String(Number(value.toPrecision(3)));

/** Returns a function that formats a value in the largest unit not above it. Each unit is a size and a suffix. */
const inUnits =
  (...units) =>
  (value) => {
    if (value === null) return "–";
    const [size, suffix] = units.findLast(([size]) => value >= size) ?? units[0];
    return rounded(value / size) + suffix;
  };

export const bytes = inUnits([1, " B"], [1e3, " KB"], [1e6, " MB"], [1e9, " GB"], [1e12, " TB"]);
export const amount = inUnits([1, ""], [1e3, "k"], [1e6, "M"], [1e9, "G"]);
export const micros = inUnits([1, " µs"], [1e3, " ms"], [1e6, " s"]);
export const seconds = inUnits([1, " s"], [60, " min"], [3600, " h"], [86400, " d"]);
export const whole = (value) => value?.toLocaleString("en") ?? "–";
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
