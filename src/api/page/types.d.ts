// The API's answers, as far as the page reads them. docs/openapi.yaml has all of them.

type Counts = Record<string, number>;
interface Fill { live: number; capacity: number; forgotten: number }
interface BookFill { entries: number; used_bytes: number; capacity_bytes: number; no_room: number }
interface Queue { depth: number; waits: Counts; wait_seconds: number; p95_seconds: number | null }
interface Caller { label: string; label_start?: string | null; id: string; refused: number; dry_run: number; seconds_ago: number }

interface Zone {
  name: string; type: string; scope: string; limit: string; unit: string; store: string | null;
  enforced: boolean; dry_run: boolean; sliding: boolean; on_full: string; shared_id: string | null;
  requests: Counts; rejected_for: Counts; keys: Fill; most_refused: Caller[];
  llm: { charged: number; unpriced: number; calls: Counts } | null;
  queue: Queue | null; dry_run_queue: Queue | null; delay_seconds: Counts; since: string;
  warn: { shares: number[]; warnings: number } | null; anchor?: string | null;
  bans: Counts | null; overrides: BookFill | null; report: BookFill | null;
}

interface Store { name: string; up: boolean; on_error: "local" | "allow" | "deny"; calls: Counts; other_secret: string[] }
interface StateFile { name: string; saved_at: string | null; failures: number; fault: string | null }

type Status = "ok" | "warning" | "trouble";
interface Finding { severity: Status; subject: string; check: string; zones: string[]; text: string }
interface Area { subject: string; area: string; holds: string; used: number; capacity: number; lost: number }
interface Health { status: Status; findings: Finding[]; areas: Area[] }

interface Figures {
  write: boolean; health: Health; zones: Zone[]; stores: Store[]; state_files: StateFile[];
  tokens: { errors: Counts; key_sets: { url: string; keys: number; fetched_at: string | null; failing: boolean }[] } | null;
  confirmed: { key: string; keys: Fill; rejections: { counted: number; requests: Record<string, number> } | null }[];
  idempotency: { name: string; records: number; used_bytes: number; capacity_bytes: number; requests: Counts }[];
}

interface Named { zone: string; label: string; id: string; label_start?: string | null }
interface Override { limit: string; burst: number | null; note: string; ends_at: string | null }
interface Ban { ends_at: string; dry_run: boolean }
interface Block { label: string; note: string; ends_at: string | null }
interface Usage { spent: number; used: number; window_ends_at: string; unit: string; limit: string; share: number }

interface Key extends Named {
  type: string; scope: string; read_as: string; limit: string; unit: string;
  spent: number; held: number; remaining: number | null; credit: number; clears_at: string | null;
  override: Override | null; ban: Ban | null; confirmed: boolean | null;
  seen: boolean; etag: string; block: Block | null; set_aside: Override | null;
}

interface Found { keys: Key[]; unreachable: string[]; unsearched: { zone: string; needs: string[] }[]; token_error: string | null }

interface Field { name: string; label: string; hint?: string; value?: string; isRequired?: boolean }
interface Change {
  key: Key; verb: string; done: string; where: string; method: string; path: string; fields: Field[];
  body?: (values: Record<string, string>) => object;
}
interface CsvFile { name: string; title: string; path: string }
interface List {
  name: string; headings: string[]; member: string; none: string;
  paths: (zones: Zone[]) => string[]; files: (zones: Zone[]) => CsvFile[]; row: (item: any) => Row; rank?: (item: any) => number;
}
interface Row { key: Named; detail?: string; cells: string[] }
interface Sample { time: number; totals: number[] }
