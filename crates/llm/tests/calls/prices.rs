use limit_id_llm::Format::*;
use limit_id_llm::{Prices, Tier, Usage};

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

fn plain(input: u64, output: u64) -> Usage {
    Usage {
        input,
        output,
        ..Usage::default()
    }
}

#[test]
fn a_call_costs_the_sum_of_its_parts_rounded_up_to_a_millionth() {
    let prices = Prices::parse(format!("\u{feff}{FILE}").as_bytes()).unwrap();
    let in_tier = |usage, name: &str| Usage {
        tier: Some(Tier::named(name.as_bytes())),
        ..usage
    };
    let cached = Usage {
        cache_reads: 500,
        cache_writes: 300,
        long_cache_writes: 100,
        ..plain(1000, 10)
    };
    for (model, usage, asked, millionths) in [
        ("small", plain(1000, 100), "", 210),
        ("small", plain(1, 0), "", 1),
        ("small", cached, "", 156),
        ("large", cached, "", 600 + 150 + 800 + 600 + 150),
        ("large", plain(200_000, 1), "", 600_015),
        ("large", plain(200_001, 1), "", 1_200_026),
        ("large", plain(10, 1), "priority", 65),
        ("large", plain(200_001, 1), "priority", 2_000_030),
        ("large", in_tier(plain(10, 1), "default"), "priority", 45),
        ("large", in_tier(plain(10, 1), "flex"), "", 25),
        ("large", plain(10, 1), "flex", 45),
        ("stepped", plain(1000, 1), "", 1002),
        ("stepped", plain(1001, 1), "", 5013),
    ] {
        let price = prices.find(model, Completions, None).unwrap();
        assert_eq!(
            price.of(&usage, Tier::named(asked.as_bytes())),
            millionths,
            "{model} {usage:?} {asked}"
        );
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
                .of(&plain(1000, 0), Tier::default()),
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
