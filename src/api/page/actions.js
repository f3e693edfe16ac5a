// What a support person can do. Each action is bound to the key that its button stands beside, as the answer showed it.

const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
const NOTE = { name: "note", label: "Note, for the log" };
const TTL = { name: "ttl", label: "For how long. Leave it empty for no end", hint: "30 minutes, 12 hours, 7 days" };
/** @type {Record<string, string>} */
const LIMIT_HINTS = { rate: "50r/s, or off", quota: "50000/month, 100/1h, or off", concurrency: "20, or off" };
const CHANGED_SINCE = 412;

/** @type {(key: Key) => string} */
const whom = (key) => zoneOf(key)?.shared_id ? "everyone" : nameOf(key);

/** @type {(key: Key) => Change[]} */
const changesFor = (key) => {
  const current = key.override?.limit, hasLimit = key.limit !== "off" && key.limit !== "blocked", isShared = Boolean(zoneOf(key)?.shared_id);
  const edited = current === "blocked" ? key.set_aside : key.override, end = edited?.ends_at;
  const hint = /^\d/.test(key.limit) ? `now ${key.limit}` : LIMIT_HINTS[key.type];
  const limit = { name: "limit", label: `Limit, in ${key.unit === "usd" ? "dollars" : spaced(key.unit)}`, hint, value: edited?.limit, isRequired: true };
  const burst = key.type === "rate" ? [{ name: "burst", label: "Burst; empty for the location's own", value: `${edited?.burst ?? ""}` }] : [];
  const example = key.unit === "usd" ? "$5" : "1,000";
  const amount = { name: "amount", label: `Amount in ${key.unit === "usd" ? "dollars" : spaced(key.unit)}, for the current window only`, hint: example, isRequired: true };
  const kept = [{ ...TTL, value: end ? `${Math.max(1, Math.ceil((Date.parse(end) - Date.now()) / 60_000))} minutes` : "" }, { ...NOTE, value: edited?.note }];
  const path = pathOf(key), override = `${path}/override`, credit = `${path}/credit`;
  /** @type {[boolean, Omit<Change, "key" | "where">][]} */
  const all = [
    [key.type !== "concurrency" && (key.spent > 0 || key.ban !== null),
      { verb: "Forgive", done: "is forgiven", method: "DELETE", path, fields: isShared ? [NOTE] : [] }],
    [key.type === "quota" && hasLimit, { verb: "Credit", done: "has more credit", method: "POST", path: credit, fields: [amount, NOTE] }],
    [key.credit > 0, { verb: "Take credit from", done: "has less credit", method: "POST", path: credit,
      fields: [{ ...amount, value: `${key.credit}` }, NOTE], body: (values) => ({ ...values, amount: `-${values.amount.replace(/^-/, "")}` }) }],
    [true, { verb: "Override", done: "has a new limit", method: "PUT", path: override, fields: [limit, ...burst, ...kept] }],
    [isShared && current !== "blocked",
      { verb: "Block", done: "is blocked", method: "PUT", path: override, fields: [TTL, NOTE], body: (values) => ({ ...values, limit: "blocked" }) }],
    [current === "blocked", { verb: "Unblock", done: "is no longer blocked", method: "DELETE", path: override, fields: [] }],
    [current !== "blocked" && current !== undefined,
      { verb: "End the override of", done: "has the usual limit again", method: "DELETE", path: override, fields: [] }],
  ];
  return all.filter(([applies]) => applies).map(([, change]) => ({ ...change, key, where: `in ${key.zone}` }));
};

/** One for each caller that the answer has found. @type {(keys: Key[]) => Change[]} */
const blocksFor = (keys) => {
  /** @type {(some: Key[], test: (key: Key) => unknown) => Key[]} */
  const preferring = (some, test) => some.some(test) ? some.filter(test) : some;
  const counted = preferring(keys.filter((key) => !zoneOf(key)?.shared_id), (key) => key.seen || key.block);
  // Values that a KEY joins are blocked through any one of them.
  const callers = preferring(counted, (key) => key.read_as !== "text" || key.block);
  const byLabel = new Map(callers.map((key) => [key.block?.label ?? key.label, key])), etag = keys.map((key) => key.etag).join(", ");
  return [...byLabel].map(([label, found]) => {
    const key = { ...found, label, etag }, shared = { key, path: `blocks/${inUrl(key)}`, where: "in every zone" };
    return key.block ? { ...shared, verb: "Unblock", done: "is no longer blocked", method: "DELETE", fields: [] }
      : { ...shared, verb: "Block", done: "is blocked", method: "PUT", fields: [TTL, NOTE] };
  });
};

/** `crypto.randomUUID` is missing on plain HTTP. */
const newAttempt = () => [...crypto.getRandomValues(new Uint32Array(4))].join("-");

/** Sent again with the same `attempt`, it is still made only once. @type {(change: Change, values: Record<string, string>, attempt: string) => Promise<void>} */
const make = async ({ key, method, path, done, where, body = (values) => values }, values, attempt) => {
  const headers = { "Content-Type": "application/json", "If-Match": key.etag, "Idempotency-Key": attempt };
  let outcome;
  try {
    /** @type {{ warning: string | null, unsearched?: Found["unsearched"] }} */
    const { warning, unsearched = [] } = await call(path, { method, headers, body: JSON.stringify(body(values)) });
    const but = method === "PUT" && unsearched.length > 0 ? `, but perhaps not in ${unsearched.map(({ zone }) => zone).join(", ")}` : "";
    outcome = [warning || but ? "trial" : "good", `${whom(key)} ${done} ${where}${but}. ${warning ?? ""}`];
  } catch (error) {
    if (!(error instanceof Error && error.cause === CHANGED_SINCE)) throw error;
    outcome = ["bad", `Nothing was done, because ${whom(key)} has been changed since you looked. This is how it stands now.`];
  }
  dialog.close();
  listsDueAt = 0;
  await answer?.again();
  showOutcome(outcome[0], outcome[1]);
};

/** @type {(change: Change) => void} */
const ask = (change) => {
  const form = /** @type {HTMLFormElement} */ (byId("change")), confirm = /** @type {HTMLButtonElement} */ (byId("confirm")), attempt = newAttempt();
  const input = (/** @type {Field} */ { name, hint = "", value = "", isRequired = false }) =>
    Object.assign(element("input", ""), { name, placeholder: hint, value, required: isRequired, autocomplete: "off" });
  byId("question").replaceChildren(`${change.verb} `, element("span", "label", whom(change.key)), ` ${change.where}`);
  byId("fields").replaceChildren(...change.fields.map((field) => element("label", "", field.label, input(field))));
  setText(confirm, change.verb.replace(/ from$/, " back"));
  setText(byId("refusal"), "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    const values = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, `${value}`.trim()]).filter(([, value]) => value));
    await make(change, values, attempt).catch((error) => setText(byId("refusal"), failure(error)));
    confirm.disabled = false;
  };
  byId("cancel").onclick = () => dialog.close();
  dialog.showModal();
};

/** @type {(error: unknown) => string} */
const failure = (error) => error instanceof Error && Number(error.cause) < 500 ? reason(error)
  : `${reason(error)} It is safe to press the button again: the change is made only once.`;

/** @type {(change: Change) => HTMLElement} */
const actionButton = (change) => {
  const { verb, key, where, fields, path } = change, attempt = newAttempt();
  const sentence = `${verb} ${whom(key)} ${where}`, text = path.startsWith("blocks/") ? sentence : `${verb} ${whom(key)}`;
  const act = () => fields.length ? ask(change) : make(change, {}, attempt).catch((error) => showOutcome("bad", failure(error)));
  return Object.assign(button(verb.split(" ")[0].toLowerCase(), fields.length ? `${text}…` : text, act), { ariaLabel: sentence });
};
