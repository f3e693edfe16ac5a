// Stores, tokens, idempotency zones, confirmed credentials and state files.

/** @param {Figures} figures */
function drawHealth({ stores, idempotency, confirmed, state_files, tokens }) {
  /** @type {(name: string, kind: string, style: string, text: string, ...more: Node[]) => HTMLElement} */
  const card = (name, kind, style, text, ...more) => element("section", "card",
    element("div", "row", element("h3", "", name), element("span", `badge ${style}`, kind)), element("p", "muted", text), ...more);
  /** @type {(used: number, capacity: number) => HTMLElement} */
  const fill = (used, capacity) => drawFill(element("progress", ""), used, capacity);
  /** @type {(file: StateFile) => string} */
  const saved = (file) => (file.saved_at ? `up to date at ${new Date(file.saved_at).toLocaleTimeString()}` : file.fault ? "not kept" : "not saved yet") +
    (file.failures ? ` · ${whole(file.failures)} saves failed` : "");
  const all = [
    ...stores.map((store) => card(store.name, store.up ? "store up" : "store down", store.up ? "good" : "bad", `Calls: ${counts(store.calls)}`)),
    ...tokens ? [card("Tokens", "JWT", "muted", `Did not verify: ${counts(tokens.errors)}`)] : [],
    ...(tokens?.key_sets ?? []).map((set) => card(set.url, "keys", set.failing ? "bad" : "muted",
      set.fetched_at ? `${whole(set.keys)}, fetched ${age(Date.parse(set.fetched_at))} ago` : "not fetched yet")),
    ...idempotency.map((zone) => card(zone.name, "idempotency", "muted",
      counts({ records: zone.records, ...zone.requests }), fill(zone.used_bytes, zone.capacity_bytes))),
    ...confirmed.map(({ key, keys, rejections }) => card(key, rejections ? "accepted credentials" : "confirmed credentials", "muted",
      `${whole(keys.live)} of ${whole(keys.capacity)}`, fill(keys.live, keys.capacity),
      ...rejections ? [element("p", "muted", `Got 401 or 403: ${whole(rejections.counted)}. Held back for that: ${counts(rejections.requests)}`)] : [])),
    ...state_files.map((file) => card(file.name, "state file", isFailing(file) ? "bad" : "muted", saved(file))),
  ];
  byId("health-title").hidden = all.length === 0;
  byId("health").replaceChildren(...all);
}
