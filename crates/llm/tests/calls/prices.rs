use limit_id_llm::Format::*;
use limit_id_llm::{CacheLife, Format, Label, Meter, Prices, SearchSize, Service};
use serde_json::{Value, json};

const FILE: &str = r#"{
    "sample_spec": {"input_cost_per_token": "what one costs"},
    "small": {"input_cost_per_token": 1.5e-7, "output_cost_per_token": 6e-7, "max_tokens": 16384},
    "large": {
        "input_cost_per_token": 3e-6, "output_cost_per_token": 1.5e-5,
        "cache_read_input_token_cost": 3e-7, "cache_creation_input_token_cost": 4e-6,
        "cache_creation_input_token_cost_above_1hr": 6e-6,
        "input_cost_per_token_above_200k_tokens": 6e-6, "output_cost_per_token_above_200k_tokens": 2e-5,
        "input_cost_per_token_priority": 5e-6, "input_cost_per_token_flex": 1e-6,
        "input_cost_per_token_above_200k_tokens_priority": 1e-5
    },
    "stepped": {"tiered_pricing": [
        {"range": [0, 1000.0], "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6},
        {"range": [1000.0, 9000], "input_cost_per_token": 5e-6, "output_cost_per_token": 8e-6}]},
    "vectors": {"input_cost_per_token": 2e-8},
    "pictures": {"output_cost_per_image": 0.04},
    "gemini/flash": {"input_cost_per_token": 1e-6, "output_cost_per_token": 0},
    "reseller/flash": {"input_cost_per_token": 2e-6, "output_cost_per_token": 0}
}"#;

/// Prices here are whole millionths of a dollar.
const MORE: &str = r#"{
    "cheap": {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6},
    "dear": {"input_cost_per_token": 1e-5, "output_cost_per_token": 2e-5},
    "us.maker.cheap": {"input_cost_per_token": 2e-6, "output_cost_per_token": 4e-6},
    "us.maker.dear": {"input_cost_per_token": 2e-5, "output_cost_per_token": 4e-5},
    "latest": {"alias_of": "newest"}, "newest": {"alias_of": "dear"}, "circle": {"alias_of": "circle"},
    "model-router": {"input_cost_per_token": 3e-6, "output_cost_per_token": 0},
    "rich": {
        "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6, "cache_read_input_token_cost": 0,
        "cache_creation_input_token_cost": 3e-6, "cache_creation_input_token_cost_above_1hr": 4e-6,
        "cache_creation_input_token_cost_above_12hr": 5e-6, "input_cost_per_token_priority": 6e-6,
        "input_cost_per_audio_token": 8e-6, "cache_read_input_audio_token_cost": 2e-6, "input_cost_per_image_token": 7e-6,
        "output_cost_per_audio_token": 5e-5, "output_cost_per_image_token": 3e-5, "output_cost_per_reasoning_token": 9e-6,
        "search_context_cost_per_query": {"search_context_size_low": 0.005, "search_context_size_medium": 0.01},
        "google_maps_grounding_cost_per_query": 0.025, "file_search_cost_per_1k_calls": 2.5,
        "provider_specific_entry": {"fast": 2, "us": 1.1}, "regional_endpoint_uplift_multiplier": 1.5,
        "regional_processing_uplift_multiplier_eu": 1.2
    },
    "gpt-image-1": {"input_cost_per_token": 5e-6, "input_cost_per_image_token": 1e-5, "output_cost_per_image_token": 4e-5},
    "ranker": {"input_cost_per_token": 0, "input_cost_per_query": 0.002},
    "resold": {"litellm_provider": "openrouter", "input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6},
    "timed": {
        "input_cost_per_token": 4e-6, "output_cost_per_token": 0,
        "off_peak_pricing": {"input_cost_per_token": 1e-6, "windows": [{"hours_utc": ["22:00-02:00"], "weekdays": [5]}]},
        "scheduled_pricing": [{"effective_at": "1970-01-05T00:00:00Z", "input_cost_per_token": 8e-6}]
    }
}"#;

struct Call<'c> {
    list: &'c str,
    format: Format,
    service: Service,
    date: u64,
}

fn call() -> Call<'static> {
    Call {
        list: MORE,
        format: Responses,
        service: Service::default(),
        date: 0,
    }
}

fn asking(change: impl FnOnce(&mut Service)) -> Call<'static> {
    let mut call = call();
    change(&mut call.service);
    call
}

impl Call<'_> {
    fn cost(&self, model: &str, response: &Value) -> (u64, Option<&'static str>) {
        let prices = Prices::parse(self.list.as_bytes()).unwrap();
        let mut meter = Meter::new(b"", false);
        meter.read(response.to_string().as_bytes());
        let price = prices.find(model, self.format, None).unwrap();
        let cost = price.of(&meter.receipt(), &self.service, self.date);
        (cost.millionths, cost.unpriced)
    }

    #[track_caller]
    fn costs(&self, model: &str, response: Value, millionths: u64) {
        assert_eq!(
            self.cost(model, &response),
            (millionths, None),
            "{response}"
        );
    }
}

/// 100 tokens of input and 10 of output, with further members in the usage and beside it.
fn response(mut usage: Value, mut beside: Value) -> Value {
    usage["input_tokens"] = 100.into();
    usage["output_tokens"] = 10.into();
    beside["usage"] = usage;
    beside
}

fn using(usage: Value) -> Value {
    response(usage, json!({}))
}

fn with(beside: Value) -> Value {
    response(json!({}), beside)
}

#[test]
fn a_call_costs_the_sum_of_its_parts_rounded_up_to_a_millionth() {
    let list = &format!("\u{feff}{FILE}");
    let plain = |input: u64, output: u64| json!({"input_tokens": input, "output_tokens": output});
    let in_tier =
        |tier: &str| json!({"input_tokens": 10, "output_tokens": 1, "service_tier": tier});
    let cached = json!({
        "input_tokens": 200, "output_tokens": 10, "cache_read_input_tokens": 500, "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_1h_input_tokens": 100},
    });
    for (model, usage, asked, millionths) in [
        ("small", plain(1000, 100), "", 210),
        ("small", plain(1, 0), "", 1),
        ("small", cached.clone(), "", 156),
        ("large", cached, "", 600 + 150 + 800 + 600 + 150),
        ("large", plain(200_000, 1), "", 600_015),
        ("large", plain(200_001, 1), "", 1_200_026),
        ("large", plain(10, 1), "priority", 65),
        ("large", plain(200_001, 1), "priority", 2_000_030),
        ("large", in_tier("default"), "priority", 45),
        ("large", in_tier("flex"), "", 25),
        ("large", in_tier("fast"), "", 65),
        ("large", plain(10, 1), "flex", 45),
        ("stepped", plain(1000, 1), "", 1002),
        ("stepped", plain(1001, 1), "", 5013),
    ] {
        let call = Call {
            list,
            ..asking(|it| it.tier = Label::named(asked.as_bytes()))
        };
        assert_eq!(
            call.cost(model, &json!({"usage": usage})).0,
            millionths,
            "{model} {usage} {asked}"
        );
    }
}

#[test]
fn each_kind_of_token_has_its_own_price_in_each_format() {
    for (usage, millionths) in [
        (
            json!({"input_tokens_details": {"audio_tokens": 50}}),
            50 + 400 + 20,
        ),
        (
            json!({"input_tokens_details": {"image_tokens": 50}}),
            50 + 350 + 20,
        ),
        (
            json!({"output_tokens_details": {"audio_tokens": 4, "reasoning_tokens": 5}}),
            100 + 200 + 45 + 2,
        ),
        (
            json!({"input_tokens_details": {"cache_write_tokens": 30, "cache_write_tokens_details": {"ttl_12h_tokens": 10}}}),
            70 + 60 + 50 + 20,
        ),
        (
            json!({"cacheWriteInputTokens": 30, "cacheDetails": [{"ttl": "1h", "inputTokens": 10}, {"ttl": "5m", "inputTokens": 20}]}),
            100 + 40 + 60 + 20,
        ),
        (
            json!({"billed_units": {"input_tokens": 7, "output_tokens": 9}}),
            7 + 18,
        ),
    ] {
        call().costs("rich", using(usage), millionths);
    }
    let of = |modality: &str, count: u64| json!({"modality": modality, "tokenCount": count});
    let gemini = json!({"usageMetadata": {
        "promptTokenCount": 100, "promptTokensDetails": [of("AUDIO", 60), of("TEXT", 40)],
        "cachedContentTokenCount": 20, "cacheTokensDetails": [of("AUDIO", 20)],
        "candidatesTokenCount": 10, "candidatesTokensDetails": [of("IMAGE", 10)],
        "thoughtsTokenCount": 2, "trafficType": "ON_DEMAND_PRIORITY",
    }});
    call().costs("rich", gemini, 240 + 320 + 40 + 300 + 18);
    let of_format = |format| Call { format, ..call() };
    of_format(Images).costs(
        "gpt-image-1",
        using(json!({"input_tokens_details": {"image_tokens": 60}})),
        200 + 600 + 400,
    );
    of_format(Transcription).costs("rich", using(json!({})), 800 + 20);
    of_format(Rerank).costs(
        "ranker",
        json!({"meta": {"billed_units": {"search_units": 3}}}),
        6000,
    );
}

#[test]
fn speed_and_region_raise_the_tokens_and_not_the_fees() {
    let searched = json!({"speed": "fast", "inference_geo": "us", "server_tool_use": {"web_search_requests": 1}});
    call().costs("rich", using(searched), 264 + 10_000);
    let fast = asking(|it| it.is_fast = true);
    fast.costs("rich", using(json!({})), 240);
    fast.costs("rich", using(json!({"speed": "standard"})), 120);
    fast.costs(
        "rich",
        with(json!({"metadata": {"speed": "standard"}})),
        240,
    );
    for (region, millionths) in [("global", 120), ("eu", 144), ("us-east5", 180)] {
        asking(|it| it.region = Label::named(region.as_bytes())).costs(
            "rich",
            using(json!({})),
            millionths,
        );
    }
}

#[test]
fn the_tools_that_a_provider_runs_pay_their_fees() {
    let search = |action: &str| json!({"type": "web_search_call", "action": {"type": action}});
    let output = json!([search("search"), search("open_page"), search("search"), {"type": "file_search_call"}]);
    let grounded = |sources: Value| {
        let metadata =
            json!({"webSearchQueries": ["a", "b".repeat(500)], "groundingChunks": sources});
        with(json!({"candidates": [{"groundingMetadata": metadata}]}))
    };
    for (response, fees) in [
        (
            using(json!({"server_tool_use": {"web_search_requests": 10}})),
            100_000,
        ),
        (
            using(
                json!({"server_side_tool_usage_details": {"web_search_calls": 2, "x_search_calls": 1}}),
            ),
            30_000,
        ),
        (using(json!({"search_context_size": "low"})), 5000),
        (with(json!({"output": output})), 22_500),
        (
            json!({"response": with(json!({"output": output, "tool_usage": {"web_search": {"num_requests": 5}}}))}),
            52_500,
        ),
        (
            with(json!({"tool_usage": {"image_gen": {"input_tokens": 2, "output_tokens": 100}}})),
            4010,
        ),
        (
            with(
                json!({"choices": [{"message": {"executed_tools": [{"type": "search"}, {"type": "search", "output": "a"}]}}]}),
            ),
            10_000,
        ),
        (grounded(json!([{"web": {}}])), 10_000),
        (grounded(json!([{"maps": {}}])), 25_000),
    ] {
        call().costs("rich", response, 120 + fees);
    }
    let list = &MORE.replace(
        r#""google_maps"#,
        r#""web_search_billing_unit": "per_query", "google_maps"#,
    );
    Call { list, ..call() }.costs("rich", grounded(json!([])), 20_120);
    let may_search = asking(|it| it.search = Some(SearchSize::Low));
    may_search.costs("rich", using(json!({})), 120);
    Call {
        format: Completions,
        ..may_search
    }
    .costs("rich", using(json!({})), 5120);
}

#[test]
fn a_step_that_names_its_model_is_priced_as_that_model() {
    let step = |kind: &str, model: Option<&str>| json!({"type": kind, "model": model, "input_tokens": 100, "output_tokens": 10});
    let advisor = step("advisor_message", Some("dear"));
    let advised = using(
        json!({"iterations": [step("message", None), advisor, step("message", Some("cheap"))]}),
    );
    call().costs("cheap", advised.clone(), 120 + 1200 + 120);
    call().costs("us.maker.cheap", advised, 2 * (120 + 1200 + 120));
    call().costs("cheap", using(json!({"iterations": [advisor]})), 120 + 1200);
    let models = json!([{"model": "dear", "usage": {"prompt_tokens": 1}}, {"model": "cheap", "usage": {"prompt_tokens": 2}}]);
    call().costs(
        "cheap",
        with(json!({"usage_breakdown": {"models": models}})),
        12,
    );
}

#[test]
fn the_model_of_the_response_counts_if_it_is_dearer_or_the_request_named_none_with_a_price() {
    let by = |model: &str| with(json!({"model": model}));
    call().costs("cheap", by("dear"), 1200);
    call().costs("cheap", by("dear-2026-08-07"), 1200);
    call().costs("cheap", by("unknown"), 120);
    call().costs("dear", by("cheap"), 1200);
    call().costs("latest", by(""), 1200);
    call().costs("model-router", by("cheap"), 300 + 120);
    let list = &MORE.replace("\"dear\":", "\"default\":");
    let with_default = Call { list, ..call() };
    with_default.costs("deployment", by("cheap"), 120);
    with_default.costs("circle", by("unknown"), 1200);
    with_default.costs("model-router", by("unknown"), 300 + 1200);
}

#[test]
fn a_stated_cost_is_the_bill_of_a_provider_that_is_known_for_it_and_else_the_least() {
    for (usage, millionths) in [
        (json!({"cost": 0.0005}), 500),
        (
            json!({"cost": {"request_cost": 1, "total_cost": 0.0005}}),
            500,
        ),
        (json!({"cost_in_usd_ticks": 5_000_000}), 500),
        (
            json!({"cost": 0.0001, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.0004}}),
            500,
        ),
        (json!({"cost": 0.00005}), 120),
    ] {
        call().costs("cheap", using(usage), millionths);
    }
    call().costs("resold", using(json!({"cost": 0.00005})), 50);
}

#[test]
fn a_price_may_depend_on_the_hour_and_the_date() {
    // From a Thursday.
    for (hours, millionths) in [(23, 400), (25, 100), (30, 400), (47, 100), (100, 800)] {
        Call {
            date: hours * 3600,
            ..call()
        }
        .costs("timed", using(json!({})), millionths);
    }
}

#[test]
fn what_is_billed_and_has_no_price_is_named() {
    let advisor = json!({"type": "advisor_message", "model": "unknown", "input_tokens": 1});
    for (model, response, millionths, what) in [
        (
            "cheap",
            using(json!({"input_tokens_details": {"audio_tokens": 5}})),
            120,
            "input_cost_per_audio_token",
        ),
        (
            "cheap",
            using(json!({"server_tool_use": {"web_search_requests": 1}})),
            120,
            "search_context",
        ),
        ("cheap", using(json!({"speed": "fast"})), 120, "speed"),
        (
            "cheap",
            using(json!({"service_tier": "priority"})),
            120,
            "tier",
        ),
        (
            "cheap",
            using(json!({"iterations": [advisor]})),
            121,
            "model",
        ),
        (
            "cheap",
            with(json!({"output": [{"type": "code_interpreter_call"}]})),
            120,
            "code_interpreter",
        ),
        (
            "cheap",
            with(json!({"output": [{"type": "image_generation_call"}]})),
            120,
            "tool",
        ),
        (
            "model-router",
            with(json!({"model": "unknown"})),
            300,
            "model",
        ),
    ] {
        let (cost, unpriced) = call().cost(model, &response);
        assert!(
            cost == millionths && unpriced.is_some_and(|it| it.contains(what)),
            "{cost} {unpriced:?} {response}"
        );
    }
}

#[test]
fn the_most_is_for_the_dearest_tokens_that_the_request_allows() {
    let prices = Prices::parse(MORE.as_bytes()).unwrap();
    for (model, call, millionths) in [
        ("cheap", call(), 120),
        ("rich", call(), 100 + 300),
        ("rich", asking(|it| it.speaks = true), 100 + 500),
        ("rich", asking(|it| it.is_fast = true), 800),
        (
            "rich",
            asking(|it| it.tier = Label::named(b"priority")),
            600 + 300,
        ),
        ("rich", asking(|it| it.cache = CacheLife::Hour), 400 + 300),
        (
            "rich",
            asking(|it| it.search = Some(SearchSize::High)),
            10_400,
        ),
        ("timed", call(), 800),
        ("model-router", call(), 300 + 400),
    ] {
        let price = prices.find(model, Responses, None).unwrap();
        assert_eq!(price.most(100, 10, &call.service), millionths, "{model}");
    }
}

#[test]
fn a_model_is_found_by_its_name_then_under_a_provider_then_as_the_default() {
    let with_default = FILE.replace("\"small\"", "\"default\"");
    let cost = |file: &str, model, format| {
        let (provider, model) =
            str::split_once(model, ' ').map_or((None, model), |(its, model)| (Some(its), model));
        Some(
            Prices::parse(file.as_bytes())
                .unwrap()
                .find(model, format, provider)?
                .most(1000, 0, &Service::default()),
        )
    };
    assert_eq!(
        [
            cost(FILE, "flash", Gemini),
            cost(FILE, "reseller flash", Gemini)
        ],
        [Some(1000), Some(2000)]
    );
    let with_one_provider = FILE.replace("reseller/flash", "other");
    assert_eq!(
        [
            cost(FILE, "flash", Completions),
            cost(&with_one_provider, "flash", Completions)
        ],
        [None, Some(1000)]
    );
    assert_eq!(cost(FILE, "vectors", Embeddings), Some(20));
    assert_eq!(cost(FILE, "models/flash", Gemini), Some(1000));
    assert_eq!(
        cost(
            &FILE.replace("\"small\"", "\"ft:small\""),
            "ft:small:acme::1",
            Completions
        ),
        Some(150)
    );
    assert_eq!(
        cost(
            r#"{"home/free": {"input_cost_per_token": 0, "output_cost_per_token": 0}}"#,
            "free",
            Completions
        ),
        None
    );
    let prices = Prices::parse(with_default.as_bytes()).unwrap();
    assert!(prices.is_billed_without_tokens("pictures", Images, None));
    for model in ["unknown", "pictures", "vectors", "sample_spec", ""] {
        assert_eq!(
            [
                cost(FILE, model, Completions),
                cost(&with_default, model, Completions)
            ],
            [None, Some(150)]
        );
    }
}

#[test]
fn a_bad_file_names_the_entry_and_the_member() {
    for (from, to, words) in [
        ("1.5e-7", "\"0.15\"", ["\"small\"", "input_cost_per_token"]),
        ("1.5e-7", "2500", ["\"small\"", "one token"]),
        (
            "3e-7",
            "-3e-7",
            ["\"large\"", "cache_read_input_token_cost"],
        ),
        ("[0, 1000.0]", "7", ["\"stepped\"", "range"]),
        (
            r#"{"output_cost_per_image": 0.04}"#,
            "4",
            ["\"pictures\"", "object"],
        ),
        ("16384}", "16384,}", ["JSON", "line 3"]),
        (FILE, "{}", ["no entry", "input_cost_per_token"]),
    ] {
        let why = Prices::parse(FILE.replace(from, to).as_bytes())
            .err()
            .unwrap();
        assert!(words.iter().all(|word| why.contains(word)), "{why}");
    }
}
