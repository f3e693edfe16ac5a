//! Zones with `unit=`, in front of a stand-in for a model.

mod bedrock;
mod beside;
mod config_errors;
mod edits;
mod example;
mod fitting;
mod holds;
mod leaving;
mod litellm;
mod payers;
mod places;
mod prices;
mod refusals;
mod requests;
mod routes;
mod sdks;
mod streams;
mod without_usage;

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Request, model, wait_until};
use serde_json::Value;

const PRICES: &str = r#"{
    "small": {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "cache_read_input_token_cost": 1e-7},
    "large": {"input_cost_per_token": 1e-5, "output_cost_per_token": 2e-5},
    "known": {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "max_input_tokens": 20000, "max_output_tokens": 8000}
}"#;

/// The zone `z` has this `limit`, and the server these `lines`. `/limits/` is the API.
fn http(limit: &str, lines: &str) -> String {
    format!(
        "limit_id_llm prices=prices.json;
         limit_id_key $caller ip;
         limit_id_zone $caller zone=z:64k {limit};
         log_format calls '$status $limit_id_llm_model $limit_id_llm_input $limit_id_llm_cached $limit_id_llm_output '
                          '$limit_id_llm_usd $limit_id_llm_usage';
         proxy_cache_path cache keys_zone=cache:64k;
         server {{
             %listen%;
             client_max_body_size 20m;
             proxy_buffering off;
             {lines}
             location / {{ access_log calls.log calls; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id off; limit_id_api write=on; }}
         }}"
    )
}

fn start_with(config: Config) -> Nginx {
    let nginx = config.file("prices.json", PRICES).start();
    nginx.upstream().reply_with(model::reply);
    nginx
}

fn start(limit: &str, lines: &str) -> Nginx {
    start_with(Config::new(http(limit, lines)))
}

/// 10,000 tokens an hour, with further lines.
fn tokens(lines: &str) -> Nginx {
    start(
        "quota=10000/1h unit=tokens",
        &format!("limit_id zone=z; {lines}"),
    )
}

fn standing(nginx: &Nginx) -> Value {
    let path = "/limits/zones/z/keys/ip:127.0.0.1";
    nginx.send(Request::get(path)).json()
}

/// In the zone's unit.
fn spent(nginx: &Nginx) -> Value {
    standing(nginx)["spent"].take()
}

fn held(nginx: &Nginx) -> Value {
    standing(nginx)["held"].take()
}

/// With a store, a call's charge and the end of its hold are not waited for.
#[track_caller]
fn wait_until_it_stands_at(nginx: &Nginx, spent: impl Into<Value>, held: impl Into<Value>) {
    let wanted = [spent.into(), held.into()].map(|it| it.as_f64());
    wait_until(&format!("spent and held to be {wanted:?}"), || {
        let standing = standing(nginx);
        [&standing["spent"], &standing["held"]].map(Value::as_f64) == wanted
    });
}

/// Two workers, with the zone in shared memory and then in a store.
fn in_every_place(limit: &str, lines: &str, visit: impl Fn(&mut Nginx)) {
    for place in ["", "store=fleet", "store=fleet lease"] {
        println!("with {place:?}");
        let redis = Redis::start();
        let store = format!("{} timeout=30s on_error=deny", redis.url());
        let http = http(
            &format!("{limit} {place}"),
            &format!("limit_id zone=z; {lines}"),
        );
        let mut nginx = start_with(node(&store, &http).workers(2));
        wait_until_up(&nginx);
        visit(&mut nginx);
    }
}

/// The line of the `count`th call, once that has ended.
fn logged(nginx: &Nginx, count: usize) -> String {
    nginx
        .wait_for_lines("calls.log", count)
        .swap_remove(count - 1)
}
