use super::requests::*;
use super::{Feature, Promise};

const USUAL: Feature = Feature {
    name: "",
    http: "",
    location: "",
    promise: Promise::Open,
    request: plain,
    volley: 8,
    volleys_per_key: 4,
    uses_http2: false,
};

pub static FEATURES: &[Feature] = &[
    Feature {
        name: "rate",
        http: "limit_id_zone $who zone=rate:1m rate=5r/s;",
        location: "limit_id zone=rate burst=4 nodelay; proxy_pass http://app;",
        promise: Promise::Rate { per_second: 5, burst: 4 },
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "delay",
        http: "limit_id_zone $who zone=delay:1m rate=10r/s;",
        location: "limit_id zone=delay burst=3; proxy_pass http://app;",
        promise: Promise::Rate { per_second: 10, burst: 0 },
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "calendar",
        http: "limit_id_zone $who zone=calendar:1m quota=5/second;",
        location: "limit_id zone=calendar; limit_id_headers always legacy; proxy_pass http://app;",
        promise: Promise::EachSecond(5),
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "quota",
        http: "limit_id_zone $who zone=quota:1m quota=%limit%/1h state=%dir%/quota.state;
               limit_id_zone all zone=everyone:64k rate=1000r/s;",
        location: "limit_id zone=quota; limit_id zone=everyone burst=1000 nodelay; proxy_pass http://app;",
        promise: Promise::ReloadedTotal,
        volleys_per_key: 8,
        ..USUAL
    },
    Feature {
        name: "resized_quota",
        http: "limit_id_zone $who zone=resized_quota:%size% quota=%limit%/1h state=%dir%/resized.state;",
        location: "limit_id zone=resized_quota; proxy_pass http://app;",
        promise: Promise::ReloadedTotal,
        volleys_per_key: 12,
        ..USUAL
    },
    Feature {
        name: "sliding",
        http: "limit_id_zone $who zone=sliding:%size% quota=6/1h sliding ban=1s..4s state=%dir%/sliding.state;",
        location: "limit_id zone=sliding; proxy_pass http://app;",
        promise: Promise::Total(6),
        ..USUAL
    },
    Feature {
        name: "distinct",
        http: "limit_id_zone $who zone=distinct:1m quota=6/1h distinct=$request_id state=%dir%/distinct.state;",
        location: "limit_id zone=distinct; proxy_pass http://app;",
        promise: Promise::Total(6),
        ..USUAL
    },
    Feature {
        name: "resized_rate",
        http: "limit_id_zone $who zone=resized_rate:%size% rate=%limit%r/5s;",
        location: "limit_id zone=resized_rate burst=10 nodelay; proxy_pass http://app;",
        // The highest of the rates.
        promise: Promise::Rate { per_second: 3, burst: 10 },
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "slots",
        http: "limit_id_zone $who zone=slots:1m concurrent=3;",
        location: "limit_id zone=slots; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "resized_slots",
        http: "limit_id_zone $who zone=resized_slots:%size% concurrent=3;",
        location: "limit_id zone=resized_slots; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "http2_slots",
        http: "limit_id_zone $who zone=http2_slots:1m concurrent=3;",
        location: "limit_id zone=http2_slots; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        volleys_per_key: 20,
        uses_http2: true,
        ..USUAL
    },
    Feature {
        name: "queue",
        http: "limit_id_zone $who zone=queue:1m concurrent=3;",
        location: "limit_id zone=queue queue=1m fair=$remote_port max_queue=3; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "http2_queue",
        http: "limit_id_zone $who zone=http2_queue:%size% concurrent=3;",
        location: "limit_id zone=http2_queue queue=20ms; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        volleys_per_key: 20,
        uses_http2: true,
        ..USUAL
    },
    Feature {
        name: "plans",
        http: "map $http_x_plan $plan { paid 16/1h; default 6/1h; }
               limit_id_zone $who zone=plans:1m quota=$plan;",
        location: "limit_id zone=plans; proxy_pass http://app;",
        promise: Promise::Total(6),
        request: on_some_plan,
        ..USUAL
    },
    Feature {
        name: "costs",
        http: "limit_id_zone $who zone=costs:1m quota=30/1h;",
        location: "limit_id zone=costs cost=$http_x_cost settle=$upstream_http_x_settle refund=5xx;
                   proxy_pass http://app;",
        promise: Promise::Total(30),
        request: costly,
        ..USUAL
    },
    Feature {
        name: "dry_run",
        http: "limit_id_zone $who zone=dry_quota:1m quota=2/1h; limit_id_zone $who zone=dry_rate:1m rate=1r/m;",
        location: "limit_id zone=dry_quota dry_run; limit_id zone=dry_rate burst=3 dry_run; proxy_pass http://app;",
        volley: 4,
        ..USUAL
    },
    Feature {
        name: "bodies",
        http: "limit_id_key $recipient json=/email form=email as=email required;
               limit_id_zone $recipient zone=bodies:1m quota=10/1h state=%dir%/bodies.state;",
        location: "limit_id zone=bodies; proxy_pass http://app;",
        promise: Promise::Total(10),
        request: to_one_mailbox,
        ..USUAL
    },
    Feature {
        name: "jwt",
        http: "limit_id_jwt keys=keys issuer=file audience=api;
               limit_id_key $subject $limit_id_jwt_sub required;
               limit_id_zone $subject zone=jwt:1m quota=10/1h;",
        location: "limit_id zone=jwt; proxy_pass http://app;",
        promise: Promise::Total(10),
        request: with_some_token,
        ..USUAL
    },
    Feature {
        name: "fetched_keys",
        http: "limit_id_jwt keys=%provider% issuer=url audience=api;
               limit_id_zone $subject zone=fetched_keys:1m quota=10/1h;",
        location: "limit_id zone=fetched_keys; proxy_pass http://app;",
        promise: Promise::Total(10),
        request: with_issued_token,
        ..USUAL
    },
    Feature {
        name: "model",
        http: "limit_id_zone $who zone=model:1m quota=30/1h unit=output_tokens state=%dir%/model.state;",
        location: "limit_id zone=model; proxy_pass http://app;",
        promise: Promise::Total(30),
        request: to_a_model,
        ..USUAL
    },
    Feature {
        name: "stored_model",
        http: "limit_id_zone $who zone=stored_model:1m quota=30/1h unit=output_tokens store=strict;",
        location: "limit_id zone=stored_model; proxy_pass http://app;",
        promise: Promise::Total(30),
        request: to_a_model,
        ..USUAL
    },
    Feature {
        name: "steered",
        http: "limit_id_key $user_name $http_x_who;
               limit_id_zone $user_name zone=steered:1m quota=10/1h report_size=1m state=%dir%/steered.state;",
        location: "limit_id zone=steered; proxy_pass http://app;",
        promise: Promise::Steered(10),
        request: steered,
        ..USUAL
    },
    Feature {
        name: "stored_steered",
        http: "limit_id_zone $user_name zone=stored_steered:1m quota=10/1h report_size=1m store=strict;",
        location: "limit_id zone=stored_steered; proxy_pass http://app;",
        promise: Promise::Steered(10),
        request: steered,
        ..USUAL
    },
    Feature {
        name: "confirm",
        http: "limit_id_key $member authorization $http_x_who confirm=1m state=%dir%/members.state;
               limit_id_zone $member zone=confirm:1m quota=6/1h state=%dir%/confirm.state;",
        location: "limit_id zone=confirm; limit_id_confirm $member; proxy_pass http://app;",
        promise: Promise::Total(6),
        request: real_or_invented,
        ..USUAL
    },
    Feature {
        name: "auth_request",
        http: "limit_id_key $account $user required;
               limit_id_zone $account zone=account:1m quota=10/1h after_auth;
               limit_id_zone $who zone=auth_request:1m quota=12/1h;",
        location: "auth_request /auth; auth_request_set $user $upstream_http_x_user;
                   limit_id zone=auth_request; limit_id zone=account; proxy_pass http://app;",
        promise: Promise::Total(10),
        ..USUAL
    },
    Feature {
        name: "return",
        http: "limit_id_zone $who zone=return:1m quota=10/1h;",
        location: "limit_id zone=return; return 200;",
        promise: Promise::Total(10),
        ..USUAL
    },
    Feature {
        name: "redirect",
        http: "limit_id_zone $who zone=redirect:1m quota=12/1h; limit_id_zone $who zone=redirected:1m quota=10/1h;",
        location: "limit_id zone=redirect; try_files /missing @redirected;",
        promise: Promise::Total(10),
        ..USUAL
    },
    Feature { name: "api", location: "limit_id_api;", request: scrape, volley: 2, ..USUAL },
    Feature {
        name: "stored_rate",
        http: "limit_id_zone $who zone=stored_rate:1m rate=5r/s store=strict;",
        location: "limit_id zone=stored_rate burst=4 nodelay; proxy_pass http://app;",
        promise: Promise::Rate { per_second: 5, burst: 4 },
        volleys_per_key: 20,
        ..USUAL
    },
    Feature {
        name: "stored_costs",
        http: "limit_id_zone $who zone=stored_costs:1m quota=30/1h store=strict;
               limit_id_zone $who zone=beside_the_store:1m quota=100/1h;",
        location: "limit_id zone=stored_costs cost=$http_x_cost settle=$upstream_http_x_settle refund=5xx;
                   limit_id zone=beside_the_store; proxy_pass http://app;",
        promise: Promise::Total(30),
        request: costly,
        ..USUAL
    },
    Feature {
        name: "stored_slots",
        http: "limit_id_zone $who zone=stored_slots:1m concurrent=3 store=strict;",
        location: "limit_id zone=stored_slots; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        ..USUAL
    },
    Feature {
        name: "stored_queue",
        http: "limit_id_zone $who zone=stored_queue:1m concurrent=3 store=strict;",
        location: "limit_id zone=stored_queue queue=50ms max_queue=3; proxy_pass http://app;",
        promise: Promise::AtOnce(3),
        request: slow,
        ..USUAL
    },
    Feature {
        name: "stored_or_local",
        http: "limit_id_zone $who zone=stored_or_local:1m quota=6/1h store=lenient;",
        location: "limit_id zone=stored_or_local; proxy_pass http://app;",
        promise: Promise::Total(6),
        volleys_per_key: 8,
        ..USUAL
    },
    Feature {
        name: "leased_quota",
        http: "limit_id_zone $who zone=leased_quota:1m quota=128/1h store=strict lease;",
        location: "limit_id zone=leased_quota refund=5xx; proxy_pass http://app;",
        promise: Promise::Total(128),
        request: failing_at_times,
        volley: 32,
        volleys_per_key: 10,
        ..USUAL
    },
    Feature {
        name: "leased_rate",
        http: "limit_id_zone $who zone=leased_rate:1m rate=10r/s store=strict lease;",
        location: "limit_id zone=leased_rate burst=80 nodelay; proxy_pass http://app;",
        promise: Promise::Rate { per_second: 10, burst: 80 },
        volley: 32,
        volleys_per_key: 15,
        ..USUAL
    },
    Feature {
        name: "once",
        http: "limit_id_idempotency_zone $who zone=once:4m ttl=10m lock_timeout=10m state=%dir%/once.state;",
        location: "limit_id_idempotency zone=once required; proxy_pass http://app;",
        promise: Promise::Once { lock_seconds: 600 },
        request: order,
        volleys_per_key: 1,
        ..USUAL
    },
    Feature {
        name: "resized_once",
        http: "limit_id_idempotency_zone $who zone=resized_once:%size% ttl=10m lock_timeout=10s;",
        location: "limit_id_idempotency zone=resized_once required; proxy_pass http://app;",
        promise: Promise::Once { lock_seconds: 10 },
        request: order,
        volleys_per_key: 1,
        ..USUAL
    },
    Feature {
        name: "http2_once",
        http: "limit_id_idempotency_zone $who zone=http2_once:4m ttl=10m lock_timeout=10m;
               limit_id_zone $who zone=beside_once:1m concurrent=3;",
        location: "limit_id_idempotency zone=http2_once required; limit_id zone=beside_once; proxy_pass http://app;",
        promise: Promise::Once { lock_seconds: 600 },
        request: order,
        volleys_per_key: 1,
        uses_http2: true,
        ..USUAL
    },
    Feature {
        name: "stored_once",
        http: "limit_id_idempotency_zone $who zone=stored_once:4m ttl=10m lock_timeout=10m store=strict;",
        location: "limit_id_idempotency zone=stored_once required; proxy_pass http://app;",
        promise: Promise::Once { lock_seconds: 600 },
        request: order,
        volleys_per_key: 1,
        ..USUAL
    },
];
