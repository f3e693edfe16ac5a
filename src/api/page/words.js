// Numbers, times and names as a person reads them.

const whole = new Intl.NumberFormat("en").format;
const brief = new Intl.NumberFormat("en", { notation: "compact" }).format;
const cents = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumFractionDigits: 6 }).format;
const dateFormat = new Intl.DateTimeFormat(undefined,
  { year: "numeric", month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short" });

/** @type {Record<string, string>} */
const TIME_UNITS = { ms: "millisecond", s: "second", m: "minute", h: "hour", d: "day", w: "week" };
const LONGEST_NAME = 80;
/** What has no shape, turns the text around, or passes for a plain space; and spaces that would collapse. */
const UNSEEN = /[\p{C}\p{Default_Ignorable_Code_Point}\u2800]|(?! )\p{Z}|(?<=^|^user:| ) | $/gu;

/** Rounded down, so that 100% means all. @type {(share: number) => string} */
const percent = (share) => `${whole(Math.floor(share * 1000 + 1e-9) / 10)}%`;

/** @type {(name: string) => string} */
const spaced = (name) => name.replaceAll("_", " ");

/** @type {(amount: number, unit: string) => string} */
const inUnit = (amount, unit) => unit === "usd" ? cents(amount).replace(/\.00$/, "")
  : `${whole(amount)} ${spaced(amount === 1 ? unit.replace(/s$/, "") : unit)}`;

/** From the configuration's spelling, such as 20/month, 5r/s or 3/15m. @type {(limit: string, unit: string) => string} */
const limitInWords = (limit, unit) => {
  const [, amount, count, period] = /^([\d.]+)r?(?:\/(\d*)([a-z]+))?$/.exec(limit) ?? [];
  if (!amount) return limit === "off" ? "no limit" : /\$\D/.test(limit) ? "by plan" : limit;
  const name = TIME_UNITS[period] ?? period;
  const each = !period ? "at once" : Number(count) > 1 ? `per ${count} ${name}s` : `per ${name}`;
  return `${inUnit(Number(amount), unit)} ${each}`;
};

/** @type {(named: Counts) => string} */
const counts = (named) =>
  Object.entries(named).filter(([, count]) => count > 0).map(([name, count]) => `${whole(count)} ${spaced(name)}`).join(" · ") || "none yet";

/** @param {number} seconds */
function span(seconds) {
  /** @type {[string, number][]} */
  const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["second", 1];
  return new Intl.NumberFormat("en", { style: "unit", unit, unitDisplay: "long" }).format(Math.round(seconds / length));
}

/** @type {(seconds: number) => string} */
const waitTime = (seconds) => seconds < 1 ? `${Math.round(seconds * 1000)} ms` : seconds < 10 ? `${Number(seconds.toFixed(1))} s` : span(seconds);

/** @type {(time: number) => string} */
const age = (time) => span((Date.now() - time) / 1000);

/** @type {(date: string) => string} */
const dated = (date) => dateFormat.format(new Date(date));

/** A date never goes out of date, as a countdown would. @type {(date: string | null) => string} */
const until = (date) => date ? `until ${dated(date)}` : "with no end";

/** So that no text can pass for another. @type {(text: string) => string} */
const visible = (text) => text.replace(UNSEEN, (found) => `‹U+${found.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}›`);

/** Two long names may start alike, so the id follows. @type {(key: {label: string, id: string, label_start?: string | null}) => string} */
const nameOf = ({ label, id, label_start }) => {
  const characters = [...label_start ?? label];
  if (!label_start && characters.length <= LONGEST_NAME) return visible(label);
  return `${visible(characters.slice(0, LONGEST_NAME).join(""))}… (${id})`;
};
