// Numbers and times as text.

/** @type {(step: number, units: string[]) => (value: number | null | undefined) => string} */
const scaled = (step, units) => (value) => {
  if (value === undefined || value === null) return "–";
  let index = 0;
  for (; value >= step - 0.5 && index < units.length - 1; index++) value /= step;
  return (value >= 100 ? Math.round(value) : Number(value.toPrecision(3))) + units[index];
};

const SIZE_UNITS = [" B", " KiB", " MiB", " GiB", " TiB", " PiB"];

export const count = scaled(1000, ["", " k", " M", " G", " T"]);
export const bandwidth = scaled(1000, [" B/s", " kB/s", " MB/s", " GB/s", " TB/s"]);
export const size = scaled(1024, SIZE_UNITS);
export const duration = scaled(1000, [" ns", " µs", " ms", " s"]);
/** @param {number} share */
export const percent = (share) => `${Math.round(100 * share)}%`;

/**
 * Without rounding, in a form that the API takes.
 * @param {number} bytes
 */
export function exactSize(bytes) {
  const power = SIZE_UNITS.findLastIndex((_, index) => bytes % 1024 ** index === 0);
  return bytes && power > 0 ? bytes / 1024 ** power + SIZE_UNITS[power] : String(bytes);
}

/** @type {(number: number, noun: string) => string} */
export const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/**
 * In the browser's time zone, with the date unless that is today's.
 * @param {string | number} time
 */
export function clock(time) {
  const date = new Date(time);
  const local = new Date(date.getTime() - date.getTimezoneOffset() * 60000).toISOString();
  const day = date.toDateString() === new Date().toDateString() ? "" : `${local.slice(0, 10)} `;
  return day + local.slice(11, 19);
}

/** @type {(values: number[]) => number} */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
