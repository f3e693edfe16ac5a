-- limit_id's quotas for routes with no nginx in front. See docs/postgresql.md.
-- Needs PostgreSQL 13 or later. Running it again keeps the counters and the grants.
begin;

do $$
begin
  -- For the last block, which must tell new functions from those that already have grants.
  perform set_config('limit_id.installed', array(select oid from pg_proc where proname ~ '^take_tokens?$')::text, true);

  if to_regclass('limit_id.format') is not null then
    if (select version from limit_id.format) is distinct from 1 then
      raise 'limit_id: this file reads format 1, but the database holds format %', (select version from limit_id.format);
    end if;
    return;
  end if;

  create schema limit_id;
  create table limit_id.format as select 1 as version;
  -- One row, and so one lock, for all the limits of an identity.
  create table limit_id.budgets (
    id bytea primary key,                 -- SHA-256 of the identity
    counters jsonb not null default '{}', -- {"daily": {"spent": 3, "per": "day OPENED", "ends": "2027-01-01T00:00:00Z"}}
    expires timestamptz not null default 'infinity'
  );
  create index on limit_id.budgets (expires);
  create type limit_id.claim as (
    id bytea, name text, cost bigint, quota bigint, period text, tz text, length interval, spent bigint, ends timestamptz
  );
end $$;

-- Reads one element of take_tokens' list. No message quotes the identity, which may be a credential.
create or replace function limit_id.read_claim(identity text, spec jsonb) returns limit_id.claim
language plpgsql stable as $$
declare
  claim limit_id.claim;
  quota text[] := regexp_match(spec ->> 'quota', '^([0-9]{1,13})/([0-9a-zM ]{1,40})$');
  nginx_time constant text := '^(?:(\d+)y *)?(?:(\d+)M *)?(?:(\d+)w *)?(?:(\d+)d *)?(?:(\d+)h *)?(?:(\d+)m *)?'
                              '(?:(\d+)(?:s *|$))?(?:(\d+)ms)?$';
  seconds numeric;
  mistake text;
begin
  if jsonb_typeof(spec) <> 'object' or spec - '{name,quota,tz,cost,identity}'::text[] <> '{}' then
    raise invalid_parameter_value using
      message = 'take_token: a limit must be an object with "name" and "quota", and perhaps "tz", "cost" and "identity"';
  end if;
  if spec ? 'identity' then
    identity := spec ->> 'identity';
  end if;
  claim.name := spec ->> 'name';
  claim.tz := coalesce(spec ->> 'tz', 'UTC');
  claim.period := substring(quota[2] from '^(second|minute|hour|day|week|month)$');
  if claim.period is null then
    select sum(count::numeric * unit) into seconds
    from unnest(regexp_match(quota[2], nginx_time), '{31536000,2592000,604800,86400,3600,60,1,0.001}'::numeric[])
      as parts (count, unit);
  end if;

  mistake := case
    when coalesce(identity, '') = '' then 'the identity is null or empty'
    when coalesce(length(claim.name), 0) not between 1 and 200 then 'a limit needs a "name" of 1 to 200 characters'
    when claim.period is null and coalesce(seconds, 0) not between 0.001 and 315360000 then
      format('invalid quota %L: write COUNT/second, minute, hour, day, week or month, or a time up to 10y, as in 3/1h',
             spec ->> 'quota')
    when spec ->> 'cost' !~ '^[0-9]{1,13}$' then format('invalid cost %L: write a whole number', spec ->> 'cost')
    -- PostgreSQL would read "UTC+8" as west of Greenwich, and "CET" as having no summer time.
    when claim.tz !~ '^UTC$|/' then format('invalid tz %L: write a name such as Asia/Shanghai', claim.tz)
    when claim.period is null and spec ->> 'tz' is not null then '"tz" needs a calendar quota, such as 1000/day'
  end;
  if mistake is not null then
    raise invalid_parameter_value using message = 'take_token: ' || mistake;
  end if;

  claim.id := sha256(convert_to(identity, 'UTF8'));
  claim.cost := coalesce(spec ->> 'cost', '1');
  claim.quota := quota[1];
  claim.length := make_interval(secs => seconds);
  return claim;
end $$;

-- The end of the calendar window that holds a moment.
create or replace function limit_id.window_end(period text, tz text, moment timestamptz) returns timestamptz
language plpgsql stable strict as $$
declare
  step interval := '1 ' || period;
  midnight timestamp := date_trunc(period, moment at time zone tz) + step;
begin
  if step < '1 day' then
    return date_trunc(period, moment, tz) + step;
  end if;
  -- Where midnight comes twice, the day ends at the first.
  return least(midnight at time zone tz, (midnight - interval '1s') at time zone tz + interval '1s');
end $$;

-- A name has a counter for each period that it is used with: one under the name, and any other under
-- the name, padding and the period. A counter without a period goes to the first that it can belong to.
create or replace function limit_id.counter_key(claim limit_id.claim, counters jsonb, moment timestamptz) returns text
language sql stable as $$
  select case
    when (counters -> longer_key ->> 'ends')::timestamptz > moment then longer_key
    when (counters -> claim.name ->> 'ends')::timestamptz > moment and coalesce(
      split_part(counters -> claim.name ->> 'per', ' ', 1) <> period,
      (counters -> claim.name ->> 'ends')::timestamptz > coalesce(limit_id.window_end(claim.period, claim.tz, moment), moment + claim.length)
    ) then longer_key
    else claim.name
  end
  from coalesce(claim.period, extract(epoch from claim.length)::float8::text) as period, concat(rpad(claim.name, 201, E'\n'), period) as longer_key
$$;

-- Writes a claim's counter, and drops those of the identity's counters that have ended.
create or replace function limit_id.save(claim limit_id.claim, moment timestamptz) returns void
language plpgsql as $$
begin
  update limit_id.budgets set (counters, expires) = (
    select jsonb_object_agg(key, value), max((value ->> 'ends')::timestamptz)
    from limit_id.counter_key(claim, counters, moment) as own, jsonb_each(counters || jsonb_build_object(own, jsonb_build_object(
      'spent', claim.spent, 'ends', claim.ends, 'per', concat(
        coalesce(claim.period, extract(epoch from claim.length)::float8::text), ' ',
        case when (counters -> own ->> 'ends')::timestamptz > moment then split_part(counters -> own ->> 'per', ' ', 2)
        else extract(epoch from moment)::numeric(14, 3)::text end))))
    where (value ->> 'ends')::timestamptz > moment
  ) where id = claim.id;
end $$;

-- Charges every limit, or none. A refusal names the limit that clears last.
create or replace function public.take_tokens(
  identity text, limits jsonb, out allowed boolean, out refused_by text, out retry_after integer
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  claims limit_id.claim[];
  claim limit_id.claim;
  moment timestamptz;
  stored_end timestamptz;
  held jsonb;
begin
  if (case jsonb_typeof(limits) when 'array' then jsonb_array_length(limits) > 64 else true end) then
    raise invalid_parameter_value using message = 'take_token: the limits must be a JSON array of at most 64 objects';
  end if;
  claims := array(select limit_id.read_claim(identity, spec) from jsonb_array_elements(limits) as spec);
  select name into refused_by from unnest(claims) group by id, name having count(*) > 1;
  if found then
    raise invalid_parameter_value using message = format('take_token: two limits are named %L', refused_by);
  end if;

  -- Locks the rows in one order for every caller, and reads the clock only after that wait.
  insert into limit_id.budgets (id) select distinct id from unnest(claims) order by id
  on conflict (id) do update set counters = '{}' where false;
  moment := clock_timestamp();

  for i in 1 .. cardinality(claims) loop
    claim := claims[i];
    select counters into held from limit_id.budgets where id = claim.id;
    select own ->> 'spent', own ->> 'ends' into claim.spent, stored_end
    from jsonb_extract_path(held, limit_id.counter_key(claim, held, moment)) as own where (own ->> 'ends')::timestamptz > moment;
    claim.ends := coalesce(limit_id.window_end(claim.period, claim.tz, moment), least(stored_end, moment + claim.length));
    if claim.spent is null then -- It opens with what was spent within it under other periods.
      select coalesce(max(spent), 0), max(least(ends, carried_until)) into claim.spent, stored_end
      from jsonb_each(held), jsonb_to_record(value) as other (spent bigint, per text, ends timestamptz),
        to_timestamp(nullif(split_part(per, ' ', 2), '')::float8) as opened,
        coalesce(limit_id.window_end(claim.period, claim.tz, opened), opened + claim.length) as carried_until
      where (key = claim.name or starts_with(key, rpad(claim.name, 201, E'\n'))) and ends > moment and carried_until > moment;
      if claim.spent + claim.cost > claim.quota then
        claim.ends := coalesce(stored_end, claim.ends);
      end if;
    elsif claim.spent + claim.cost > claim.quota then -- A refusal leaves the window as it is.
      claim.ends := stored_end;
    end if;
    claims[i] := claim;
  end loop;

  select name, case when cost <= quota then ceil(extract(epoch from ends - moment)) end into refused_by, retry_after
  from unnest(claims) where cost > 0 and spent + cost > quota
  order by cost > quota desc, ends desc limit 1;
  allowed := not found;

  foreach claim in array claims loop
    if allowed and claim.cost > 0 then
      claim.spent := claim.spent + claim.cost;
      perform limit_id.save(claim, moment);
    end if;
  end loop;
  foreach claim in array claims loop
    delete from limit_id.budgets where id = claim.id and counters = '{}';
  end loop;
end $$;

-- Allows so many calls in each calendar minute. Without a name, each number is a limit of its own.
create or replace function public.take_token(identity text, "limit" bigint, name text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  quota text := coalesce("limit"::text, 'null') || '/minute';
begin
  return (public.take_tokens(identity, jsonb_build_array(
    jsonb_build_object('name', coalesce(name, quota), 'quota', quota)))).allowed;
end $$;

-- A transaction that adds rows deletes more ended ones than it added. It does so as it commits, when
-- it will wait for no further lock: so holding other identities' rows cannot deadlock.
create or replace function limit_id.sweep() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if current_setting('limit_id.swept', true) is distinct from 'yes' then
    perform set_config('limit_id.swept', 'yes', true);
    delete from limit_id.budgets where id = any (array(
      select id from limit_id.budgets where expires <= now() order by expires
      limit 100 + pg_stat_get_xact_tuples_inserted(tg_relid) for update skip locked));
  end if;
  return null;
end $$;

do $$
declare
  grant_ record;
begin
  if not exists (select from pg_trigger where tgrelid = 'limit_id.budgets'::regclass and tgname = 'sweep') then
    create constraint trigger sweep after insert on limit_id.budgets initially deferred
    for each row execute function limit_id.sweep();
  end if;

  -- A new function is open to PUBLIC and, on Supabase, by default privileges to anon and authenticated.
  revoke all on function public.take_token(text, bigint, text), public.take_tokens(text, jsonb) from public;
  for grant_ in
    select 'function ' || oid::regprocedure as object, grantee from pg_proc, aclexplode(proacl)
    where oid in ('public.take_token(text, bigint, text)'::regprocedure, 'public.take_tokens(text, jsonb)'::regprocedure)
      and oid <> all (current_setting('limit_id.installed')::oid[]) and grantee <> proowner
    union
    select 'schema limit_id', grantee from pg_namespace, aclexplode(nspacl)
    where nspname = 'limit_id' and current_setting('limit_id.installed') = '{}' and grantee <> nspowner
  loop
    execute format('revoke all on %s from %s', grant_.object,
                   coalesce(nullif(grant_.grantee, 0)::regrole::text, 'public'));
  end loop;
end $$;

commit;
