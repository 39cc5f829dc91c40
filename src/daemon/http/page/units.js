// Formats numbers for people, in the units of the command line. An unknown value is shown as a dash.

const UNKNOWN = "–";

/** Rounds to three significant digits, but never drops a digit before the point. */
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));

/** Returns a function that formats a value in the largest unit that it reaches. */
const inUnits =
  (...units) =>
  (value) => {
    if (value === null || value === undefined) return UNKNOWN;
    const [size, suffix] = units.findLast(([size, , from = size]) => value >= from) ?? units[0];
    return rounded(value / size) + suffix;
  };

export const bytes = inUnits([1, " B"], [2 ** 10, " KiB"], [2 ** 20, " MiB"], [2 ** 30, " GiB"], [2 ** 40, " TiB"]);
export const amount = inUnits([1, ""], [1e3, "k"], [1e6, "M"], [1e9, "G"]);
export const micros = inUnits([1, " µs"], [1e3, " ms"], [1e6, " s"]);
export const seconds = inUnits([1, " s"], [60, " minutes", 120], [3600, " hours", 7200], [86400, " days", 172800]);
export const whole = (value) => value?.toLocaleString("en") ?? UNKNOWN;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const timeOfDay = (date) => date.toLocaleTimeString("en", { hourCycle: "h23" });
