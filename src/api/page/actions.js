// What a support person can do to a key. Each action is bound to the key that its button stands beside.

const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
const NOTE = { name: "note", label: "Note, for the log" };
const TTL = { name: "ttl", label: "For how long. Leave it empty for no end", hint: "30m, 12h, 7d" };
/** @type {Record<string, string>} */
const LIMIT_HINTS = { rate: "50r/s, or off", quota: "50000/month, 100/1h, or off", concurrency: "20, or off" };

/** @type {(key: Key) => string} */
const whom = (key) => zoneOf(key)?.shared_id ? "everyone" : nameOf(key);

/** @type {(key: Key) => Change[]} */
const changesFor = (key) => {
  const current = key.override?.limit, hasLimit = current !== "off" && current !== "blocked";
  const limit = { name: "limit", label: "Limit", hint: key.limit.includes("/") ? `now ${key.limit}` : LIMIT_HINTS[key.type], value: hasLimit ? current : "", isRequired: true };
  const burst = key.type === "rate" ? [{ name: "burst", label: "Burst; empty for the location's own", value: `${key.override?.burst ?? ""}` }] : [];
  const amount = { name: "amount", label: `Amount in ${spaced(key.unit)}, for the current window only`, isRequired: true };
  const edited = current === "blocked" ? null : key.override, end = edited?.ends_at;
  const kept = [{ ...TTL, value: end ? `${Math.max(1, Math.ceil((new Date(end).getTime() - Date.now()) / 60_000))}m` : "" }, { ...NOTE, value: edited?.note }];
  const blockFor = edited ? { ...TTL, label: `This replaces its override of ${current}. ${TTL.label}` } : TTL;
  const isReported = Boolean(zoneOf(key)?.report), forgiveNote = { ...NOTE, label: `This clears its count in the usage report too. ${NOTE.label}` };
  /** @type {[boolean, Change][]} */
  const all = [
    [key.type !== "concurrency" && (key.spent > 0 || key.ban !== null),
      { verb: "Forgive", done: "is forgiven", method: "DELETE", route: "", fields: isReported ? [forgiveNote] : whom(key) === "everyone" ? [NOTE] : [] }],
    [key.type === "quota" && hasLimit, { verb: "Credit", done: "has more credit", method: "POST", route: "/credit", fields: [amount, NOTE] }],
    [true, { verb: "Override", done: "has a new limit", method: "PUT", route: "/override", fields: [limit, ...burst, ...kept] }],
    [current !== "blocked",
      { verb: "Block", done: "is blocked", method: "PUT", route: "/override", fields: [blockFor, NOTE], fixed: { limit: "blocked" } }],
    [current !== undefined,
      { verb: current === "blocked" ? "Unblock" : "End the override of", done: "has the usual limit again", method: "DELETE", route: "/override", fields: [] }],
  ];
  return all.filter(([applies]) => applies).map(([, change]) => change);
};

/** @type {(key: Key, change: Change, values: object) => Promise<void>} */
const make = async (key, change, values) => {
  const options = { method: change.method, headers: { "Content-Type": "application/json" }, body: JSON.stringify({ ...values, ...change.fixed }) };
  /** @type {Key} */
  const changed = await call(pathOf(key) + change.route, options);
  dialog.close();
  listsDueAt = 0;
  showChange({ ...key, ...changed, read_as: key.read_as, confirmed: key.confirmed }, `${whom(key)} ${change.done} in ${key.zone}. ${changed.warning ?? ""}`);
};

/** @type {(key: Key, change: Change) => void} */
const ask = (key, change) => {
  const form = /** @type {HTMLFormElement} */ (byId("change")), confirm = /** @type {HTMLButtonElement} */ (byId("confirm"));
  const input = (/** @type {Field} */ { name, hint = "", value = "", isRequired = false }) =>
    Object.assign(element("input", ""), { name, placeholder: hint, value, required: isRequired, autocomplete: "off" });
  byId("question").replaceChildren(`${change.verb} `, element("span", "label", whom(key)), ` in ${key.zone}`);
  byId("fields").replaceChildren(...change.fields.map((field) => element("label", "", field.label, input(field))));
  setText(confirm, change.verb);
  setText(byId("refusal"), "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    const values = Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));
    await make(key, change, values).catch((error) => setText(byId("refusal"), reason(error)));
    confirm.disabled = false;
  };
  byId("cancel").onclick = () => dialog.close();
  dialog.showModal();
};

/** @type {(key: Key) => HTMLElement[]} */
const actionButtons = (key) => changesFor(key).map((change) => {
  const text = `${change.verb} ${whom(key)}`, hasQuestions = change.fields.length > 0;
  const act = () => hasQuestions ? ask(key, change) : make(key, change, {}).catch((error) => showOutcome("bad", reason(error)));
  return Object.assign(button(change.verb.split(" ")[0].toLowerCase(), hasQuestions ? `${text}…` : text, act), { ariaLabel: `${text} in ${key.zone}` });
});
