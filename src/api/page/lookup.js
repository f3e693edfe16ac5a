// Where one customer stands in every zone.

const keyField = /** @type {HTMLInputElement} */ (byId("key"));
const OLD_ANSWER = 30_000;
/** @type {Record<string, string>} */
const READINGS = { user: "a user's name", credential: "a credential", address: "an address", text: "text" };

/** What is on the screen. @type {{keys: Key[], unreachable: string[], time: number, again: () => void} | null} */
let answer = null;
/** Tells the latest question from those whose answers are still to come. */
let questions = 0;

/** @type {(key: Named) => Zone | undefined} */
const zoneOf = (key) => latest?.zones.find((zone) => zone.name === key.zone);

/** @type {(key: Key) => string} */
const spending = (key) => {
  const limit = limitInWords(key.limit, key.unit);
  if (key.type === "concurrency") return ` has ${inUnit(key.spent, "requests")} in flight in ${key.zone} (${limit}).`;
  const left = key.remaining === null ? "" : `, and has ${inUnit(key.remaining, key.unit)} left`;
  const spent = ` has spent ${key.spent ? inUnit(key.spent, key.unit) : "nothing"} in ${key.zone} (${limit})${left}.`;
  const held = key.held ? ` Running calls may use ${inUnit(key.held, key.unit)} more.` : "";
  return (key.clears_at ? `${spent} That counts ${until(key.clears_at)}.` : spent) + held;
};

/** @type {(key: Key, all: Key[]) => [string, unknown][]} */
const remarks = ({ override, ban, ...key }, all) => {
  const zone = zoneOf(key), note = override?.note ? ` Note: ${visible(override.note)}` : "";
  const isRefused = zone?.most_refused.some((it) => it.id === key.id && it.refused > it.dry_run && it.seconds_ago < RECENT);
  const isAmbiguous = all.filter((other) => other.zone === key.zone).length > 1;
  return [
    ["bad", override?.limit === "blocked" && `Blocked ${until(override.ends_at)}.${note}`],
    ["trial", override && override.limit !== "blocked" && `This limit is an override, ${until(override.ends_at)}.${note}`],
    ["bad", ban && `${ban.dry_run ? "Would be banned" : "Banned"} ${until(ban.ends_at)}.`],
    ["bad", key.remaining === 0 ? "Its limit is spent." : isRefused && key.spent > 0 && "This zone has just refused it."],
    [key.remaining === 0 ? "muted" : "good", key.credit > 0 && `Its limit includes a credit of ${inUnit(key.credit, key.unit)} for this window.`],
    ["trial", key.confirmed === false && "The application has not accepted this credential, so its requests count under their address. Look that up."],
    ["trial", zone?.shared_id && "All callers share this budget."],
    ["muted", zone && !zone.enforced && "This zone refuses nobody: it is a dry run, or no location applies it."],
    ["muted", isAmbiguous && `This reads what you typed as ${READINGS[key.read_as]}.`],
  ];
};

/** Those that refuse it come first. @type {(key: Key) => number} */
const weight = (key) => key.override?.limit === "blocked" || key.ban || key.remaining === 0 ? 2 : Number(key.spent > 0 || key.override !== null);

function drawAnswer() {
  if (!answer) return;
  const { keys, unreachable, again } = answer;
  const standings = keys.map((key) => Object.assign(element("div", "standing",
    element("p", "", element("strong", "label", whom(key)), spending(key)),
    ...remarks(key, keys).flatMap(([style, text]) => typeof text === "string" ? element("p", style, text) : []),
    element("p", "row", ...latest?.write ? actionButtons(key) : [])), { role: "group", ariaLabel: `In ${key.zone}` }));
  byId("answer").replaceChildren(
    Object.assign(element("p", ""), { id: "outcome" }),
    ...unreachable.map((zone) => element("p", "bad", `Nothing is known for ${zone}, because its store does not answer.`)),
    ...keys.length && !keys.some(weight) ? [element("p", "trial", "No zone has counted this lately. Check the spelling.")] : [],
    ...keys.length + unreachable.length ? standings : [element("p", "", "No zone counts such a value.")],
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
  else byId("answer").replaceChildren(element("p", style, text));
};

/** @type {(changed: Key, text: string) => void} */
const showChange = (changed, text) => {
  if (answer) answer.keys = answer.keys.map((key) => key.zone === changed.zone && key.id === changed.id ? changed : key);
  drawAnswer();
  showOutcome("good", text);
  byId("answer").focus();
};

function clearAnswer() {
  answer = null;
  byId("answer").replaceChildren();
  return ++questions;
}

/** @type {(load: () => Promise<{keys: Key[], unreachable: string[]}>) => Promise<void>} */
const lookUp = async (load) => {
  const question = clearAnswer();
  try {
    const { keys, unreachable } = await load();
    if (question !== questions) return;
    const again = () => lookUp(load).then(() => byId("answer").focus());
    answer = { keys: keys.toSorted((a, b) => weight(b) - weight(a)), unreachable, time: Date.now(), again };
    drawAnswer();
  } catch (error) {
    if (question === questions) showOutcome("bad", reason(error));
  }
};

/** For a key from a list. @param {Named} key */
async function choose(key) {
  const isShared = Boolean(zoneOf(key)?.shared_id);
  keyField.value = isShared ? "" : key.label;
  const alone = async () => ({ keys: [await call(pathOf({ ...key, label: key.id }))], unreachable: [] });
  await lookUp(isShared ? alone : () => call("lookup", { method: "POST", body: key.label }));
  byId("answer").focus();
  byId("lookup").scrollIntoView({ block: "nearest" });
}

keyField.oninput = clearAnswer;
byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  const body = keyField.value;
  lookUp(() => call("lookup", { method: "POST", body }));
};
