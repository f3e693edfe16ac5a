// Talking to the API that served the page.

const base = location.origin + location.pathname.replace(/\/?$/, "/");

/** @type {(path: string, options?: RequestInit, patience?: number) => Promise<Response>} */
const send = async (path, options, patience = 60_000) => {
  const response = await fetch(base + path, { signal: AbortSignal.timeout(patience), ...options }).catch(() => null);
  if (!response) throw new Error("nginx does not answer.");
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new Error(problem?.detail ?? `nginx answered ${response.status}.`, { cause: response.status });
};

/** @type {(path: string, options?: RequestInit, patience?: number) => Promise<any>} */
const call = async (path, options, patience) => (await send(path, options, patience)).json()
  .catch(() => { throw new Error("The answer is cut short, or is not the API's."); });

/** A name that could lead somewhere else, as with "/../", never goes into a URL: its id does. @type {(key: {label: string, id: string}) => string} */
const inUrl = ({ label, id }) => /^[\w:@.+-]+$/.test(label) ? label : /^ip:[\da-f.:]+\/\d+$/.test(label) ? label.split("/")[0] : id;

/** @type {(key: Named) => string} */
const pathOf = (key) => `zones/${encodeURIComponent(key.zone)}/keys/${inUrl(key)}`;

/** Saves all the pages of a list as one file. Gives whether the list is complete. @type {(path: string, name: string) => Promise<boolean>} */
const download = async (path, name) => {
  // Reading a page drops the mark by which a spreadsheet knows UTF-8.
  const parts = ["\ufeff"];
  let cursor = "", isComplete = true;
  do {
    const response = await send(`${path}format=csv${cursor && `&cursor=${cursor}`}`), text = await response.text();
    parts.push(cursor ? text.slice(text.indexOf("\n") + 1) : text);
    isComplete &&= !response.headers.has("X-Incomplete");
    cursor = /cursor=([^&>]+)/.exec(response.headers.get("Link") ?? "")?.[1] ?? "";
  } while (cursor);
  const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  Object.assign(element("a", ""), { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return isComplete;
};

/** @type {(error: unknown) => string} */
const reason = (error) => error instanceof Error ? error.message : String(error);
