// Where one customer stands in every zone.

const keyField = /** @type {HTMLInputElement} */ (byId("key"));
const MOST_VALUES = 4;
const OLD_ANSWER = 30_000;
/** @type {Record<string, string>} */
const READINGS = { user: "a user's name", credential: "a credential", address: "an address", text: "text" };

/** What is on the screen. @type {Found & {time: number, again: () => Promise<void>} | null} */
let answer = null;
/** Tells the latest question from those whose answers are still to come. */
let questions = 0;

/** @type {(key: Named) => Zone | undefined} */
const zoneOf = (key) => latest?.zones.find((zone) => zone.name === key.zone);

/** @type {(key: Key) => string} */
const spending = (key) => {
  const limit = limitInWords(key.limit, key.unit);
  if (key.type === "concurrency") return ` has ${inUnit(key.spent, "requests")} in flight in ${key.zone} (${limit}).`;
  const left = key.remaining === null || key.ban && !key.ban.dry_run || key.limit === "blocked" ? "" : `, and has ${inUnit(key.remaining, key.unit)} left`;
  const spent = ` has spent ${key.spent ? inUnit(key.spent, key.unit) : "nothing"} in ${key.zone} (${limit})${left}.`;
  const held = key.held ? ` Running calls may use ${inUnit(key.held, key.unit)} more.` : "";
  return (key.clears_at ? `${spent} That counts ${until(key.clears_at)}.` : spent) + held;
};

/** @type {(it: {note: string} | null) => string} */
const noteOf = (it) => it?.note ? ` Note: ${visible(it.note)}` : "";

/** @type {(key: Key, all: Key[]) => [string, unknown][]} */
const remarks = ({ override, ban, ...key }, all) => {
  const zone = zoneOf(key), note = noteOf(override);
  const isRefused = zone?.most_refused.some((it) => it.id === key.id && it.refused > it.dry_run && it.seconds_ago < RECENT);
  const isAmbiguous = all.filter((other) => other.zone === key.zone).length > 1;
  return [
    ["bad", override?.limit === "blocked" && `Blocked in this zone ${until(override.ends_at)}.${note}`],
    ["muted", key.set_aside && `Its override of ${limitInWords(key.set_aside.limit, key.unit)} is back when that block ends.`],
    ["trial", override && override.limit !== "blocked" && `It has an override of ${limitInWords(override.limit, key.unit)}, ${until(override.ends_at)}.${note}`],
    ["bad", ban && `${ban.dry_run ? "Would be banned" : "Banned"} ${until(ban.ends_at)}.`],
    ["bad", key.limit === "blocked" ? false : key.remaining === 0 ? "Its limit is spent." : isRefused && key.spent > 0 && "This zone has just refused it."],
    [key.remaining === 0 ? "muted" : "good", key.credit > 0 && `Its limit includes a credit of ${inUnit(key.credit, key.unit)} for this window.`],
    ["trial", key.confirmed === false && "The application has not accepted this credential, so its requests count under their address. Look that up."],
    ["trial", zone?.shared_id && "All callers share this budget."],
    ["muted", zone && !zone.enforced && "This zone refuses nobody: it is a dry run, or no location applies it."],
    ["muted", isAmbiguous && `This reads what you typed as ${READINGS[key.read_as]}.`],
  ];
};

/** Those that refuse it come first. @type {(key: Key) => number} */
const weight = (key) => key.limit === "blocked" || key.ban || key.remaining === 0 ? 2 : Number(key.spent > 0 || key.override !== null);

/** @type {(found: Found) => [string, string][]} */
const gaps = ({ keys, unreachable, unsearched, token_error }) => {
  /** @type {[string, string | false | null][]} */
  const all = [
    ["bad", token_error && `This token does not verify (${spaced(token_error)}), so its requests do not count under its user. Look up the user's name, or the address.`],
    ["bad", unreachable.length > 0 && `Nothing is known for ${unreachable.join(", ")}, because the store does not answer.`],
    ["trial", keys.length > 0 && !keys.some((key) => key.seen || weight(key)) && "No zone that was searched has counted this lately. Check the spelling."],
    ["", keys.length + unreachable.length + unsearched.length === 0 && "No zone counts such a value."],
    ["trial unsearched", unsearched.length > 0 &&
      `Not searched: ${unsearched.map(({ zone, needs }) => `${zone} (needs ${needs.join(" and ")})`).join(", ")}. Add a value to search there.`],
  ];
  return all.flatMap(([style, text]) => text ? [[style, text]] : []);
};

/** A block misses a zone that is newer than it, or whose KEY joins several values. @type {(key: Key, keys: Key[]) => string} */
const blockingZones = ({ block }, keys) => [...new Set(keys.filter((key) => key.block?.label === block?.label).map((key) => key.zone))].join(", ");

function drawAnswer() {
  if (!answer) return;
  const { keys, again } = answer, buttons = (/** @type {Change[]} */ changes) => element("p", "row", ...latest?.write ? changes.map(actionButton) : []);
  const blocks = blocksFor(keys);
  const standings = keys.map((key) => Object.assign(element("div", "standing",
    element("p", "", element("strong", "label", whom(key)), spending(key)),
    ...remarks(key, keys).flatMap(([style, text]) => typeof text === "string" ? element("p", style, text) : []),
    buttons(changesFor(key))), { role: "group", ariaLabel: `In ${key.zone}` }));
  byId("answer").replaceChildren(
    Object.assign(element("p", ""), { id: "outcome" }),
    ...blocks.flatMap(({ key }) => key.block
      ? element("p", "bad", element("strong", "label", whom(key)), ` is blocked in ${blockingZones(key, keys)} ${until(key.block.ends_at)}.${noteOf(key.block)}`) : []),
    ...gaps(answer).map(([style, text]) => element("p", style, text)),
    Object.assign(buttons(blocks), { id: "caller" }),
    ...standings,
    element("p", "standing row", Object.assign(element("span", ""), { id: "answer-age", ariaLive: "off" }), button("link", "Look again", again),
      element("span", "muted", latest?.write ? "" : "Changing a key needs write=on.")));
  drawAnswerAge();
}

function drawAnswerAge() {
  if (!answer) return;
  const isOld = Date.now() - answer.time > OLD_ANSWER;
  const text = `This answer is ${age(answer.time)} old${isOld ? ", and may be out of date" : ""}.`;
  Object.assign(byId("answer-age"), { className: isOld ? "bad" : "muted", textContent: text });
}

/** @type {(style: string, text: string) => void} */
const showOutcome = (style, text) => {
  if (answer) Object.assign(byId("outcome"), { className: style, textContent: text });
  else byId("answer").prepend(element("p", style, text));
};

function clearAnswer() {
  answer = null;
  byId("answer").replaceChildren();
  return ++questions;
}

/** @type {(load: () => Promise<Found>) => Promise<void>} */
const lookUp = async (load) => {
  const question = clearAnswer();
  try {
    const found = await load();
    if (question !== questions) return;
    const again = () => lookUp(load).then(() => byId("answer").focus());
    answer = { ...found, keys: found.keys.toSorted((a, b) => weight(b) - weight(a)), time: Date.now(), again };
    drawAnswer();
  } catch (error) {
    if (question === questions) showOutcome("bad", reason(error));
  }
};

/** @type {(values: string[]) => () => Promise<Found>} */
const everywhere = (values) => () => call("lookup", { method: "POST", body: JSON.stringify({ values }) });

const valueFields = () => [...byId("lookup").querySelectorAll("input")];

/** @param {number} count */
function showValueFields(count) {
  valueFields().slice(count).forEach((field) => field.remove());
  while (valueFields().length < count) {
    const field = Object.assign(element("input", "wide"), { autocomplete: "off", spellcheck: false, placeholder: "Another value of the same caller" });
    byId("values").append(Object.assign(field, { ariaLabel: `Value ${valueFields().length + 1}` }));
    field.focus();
  }
  byId("add-value").hidden = count === MOST_VALUES;
}

/** For a key from a list. @param {Named} key */
async function choose(key) {
  const isShared = Boolean(zoneOf(key)?.shared_id);
  showValueFields(1);
  keyField.value = isShared ? "" : key.label;
  const alone = async () => ({ keys: [await call(pathOf({ ...key, label: key.id }))], unreachable: [], unsearched: [], token_error: null });
  await lookUp(isShared ? alone : everywhere([key.label]));
  byId("answer").focus();
  byId("lookup").scrollIntoView({ block: "nearest" });
}

byId("add-value").onclick = () => showValueFields(valueFields().length + 1);
byId("lookup").oninput = clearAnswer;
byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  lookUp(everywhere(valueFields().map((field) => field.value.trim()).filter(Boolean)));
};
