openapi: 3.1.0
info:
  title: limit_id
  version: 0.1.0
  description: The routes below a location with limit_id_api. Amounts are in the zone's unit. A later release may add members to any object.
servers:
  - url: http://127.0.0.1:8079/limits
paths:
  /:
    get:
      operationId: page
      summary: The status page
      responses:
        "200": {description: The page, content: {text/html: {schema: {type: string}}}}
        default: {$ref: "#/components/responses/Problem"}
  /metrics:
    get:
      operationId: metrics
      summary: Metrics for Prometheus
      responses:
        "200": {description: Prometheus text, content: {text/plain: {schema: {type: string}}}}
        default: {$ref: "#/components/responses/Problem"}
  /health:
    get:
      operationId: health
      summary: What is wrong on this node
      responses:
        "200": {description: Whatever it finds, content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}}
        default: {$ref: "#/components/responses/Problem"}
  /lookup:
    post:
      operationId: lookUpEverywhere
      summary: A caller, in every zone that counts it
      requestBody: {$ref: "#/components/requestBodies/Value"}
      responses:
        "200":
          description: A key for each zone, or several where no zone knows how to read the value
          headers:
            ETag: {description: "For If-Match. It covers the override, block and credit of each key in the answer", schema: {type: string}}
          content:
            application/json:
              schema:
                type: object
                required: [keys, unreachable, unsearched, token_error]
                properties:
                  keys: {type: array, items: {$ref: "#/components/schemas/Key"}}
                  unreachable: {description: The zones whose store does not answer, type: array, items: {type: string}}
                  unsearched: {$ref: "#/components/schemas/Unsearched"}
                  token_error: {description: Why a token that was given does not verify, type: [string, "null"]}
        default: {$ref: "#/components/responses/Problem"}
  /overrides:
    get:
      operationId: listOverrides
      summary: The overrides of all zones, the latest first
      parameters: [$ref: "#/components/parameters/format", $ref: "#/components/parameters/limit", $ref: "#/components/parameters/cursor"]
      responses:
        "200":
          description: One page
          headers: &pageHeaders
            Link: {description: The next page, schema: {type: string}}
            X-Incomplete: {description: Present if the list may lack something, schema: {const: "true"}}
          content:
            text/csv: {schema: {type: string}}
            application/json:
              schema:
                $ref: "#/components/schemas/Page"
                required: [overrides]
                properties:
                  overrides: {type: array, items: {allOf: [$ref: "#/components/schemas/Named", $ref: "#/components/schemas/Override"]}}
        default: {$ref: "#/components/responses/Problem"}
  /bans:
    get:
      operationId: listBans
      summary: The bans of all zones, the one that ends last first
      parameters: [$ref: "#/components/parameters/format", $ref: "#/components/parameters/limit", $ref: "#/components/parameters/cursor"]
      responses:
        "200":
          description: One page
          headers: *pageHeaders
          content:
            text/csv: {schema: {type: string}}
            application/json:
              schema:
                $ref: "#/components/schemas/Page"
                required: [bans]
                properties:
                  bans: {type: array, items: {allOf: [$ref: "#/components/schemas/Named", $ref: "#/components/schemas/Ban"]}}
        default: {$ref: "#/components/responses/Problem"}
  /blocks:
    get:
      operationId: listBlocks
      summary: The blocked callers, the latest first
      parameters: [$ref: "#/components/parameters/format", $ref: "#/components/parameters/limit", $ref: "#/components/parameters/cursor"]
      responses:
        "200":
          description: One page
          headers: *pageHeaders
          content:
            text/csv: {schema: {type: string}}
            application/json:
              schema:
                $ref: "#/components/schemas/Page"
                required: [blocks]
                properties:
                  blocks:
                    type: array
                    items:
                      allOf: [$ref: "#/components/schemas/Named", $ref: "#/components/schemas/Block"]
                      required: [zones]
                      properties:
                        zones: {description: All that block it. zone and id are those of the first, type: array, items: {type: string}}
        default: {$ref: "#/components/responses/Problem"}
  /blocks/{label}:
    parameters: [$ref: "#/components/parameters/label"]
    put:
      operationId: block
      summary: Blocks a caller in every zone that counts by its label, and ends its open requests
      description: It may not reach the zones in unsearched. A key that joins several values is blocked only by its own id. A zone that is added later is not reached.
      parameters: &preconditions [$ref: "#/components/parameters/idempotencyKey", $ref: "#/components/parameters/ifMatch"]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                ttl: {$ref: "#/components/schemas/Ttl"}
                note: {$ref: "#/components/schemas/Note"}
      responses: &callerResponses
        "200":
          description: Where the caller stands
          headers: &writeHeaders
            ETag: {description: "For If-Match. It covers the override, block and credit of each key in the answer", schema: {type: string}}
            Idempotent-Replayed: {description: Present if an earlier request has made this write, schema: {const: "true"}}
          content:
            application/json:
              schema:
                type: object
                required: [label, block, keys, unsearched, seen, survives_restart, warning]
                properties:
                  label: {type: string}
                  block: {oneOf: [$ref: "#/components/schemas/Block", type: "null"]}
                  keys: {type: array, items: {$ref: "#/components/schemas/Key"}}
                  unsearched: {$ref: "#/components/schemas/Unsearched"}
                  seen: {description: Of any of its keys, type: boolean}
                  survives_restart: {type: boolean}
                  warning: {type: [string, "null"]}
        default: {$ref: "#/components/responses/Problem"}
    delete:
      operationId: unblock
      summary: Ends a caller's block
      parameters: *preconditions
      requestBody: {$ref: "#/components/requestBodies/Note"}
      responses: *callerResponses
  /zones:
    get:
      operationId: figures
      summary: This node's figures
      responses:
        "200": {description: The figures, content: {application/json: {schema: {$ref: "#/components/schemas/Figures"}}}}
        default: {$ref: "#/components/responses/Problem"}
  /zones/{zone}:
    parameters: [$ref: "#/components/parameters/zone"]
    get:
      operationId: zone
      summary: One zone's figures
      responses:
        "200": {description: The figures, content: {application/json: {schema: {$ref: "#/components/schemas/Zone"}}}}
        default: {$ref: "#/components/responses/Problem"}
  /zones/{zone}/lookup:
    parameters: [$ref: "#/components/parameters/zone"]
    post:
      operationId: lookUp
      summary: A caller, in one zone
      requestBody: {$ref: "#/components/requestBodies/Value"}
      responses: &keyResponses
        "200": {description: Where the key stands, headers: *writeHeaders, content: {application/json: {schema: {$ref: "#/components/schemas/Key"}}}}
        default: {$ref: "#/components/responses/Problem"}
  /zones/{zone}/keys:
    parameters: [$ref: "#/components/parameters/zone"]
    get:
      operationId: listKeys
      summary: The keys by what they have used, or by their share of their limit, most first. Needs report_size=
      parameters:
        - {name: min, in: query, description: The least share of their limit, schema: {type: number, minimum: 0}}
        - {name: sort, in: query, schema: {enum: [used, share], default: used}}
        - {name: window, in: query, schema: {enum: [current, previous], default: current}}
        - $ref: "#/components/parameters/format"
        - $ref: "#/components/parameters/limit"
        - $ref: "#/components/parameters/cursor"
      responses:
        "200":
          description: One page
          headers: *pageHeaders
          content:
            text/csv: {schema: {type: string}}
            application/json:
              schema:
                $ref: "#/components/schemas/Page"
                required: [keys]
                properties:
                  keys: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        default: {$ref: "#/components/responses/Problem"}
  /zones/{zone}/keys/{label}:
    parameters: &keyParameters [$ref: "#/components/parameters/zone", $ref: "#/components/parameters/label"]
    get:
      operationId: key
      summary: Where a key stands
      responses: *keyResponses
    delete:
      operationId: forgive
      summary: Clears what a key has spent, and lifts its ban
      parameters: *preconditions
      requestBody: {$ref: "#/components/requestBodies/Note"}
      responses: *keyResponses
  /zones/{zone}/keys/{label}/override:
    parameters: *keyParameters
    put:
      operationId: setOverride
      summary: Replaces a key's limit or plan
      parameters: *preconditions
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [limit]
              additionalProperties: false
              properties:
                limit: {type: [string, number], examples: [50000/day, 50r/s, 20, "off", blocked]}
                burst: {description: Only with a rate, type: [string, number, "null"]}
                ttl: {$ref: "#/components/schemas/Ttl"}
                note: {$ref: "#/components/schemas/Note"}
      responses: *keyResponses
    delete:
      operationId: endOverride
      summary: Ends a key's block in this zone, or else its override
      parameters: *preconditions
      requestBody: {$ref: "#/components/requestBodies/Note"}
      responses: *keyResponses
  /zones/{zone}/keys/{label}/credit:
    parameters: *keyParameters
    post:
      operationId: credit
      summary: Adds to a key's quota for its current window
      parameters: *preconditions
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [amount]
              additionalProperties: false
              properties:
                amount: {description: "Not 0. Below that, it takes credit back", type: [number, string], examples: [500, -500, $5]}
                note: {$ref: "#/components/schemas/Note"}
      responses: *keyResponses
components:
  parameters:
    zone: {name: zone, in: path, required: true, schema: {type: string}}
    label: {name: label, in: path, required: true, schema: {type: string, pattern: "^(user|ip|hash):"}}
    idempotencyKey: {name: Idempotency-Key, in: header, description: A repeat within 24 hours changes nothing. 422 if it is another write, schema: {type: string}}
    ifMatch: {name: If-Match, in: header, description: "A look-up's ETag. 412 if the key's override, block or credit has changed", schema: {type: string}}
    format: {name: format, in: query, schema: {enum: [json, csv], default: json}}
    limit: {name: limit, in: query, description: "Rows, up to 10,000. By default 1,000, and 10,000 in CSV", schema: {type: integer, minimum: 1}}
    cursor: {name: cursor, in: query, description: The next_cursor of the page before, schema: {type: string}}
  requestBodies:
    Value:
      required: true
      content:
        text/plain: {schema: {description: "A credential, a token, a name, an address or a label", type: string, maxLength: 65536}}
        application/json: {schema: {type: object, required: [values], properties: {values: {type: array, minItems: 1, maxItems: 4, items: {type: string}}}}}
    Note:
      content: {application/json: {schema: {type: object, properties: {note: {$ref: "#/components/schemas/Note"}}}}}
  responses:
    Problem:
      description: Nothing has changed, unless the status is 504 or the detail says so
      content:
        application/problem+json:
          schema:
            type: object
            required: [type, title, status, detail]
            properties:
              type: {type: string}
              title: {type: string}
              status: {enum: [400, 403, 404, 405, 409, 412, 413, 422, 500, 503, 504, 507]}
              detail: {type: string}
              error: {description: "The same, for SDKs", type: object, additionalProperties: true}
  schemas:
    Note: {description: "Up to 1,000 bytes", type: [string, "null"]}
    Time: {type: [string, "null"], format: date-time}
    Ttl: {description: "A time with its unit, or a number of seconds", type: [string, number, "null"], examples: [7d, 7 days]}
    Unsearched:
      description: The zones that cannot be searched by what was given, with the variables of their KEY
      type: array
      items: {type: object, required: [zone, needs], properties: {zone: {type: string}, needs: {type: array, items: {type: string}}}}
    Counts: {type: object, additionalProperties: {type: integer}}
    Unit: {enum: [requests, tokens, input_tokens, output_tokens, uncached_tokens, usd]}
    Type: {enum: [rate, quota, concurrency]}
    Scope: {enum: [source, destination, global]}
    Page:
      type: object
      required: [next_cursor, incomplete]
      properties:
        next_cursor: {type: [string, "null"]}
        incomplete: {description: The list may lack something, type: boolean}
    Named:
      type: object
      required: [zone, label, id]
      properties:
        zone: {type: string}
        label: {type: string}
        id: {description: "A hash: label for the same key", type: string}
    Override:
      type: object
      required: [limit, burst, note, set_at, ends_at]
      properties:
        limit: {type: string}
        burst: {type: [number, "null"]}
        note: {type: string}
        set_at: {$ref: "#/components/schemas/Time"}
        ends_at: {$ref: "#/components/schemas/Time"}
    Block:
      type: object
      required: [label, note, set_at, ends_at]
      properties:
        label: {description: "The caller's, for DELETE /blocks/{label}", type: string}
        note: {type: string}
        set_at: {$ref: "#/components/schemas/Time"}
        ends_at: {$ref: "#/components/schemas/Time"}
    Ban:
      type: object
      required: [ends_at, dry_run]
      properties:
        ends_at: {$ref: "#/components/schemas/Time"}
        dry_run: {type: boolean}
    Usage:
      $ref: "#/components/schemas/Named"
      required: [spent, used, unit, limit, credit, share, window_ends_at]
      properties:
        spent: {description: What counts against its limit, type: number}
        used: {description: All that it has used in the window of its zone or plan, type: number}
        unit: {$ref: "#/components/schemas/Unit"}
        limit: {type: string}
        credit: {type: number}
        share: {description: Of the limit with its credit, type: [number, "null"]}
        window_ends_at: {$ref: "#/components/schemas/Time"}
    Key:
      $ref: "#/components/schemas/Named"
      required: [type, scope, read_as, limit, spent, held, unit, remaining, credit, clears_in, clears_at, override, set_aside, block, ban, confirmed, seen, etag]
      properties:
        type: {$ref: "#/components/schemas/Type"}
        scope: {$ref: "#/components/schemas/Scope"}
        read_as: {enum: [user, credential, address, text, hash]}
        limit: {description: "The key's own where that is known, and else the zone's as it is written", type: string}
        spent: {type: number}
        unit: {$ref: "#/components/schemas/Unit"}
        remaining: {description: Of a quota whose limit is known, type: [number, "null"]}
        held: {description: What calls to models that are still running may use, type: number}
        credit: {type: number}
        clears_in: {description: Seconds, type: [integer, "null"]}
        clears_at: {$ref: "#/components/schemas/Time"}
        override: {oneOf: [$ref: "#/components/schemas/Override", type: "null"]}
        set_aside: {description: The limit that is back when the block in this zone ends, oneOf: [$ref: "#/components/schemas/Override", type: "null"]}
        block: {description: The caller's, oneOf: [$ref: "#/components/schemas/Block", type: "null"]}
        seen: {description: "A request was counted under it, and is still remembered", type: boolean}
        etag: {description: For If-Match, type: string}
        ban: {oneOf: [$ref: "#/components/schemas/Ban", type: "null"]}
        confirmed: {description: For a credential of a key with confirm=, type: [boolean, "null"]}
        survives_restart: {description: After an override or a credit, type: boolean}
        warning: {description: After a write, type: [string, "null"]}
    Fill:
      type: [object, "null"]
      required: [live, capacity, forgotten]
      properties: {live: {type: integer}, capacity: {type: integer}, forgotten: {type: integer}}
    Book:
      type: [object, "null"]
      required: [entries, used_bytes, capacity_bytes, no_room]
      properties: {entries: {type: integer}, used_bytes: {type: integer}, capacity_bytes: {type: integer}, no_room: {type: integer}}
    Zone:
      type: object
      required: [name, type, scope, limit, unit, store, enforced, dry_run, requests, keys, most_refused]
      properties:
        name: {type: string}
        type: {$ref: "#/components/schemas/Type"}
        scope: {$ref: "#/components/schemas/Scope"}
        limit: {type: string}
        unit: {$ref: "#/components/schemas/Unit"}
        sliding: {type: boolean}
        on_full: {enum: [evict, refuse]}
        store: {type: [string, "null"]}
        shared_id: {description: The one key of a zone whose KEY is a constant, type: [string, "null"]}
        enforced: {description: Some location enforces it, type: boolean}
        dry_run: {description: Some location applies it as a dry run, type: boolean}
        requests: {$ref: "#/components/schemas/Counts"}
        rejected_for: {$ref: "#/components/schemas/Counts"}
        keys: {$ref: "#/components/schemas/Fill"}
        values: {$ref: "#/components/schemas/Fill"}
        overrides: {$ref: "#/components/schemas/Book"}
        report: {$ref: "#/components/schemas/Book", description: "For a stored zone, only no_room tells anything"}
        warn:
          description: The percentages of warn=, and how many warnings this node has given
          type: [object, "null"]
          properties: {shares: {type: array, items: {type: integer}}, warnings: {type: integer}}
        anchor: {description: "The day on which its months start, as written", type: [string, "null"]}
        usage_reads: {description: How often limit_id_usage has shown the zone to a caller, type: [integer, "null"]}
        bans: {oneOf: [$ref: "#/components/schemas/Counts", type: "null"]}
        llm:
          type: [object, "null"]
          properties: {charged: {type: number}, unpriced: {type: integer}, calls: {$ref: "#/components/schemas/Counts"}}
        queue: {$ref: "#/components/schemas/Queue"}
        dry_run_queue: {$ref: "#/components/schemas/Queue", description: An estimate of what the queue would have done in a dry run}
        delay_seconds: {description: "The sum of a rate's delays", type: object, properties: {delayed: {type: number}, delayed_dry_run: {type: number}}}
        since: {$ref: "#/components/schemas/Time", description: When the totals began}
        most_refused:
          type: array
          items:
            type: object
            required: [label, id, refused, dry_run, seconds_ago]
            properties:
              label: {type: string}
              id: {type: string}
              label_start: {description: "Of a label that is too long, for which `label` is the id", type: [string, "null"]}
              refused: {description: Since the key entered the list, type: integer}
              dry_run: {description: How many of those were in a dry run, type: integer}
              seconds_ago: {description: Since the latest, type: integer}
    Queue:
      type: [object, "null"]
      properties:
        depth: {type: integer}
        waits: {$ref: "#/components/schemas/Counts"}
        wait_seconds: {description: The sum of those waits, type: number}
        p95_seconds: {description: "95% of them ended within this. null without waits, or above a minute", type: [number, "null"]}
    Health:
      type: object
      required: [status, findings, areas]
      properties:
        status: {enum: [ok, warning, trouble]}
        findings:
          description: The worst first
          type: array
          items:
            type: object
            required: [severity, subject, check, zones, text]
            properties:
              severity: {enum: [warning, trouble]}
              subject: {description: "A zone, key, store, state file or URL", type: string}
              check: {type: string}
              zones: {description: Those that it bears on, type: array, items: {type: string}}
              text: {type: string}
        areas:
          type: array
          items:
            type: object
            properties:
              subject: {type: string}
              area: {type: string}
              holds: {description: In words, type: string}
              used: {description: Entries or bytes, type: integer}
              capacity: {type: integer}
              lost: {description: "How often an entry found no room, or was dropped to make some", type: integer}
    Figures:
      type: object
      required: [write, zones, stores, confirmed, idempotency, state_files]
      properties:
        write: {type: boolean}
        health: {$ref: "#/components/schemas/Health"}
        tokens:
          type: [object, "null"]
          properties:
            errors: {$ref: "#/components/schemas/Counts"}
            key_sets:
              type: array
              items:
                type: object
                properties:
                  url: {type: string}
                  keys: {type: integer}
                  fetched_at: {$ref: "#/components/schemas/Time"}
                  failing: {type: boolean}
                  fetches: {$ref: "#/components/schemas/Counts"}
        zones: {type: array, items: {$ref: "#/components/schemas/Zone"}}
        stores:
          type: array
          items:
            type: object
            properties:
              name: {type: string}
              up: {type: boolean}
              on_error: {enum: [local, allow, deny]}
              calls: {$ref: "#/components/schemas/Counts"}
              other_secret: {description: The zones that nodes with another limit_id_secret also use in this store, type: array, items: {type: string}}
        confirmed:
          type: array
          items:
            type: object
            properties:
              key: {type: string}
              keys: {$ref: "#/components/schemas/Fill"}
              rejections:
                description: For a key with rejections=
                type: [object, "null"]
                properties: {counted: {type: integer}, requests: {$ref: "#/components/schemas/Counts"}}
        idempotency:
          type: array
          items:
            type: object
            properties:
              name: {type: string}
              store: {type: [string, "null"]}
              records: {type: integer}
              used_bytes: {type: integer}
              capacity_bytes: {type: integer}
              requests: {$ref: "#/components/schemas/Counts"}
        state_files:
          type: array
          items: {type: object, properties: {name: {type: string}, saved_at: {$ref: "#/components/schemas/Time"}, failures: {type: integer}, fault: {type: [string, "null"]}}}
