//! Our prices against LiteLLM's own cost function, over its whole list.

use crate::real_clients::output_of;
use limit_id_llm::{Format, Label, Meter, Prices, Service};
use limit_id_tests::repository_root;
use serde_json::{Value, json};
use std::process::Command;

/// Why a call may cost something else here. `is_more` says that we charge more than LiteLLM.
fn explanation(model: &str, entry: &Value, case: &str, is_more: bool) -> Option<&'static str> {
    let provider = entry["litellm_provider"].as_str()?;
    let has_fee =
        model.contains("-search") || model.contains("sonar") || model.ends_with("-online");
    Some(match (provider, case) {
        _ if ["gemini-exp-1206", "perplexity/perplexity/sonar"].contains(&model) => {
            "LiteLLM takes another entry of nearly the same name"
        }
        _ if !is_more => return None,
        _ if has_fee => {
            "LiteLLM's price for tokens lacks the fee that such a model has on each call"
        }
        ("fireworks_ai", "priority" | "long with priority") => "LiteLLM ignores the entry's tiers",
        ("perplexity", "long" | "written") => {
            "LiteLLM ignores the entry's prices for long input and cache writes"
        }
        _ => return None,
    })
}

#[test]
fn a_call_costs_what_litellm_says() {
    let theirs: Value = serde_json::from_str(&output_of(
        Command::new(repository_root().join("target/python-litellm/bin/python"))
            .arg(repository_root().join("tests/clients/litellm_costs.py")),
    ))
    .unwrap();
    let list = std::fs::read(theirs["list"].as_str().unwrap()).unwrap();
    let prices = Prices::parse(&list).unwrap();
    let entries: Value = serde_json::from_slice(&list).unwrap();
    let (mut calls, mut explained, mut unexplained) = (0, Vec::new(), Vec::new());
    for (model, costs) in theirs["costs"].as_object().unwrap() {
        let entry = &entries[entries[model]["alias_of"].as_str().unwrap_or(model)];
        let price = prices.find(model, Format::Responses, None).expect(model);
        for (title, dollars) in costs.as_object().unwrap() {
            let case = &theirs["cases"][title];
            let mut meter = Meter::new(b"", false);
            meter.read(json!({"usage": case["usage"]}).to_string().as_bytes());
            let region = Label::named(case["region"].as_str().unwrap_or_default().as_bytes());
            let service = Service {
                region,
                ..Service::default()
            };
            // LiteLLM applies announced changes as it loads its list.
            let date = entry
                .get("scheduled_pricing")
                .map_or(&case["date"], |_| &theirs["today"]);
            let ours = price.of(&meter.receipt(), &service, date.as_u64().unwrap());
            let excess = ours.millionths as f64 - dollars.as_f64().unwrap() * 1e6;
            calls += 1;
            // We round up.
            if (-0.01..1.01).contains(&excess) {
                continue;
            }
            match explanation(model, entry, title, excess > 0.0) {
                Some(why) => explained.push(why),
                None => unexplained.push(format!("{model}, {title}: {ours:?}, not ${dollars}")),
            }
        }
    }
    println!(
        "{} of {calls} calls agree",
        calls - explained.len() - unexplained.len()
    );
    explained.sort();
    for same in explained.chunk_by(|one, other| one == other) {
        println!("{} differ: {}", same.len(), same[0]);
    }
    assert!(unexplained.is_empty(), "{}", unexplained.join("\n"));
    assert!(calls > 20_000 && explained.len() * 100 <= calls);
}
