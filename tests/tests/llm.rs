//! Zones with `unit=`, in front of a stand-in for a model.

mod beside;
mod config_errors;
mod example;
mod payers;
mod places;
mod refusals;
mod requests;
mod sdks;
mod streams;
mod without_usage;

use limit_id_tests::{Config, Nginx, Request, model};

const PRICES: &str = r#"{
    "small": {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "cache_read_input_token_cost": 1e-7},
    "large": {"input_cost_per_token": 1e-5, "output_cost_per_token": 2e-5}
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
             location /limits/ {{ limit_id off; limit_id_api; }}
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

/// In the zone's unit.
fn spent(nginx: &Nginx) -> serde_json::Value {
    nginx
        .send(Request::get("/limits/zones/z/keys/ip:127.0.0.1"))
        .json()["spent"]
        .clone()
}

/// The line of the `count`th call, once that has ended.
fn logged(nginx: &Nginx, count: usize) -> String {
    nginx
        .wait_for_lines("calls.log", count)
        .swap_remove(count - 1)
}
