// What is wrong, or about to be, in words.

/** A zone can start to turn keys away, or to forget them, from four fifths. */
const NEARLY_FULL = 0.75;
const WITHOUT_STORE = {
  deny: "requests get 503",
  allow: "requests pass without a limit",
  local: "this node counts alone",
};

/** @type {(text: string) => Trouble} */
const harm = (text) => ({ text, isHarm: true });
/** @type {(text: string) => Trouble} */
const warning = (text) => ({ text, isHarm: false });

/** When each counter was last seen to grow. @type {Map<string, {count: number, time: number}>} */
const counters = new Map();

/** @type {(name: string, count: number) => boolean} */
const isGrowing = (name, count) => {
  const last = counters.get(name) ?? { count, time: 0 };
  const time = count > last.count ? Date.now() : last.time;
  counters.set(name, { count, time });
  return Date.now() - time < 60_000;
};

/** @type {(zone: Zone) => Trouble[]} */
const troubleWithRoom = ({ name, keys, rejected_for, on_full, bans, overrides, report }) => {
  const share = keys.live / keys.capacity, refuses = on_full === "refuse", found = [];
  if (isGrowing(`${name}/keys`, rejected_for.no_room + keys.forgotten)) {
    found.push(harm(`is full, and ${refuses ? "turns new keys away with 503" : "forgets what callers have spent"}. Give it more memory.`));
  } else if (share >= NEARLY_FULL) {
    found.push(warning(`is ${percent(share)} full. From about 80% it ${refuses ? "turns new keys away" : "forgets keys"}. Give it more memory.`));
  }
  if (isGrowing(`${name}/bans`, bans?.no_room ?? 0)) found.push(harm("has no room for more bans."));
  if (isGrowing(`${name}/report`, report?.no_room ?? 0)) found.push(harm("leaves keys out of its usage report."));
  if (overrides && overrides.used_bytes >= NEARLY_FULL * overrides.capacity_bytes) {
    found.push(warning(`has used ${percent(overrides.used_bytes / overrides.capacity_bytes)} of its room for overrides.`));
  }
  return found;
};

/** @type {(file: StateFile) => boolean} */
const isFailing = (file) => file.failures > 0 && Date.now() - new Date(file.saved_at ?? 0).getTime() > 15_000;

/** @type {(store: Store) => string} */
const countsApart = (store) => `is also in use in the store "${store.name}" under another limit_id_secret, so those nodes count apart from this one.`;

/** @type {(zone: Zone, figures: Figures) => Trouble[]} */
const troubleOf = (zone, { stores, state_files }) => [
  ...stores.filter((store) => store.name === zone.store && !store.up)
    .map((store) => harm(`Its store "${store.name}" is down${zone.enforced ? `, so ${WITHOUT_STORE[store.on_error]}` : ""}.`)),
  ...stores.filter((store) => store.name === zone.store && store.other_secret.includes(zone.name)).map((store) => warning(`It ${countsApart(store)}`)),
  ...troubleWithRoom(zone).map((it) => ({ ...it, text: `It ${it.text}` })),
  ...state_files.some((file) => file.name.split("/")[0] === zone.name && isFailing(file)) ? [harm("Its state file cannot be saved.")] : [],
  ...zone.enforced || zone.dry_run ? [] : [warning("No location applies this zone, so it limits nothing.")],
];

/** @type {(figures: Figures) => Trouble[]} */
const allTrouble = ({ zones, stores, state_files, idempotency, tokens }) => [
  ...stores.filter((store) => !store.up).map((store) => {
    const names = zones.filter((zone) => zone.store === store.name && zone.enforced).map((zone) => zone.name).join(", ");
    return harm(`The store "${store.name}" is down${names && `, so ${WITHOUT_STORE[store.on_error]} in ${names}`}.`);
  }),
  ...stores.flatMap((store) => store.other_secret.map((zone) => warning(`The zone ${zone} ${countsApart(store)}`))),
  ...zones.flatMap((zone) => troubleWithRoom(zone).map((it) => ({ ...it, text: `The zone ${zone.name} ${it.text}` }))),
  ...(tokens?.key_sets ?? []).filter((set) => set.failing || set.keys === 0).map((set) =>
    set.keys === 0 ? harm(`No keys have come from ${set.url}, so its tokens do not verify.`) : warning(`${set.url} gives no keys now. The last ones stay.`)),
  ...[...new Set(state_files.flatMap((file) => file.fault ?? []))].map(warning),
  ...state_files.filter(isFailing).map((file) => harm(`The state file of ${file.name} cannot be saved. The error log says why.`)),
  ...idempotency.filter((zone) => zone.used_bytes > NEARLY_FULL * zone.capacity_bytes)
    .map((zone) => warning(`The idempotency zone ${zone.name} is ${percent(zone.used_bytes / zone.capacity_bytes)} full.`)),
];

/** @type {(list: HTMLElement, troubles: Trouble[]) => void} */
const drawTrouble = (list, troubles) => {
  if (list.textContent === troubles.map((it) => it.text).join("")) return;
  list.replaceChildren(...troubles.map((it) => element("li", it.isHarm ? "bad" : "trial", it.text)));
};
