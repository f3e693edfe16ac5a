use limit_id_identity::body::Unreadable::{self, *};
use limit_id_llm::Format::{self, *};
use limit_id_llm::{Ask, CacheLife, Label, SearchSize, Service, Splice, lower_cap};
use serde_json::json;

/// The names of a long text are read in another way.
fn read(format: Format, body: &str) -> Result<Ask<'static>, Unreadable> {
    let settings = |it: Result<Ask<'static>, _>| it.map(|ask| Ask { input: 0, ..ask });
    let ask = read_once(format, body);
    assert_eq!(
        settings(read_once(format, &(body.to_owned() + &" ".repeat(20_000)))),
        settings(ask)
    );
    ask
}

fn read_once(format: Format, body: &str) -> Result<Ask<'static>, Unreadable> {
    Ask::read(
        format,
        b"",
        body.as_bytes(),
        "max_completion_tokens",
        |model| Ok(model.to_owned().leak()),
    )
}

fn input(content: serde_json::Value) -> u64 {
    read(
        Completions,
        &json!({"messages": [{"content": content}]}).to_string(),
    )
    .unwrap()
    .input
}

#[test]
fn the_most_output_is_the_formats_own_cap_times_its_choices() {
    for (format, body, most) in [
        (Completions, r#"{"max_tokens":10,"n":3}"#, 30),
        (
            Completions,
            r#"{"max_tokens":10,"max_completion_tokens":20.0,"n":null}"#,
            20,
        ),
        (
            Completions,
            r#"{"max_tokens":10,"best_of":4,"n":2,"prompt":["a","b"]}"#,
            80,
        ),
        (Completions, r#"{"max_tokens":10,"prompt":[1,2,3]}"#, 10),
        (
            Completions,
            r#"{"n":2,"max_output_tokens":1,"options":{"num_predict":1}}"#,
            1000,
        ),
        (Completions, r#"{"max_tokens":-1}"#, 500),
        (
            Completions,
            r#"{"max_tokens":1e300,"n":1e300}"#,
            1_000_000_000_000,
        ),
        (
            Completions,
            r#"{"max_\u0074okens":7,"messages":[{"max_tokens":1}]}"#,
            7,
        ),
        (Responses, r#"{"max_output_tokens":16,"max_tokens":1}"#, 16),
        (Completions, r#"{"max_tokens":10,"n_cmpl":3}"#, 30),
        (Completions, r#"{"max_tokens":10,"n_predict":-1}"#, 500),
        (Invoke, r#"{"max_gen_len":7}"#, 7),
        (Invoke, r#"{"textGenerationConfig":{"maxTokenCount":7}}"#, 7),
        (Images, r#"{"n":3}"#, 1500),
        (Rerank, r#"{"query":"a","documents":["b"]}"#, 0),
        (Ollama, r#"{"model":"a","messages":[ ],"keep_alive":0}"#, 0),
        (Embeddings, r#"{"input":"a"}"#, 0),
        (Messages, r#"{"max_tokens":64}"#, 64),
        (
            Gemini,
            r#"{"generationConfig":{"maxOutputTokens":5,"candidateCount":2}}"#,
            10,
        ),
        (
            Gemini,
            r#"{"generation_config":{"max_output_tokens":5,"candidate_count":3}}"#,
            15,
        ),
        (Ollama, r#"{"prompt":"a","options":{"num_predict":9}}"#, 9),
        (
            Ollama,
            r#"{"messages":[{}],"options":{"num_predict":-2},"max_tokens":1}"#,
            500,
        ),
        (Bedrock, r#"{"inferenceConfig":{"maxTokens":33}}"#, 33),
    ] {
        assert_eq!(
            read(format, body).map(|ask| ask.most_output(500)),
            Ok(most),
            "{body}"
        );
    }
}

#[test]
fn a_setting_that_servers_might_read_differently_is_refused() {
    for (format, body, why) in [
        (
            Completions,
            r#"{"model":"a","model":"a"}"#,
            Repeated("model"),
        ),
        (
            Completions,
            r#"{"model":"a","Model":"b"}"#,
            Repeated("model"),
        ),
        (
            Completions,
            r#"{"stream":false,"ſtream":true}"#,
            Repeated("stream"),
        ),
        (Completions, r#"{"MAX_TOKENS":1}"#, Mistyped("max_tokens")),
        (Completions, r#"{"max_tokens":"9"}"#, Mistyped("max_tokens")),
        (Completions, r#"{"max_tokens":-5}"#, Mistyped("max_tokens")),
        (Completions, r#"{"n":1.5}"#, Mistyped("n")),
        (Completions, r#"{"stream":1}"#, Mistyped("stream")),
        (
            Completions,
            r#"{"stream":true,"stream_options":[]}"#,
            Mistyped("stream_options"),
        ),
        (Completions, r#"{"model":["a"]}"#, Mistyped("model")),
        (Completions, r#"{"model":"a\nb"}"#, Mistyped("model")),
        (
            Gemini,
            r#"{"generationConfig":{},"generation_config":{}}"#,
            Repeated("generationConfig"),
        ),
        (
            Gemini,
            r#"{"generationConfig":{"maxOutputTokens":1,"max_output_tokens":9}}"#,
            Repeated("maxOutputTokens"),
        ),
        (
            Ollama,
            r#"{"options":{"num_predict":1,"num_predict":9}}"#,
            Repeated("num_predict"),
        ),
        (Completions, "[{}]", NotAnObject),
        (Completions, "", NotAnObject),
        (Completions, "{} {}", MalformedJson { line: 1, column: 4 }),
        (Completions, "{\0\"\0", NotUtf8),
        (
            Completions,
            &format!("{{\"a\":{}", "[".repeat(200)),
            TooDeep,
        ),
    ] {
        assert_eq!(read(format, body), Err(why), "{body}");
    }
}

#[test]
fn a_stream_is_made_to_ask_for_its_usage_and_nothing_else_changes() {
    let spliced = |format, body: &str| {
        let Splice { start, end, text } = read(format, body).unwrap().splice?;
        Some([&body[..start], text, &body[end..]].concat())
    };
    for (options, expected) in [
        ("null", r#"{"include_usage":true}"#),
        ("{ }", r#"{"include_usage":true }"#),
        (r#"{"x":1}"#, r#"{"include_usage":true,"x":1}"#),
        (r#"{"include_usage": false}"#, r#"{"include_usage": true}"#),
        (r#"{"include_usage":null}"#, r#"{"include_usage":true}"#),
    ] {
        let body =
            |options| format!("\u{feff}{{\"stream\": true, \"stream_options\": {options} }}");
        assert_eq!(spliced(Completions, &body(options)), Some(body(expected)));
    }
    let asked = "\n{\"stream_options\":{\"include_usage\":true}, \"stream\":true}";
    assert_eq!(
        spliced(Completions, "\n{ \"stream\":true}").as_deref(),
        Some(asked)
    );
    for (format, body) in [
        (Completions, asked),
        (Completions, r#"{"stream":false}"#),
        (Messages, r#"{"stream":true}"#),
    ] {
        assert_eq!(spliced(format, body), None);
    }
}

#[test]
fn input_is_estimated_by_its_text_however_that_is_escaped() {
    let (english, chinese) = (
        "Each user gets twenty dollars a month. ".repeat(100),
        "每位用户每月有二十美元的预算。".repeat(100),
    );
    assert!(
        (700..1000).contains(&input(json!(english)))
            && (1000..1500).contains(&input(json!(chinese)))
    );
    let escaped: String = chinese
        .encode_utf16()
        .map(|unit| format!("\\u{unit:04x}"))
        .collect();
    let ask = read(
        Completions,
        &format!(r#"{{"messages":[{{"content":"{escaped}"}}]}}"#),
    );
    assert_eq!(ask.unwrap().input, input(json!(chinese)));
    assert_eq!(
        read(
            Embeddings,
            &json!({"input": [vec![70_000; 300]]}).to_string()
        )
        .unwrap()
        .input,
        300
    );
}

#[test]
fn an_inline_file_counts_a_fixed_amount_and_a_prompt_cannot_pose_as_one() {
    let (base64, prose) = ("QUJD".repeat(100_000), "many words ".repeat(10_000));
    let url = format!("data:image/png;base64,{base64}");
    for file in [
        json!({"url": url}),
        json!({"data": base64}),
        json!({"file_data": url}),
        json!({"images": [base64]}),
        json!({"document_url": url}),
        json!({"video_url": {"url": url}}),
        json!({"input_audio": base64}),
        json!({"document": {"source": {"bytes": base64}}}),
    ] {
        assert!((1000..1010).contains(&input(file)));
    }
    for text in [
        json!(url),
        json!({"data": prose}),
        json!({"type": "tool_use", "input": {"data": base64}}),
        json!({"data": "字".repeat(30_000)}),
    ] {
        assert!(input(text) > 20_000);
    }
    let escaped = |text: &str| {
        let body = format!(r#"{{"messages":[{{"data":"{}"}}]}}"#, text.repeat(30_000));
        read(Messages, &body).unwrap().input
    };
    assert!(
        escaped(r"\u5b57") > 20_000
            && escaped(r"word\u0020") > 20_000
            && escaped(r"QU\u002BJ\/") < 1010
    );
}

#[test]
fn input_that_the_provider_keeps_or_fetches_is_told_from_words_about_it() {
    let part = |part: &str| format!(r#"{{"messages":[{{"content":[{part}]}}]}}"#);
    for (format, body) in [
        (Responses, r#"{"previous_response_id":"r"}"#),
        (Responses, r#"{"conversation":{"id":"c"}}"#),
        (Responses, r#"{"prompt":{"id":"p"}}"#),
        (Responses, r#"{"input":[{"id":"msg_1"}]}"#),
        (
            Responses,
            r#"{"input":[{"content":[{"file\u005fid":"f"}]}]}"#,
        ),
        (
            Responses,
            r#"{"input":[{"content":[{"file_url":"https:\/\/a"}]}]}"#,
        ),
        (Gemini, r#"{"cachedContent":"c"}"#),
        (
            Gemini,
            r#"{"contents":[{"parts":[{"fileData":{"fileUri":"gs://a"}}]}]}"#,
        ),
        (
            Completions,
            r#"{"extra_body":{"google":{"cached_content":"c"}}}"#,
        ),
        (Completions, r#"{"messages":[{"audio":{"id":"a"}}]}"#),
        (Completions, &part(r#"{"image_url":{"url":"https://a"}}"#)),
        (Completions, &part(r#"{"document_url":"https://a"}"#)),
        (
            Messages,
            &part(r#"{"source":{"type":"url","url":"https://a"}}"#),
        ),
        (Bedrock, &part(r#"{"video":{"source":{"s3Location":{}}}}"#)),
    ] {
        assert!(read(format, body).unwrap().has_unseen_input, "{body}");
    }
    for (format, body) in [
        (
            Responses,
            r#"{"previous_response_id":null,"conversation":""}"#,
        ),
        (Responses, r#"{"input":[{"id":"msg_1","content":"a"}]}"#),
        (
            Completions,
            r#"{"metadata":{"file_id":"f"},"prompt":"https://a"}"#,
        ),
        (
            Completions,
            &part(r#"{"image_url":{"url":"data:image/png;base64,QUJD"}}"#),
        ),
        (
            Messages,
            &part(r#"{"input":{"url":"https://a","file_id":"f"}}"#),
        ),
        (
            Messages,
            &part(r#"{"source":"https://a","content":[{"url":"https://a"}]}"#),
        ),
        (Messages, r#"{"tools":[{"input_schema":{"file_id":{}}}]}"#),
    ] {
        assert!(!read(format, body).unwrap().has_unseen_input, "{body}");
    }
}

#[test]
fn tools_that_the_provider_runs_are_told_from_the_clients_own() {
    for (format, body, expected) in [
        (Completions, r#"{"web_search_options":{}}"#, true),
        (
            Completions,
            r#"{"plugins":[],"enable_search":false}"#,
            false,
        ),
        (
            Completions,
            r#"{"tools":[{"type":"function","function":{"type":"a"}}]}"#,
            false,
        ),
        (
            Responses,
            r#"{"tools":[{"type":"code_interpreter"}]}"#,
            true,
        ),
        (
            Responses,
            r#"{"tools":[{"type":"shell","environment":{"type":"local"}}]}"#,
            false,
        ),
        (
            Responses,
            r#"{"tools":[{"type":"shell","environment":{"type":"container_auto"}}]}"#,
            true,
        ),
        (
            Messages,
            r#"{"tools":[{"type":"web_search_20250305"}]}"#,
            true,
        ),
        (
            Messages,
            r#"{"tools":[{"type":"bash_20250124"},{"input_schema":{"type":"object"}}]}"#,
            false,
        ),
        (Messages, r#"{"mcp_servers":[{}]}"#, true),
        (Gemini, r#"{"tools":[{"googleSearch":{}}]}"#, true),
        (
            Gemini,
            r#"{"tools":[{"functionDeclarations":[{}],"googleSearch":null}]}"#,
            false,
        ),
        (
            Bedrock,
            r#"{"toolConfig":{"tools":[{"systemTool":{"name":"a"}}]}}"#,
            true,
        ),
        (
            Bedrock,
            r#"{"toolConfig":{"tools":[{"toolSpec":{"name":"a"}}]}}"#,
            false,
        ),
    ] {
        assert_eq!(
            read(format, body).unwrap().has_provider_tools,
            expected,
            "{body}"
        );
    }
}

#[test]
fn a_thinking_budget_is_found_in_each_format() {
    for (format, body) in [
        (
            Messages,
            r#"{"thinking":{"type":"enabled","budget_tokens":2000}}"#,
        ),
        (Messages, r#"{"thinking":{"token_budget":2000}}"#),
        (
            Completions,
            r#"{"thinking":true,"reasoning":{"max_tokens":2000}}"#,
        ),
        (
            Gemini,
            r#"{"generationConfig":{"thinkingConfig":{"thinking_budget":2000}}}"#,
        ),
        (
            Bedrock,
            r#"{"additionalModelRequestFields":{"thinking":{"budget_tokens":2000}}}"#,
        ),
    ] {
        let ask = read(format, body).unwrap();
        assert_eq!((ask.thinking_budget, ask.cap), (2000, None), "{body}");
    }
}

#[test]
fn each_higher_cap_is_lowered_and_a_call_without_one_gets_its_formats_own() {
    for (format, body, expected) in [
        (
            Completions,
            r#"{"max_tokens": 9e3,"n_predict":-1,"max_completion_tokens":7}"#,
            r#"{"max_tokens": 300,"n_predict":300,"max_completion_tokens":7}"#,
        ),
        (
            Completions,
            r#" {"max_tokens":null}"#,
            r#" {"most":300,"max_tokens":null}"#,
        ),
        (Completions, r#"{"most":null}"#, r#"{"most":300}"#),
        (Completions, r#"{"most":900}"#, r#"{"most":300}"#),
        (Responses, "{ }", r#"{"max_output_tokens":300 }"#),
        (
            Messages,
            r#"{"max_tokens":900,"fallbacks":[{"max_tokens":800},"a"]}"#,
            r#"{"max_tokens":300,"fallbacks":[{"max_tokens":300},"a"]}"#,
        ),
        (
            Gemini,
            r#"{"a":1}"#,
            r#"{"generationConfig":{"maxOutputTokens":300},"a":1}"#,
        ),
        (
            Gemini,
            r#"{"generation_config":{"a":1}}"#,
            r#"{"generation_config":{"maxOutputTokens":300,"a":1}}"#,
        ),
        (
            Gemini,
            r#"{"generationConfig":{"max_output_tokens":null}}"#,
            r#"{"generationConfig":{"max_output_tokens":300}}"#,
        ),
        (
            Ollama,
            r#"{"options":null}"#,
            r#"{"options":{"num_predict":300}}"#,
        ),
        (
            Bedrock,
            r#"{"inferenceConfig":{}}"#,
            r#"{"inferenceConfig":{"maxTokens":300}}"#,
        ),
        (Invoke, "{}", r#"{"max_gen_len":300}"#),
    ] {
        let mut fitted = body.to_owned();
        for splice in lower_cap(format, "meta.llama", body.as_bytes(), "most", 300).unwrap() {
            fitted.replace_range(splice.start..splice.end, &splice.text);
        }
        assert_eq!(fitted, expected);
    }
}

#[test]
fn what_changes_the_price_is_read() {
    let plain = Service::default();
    let tier = Service {
        tier: Label::named(b"flex"),
        ..plain
    };
    let searches = |size| Service {
        search: Some(size),
        ..plain
    };
    let caches = |cache| Service { cache, ..plain };
    for (format, body, expected) in [
        (Completions, r#"{"service_tier":"flex","speed":2}"#, tier),
        (Bedrock, r#"{"serviceTier":{"type":"flex"}}"#, tier),
        (
            Messages,
            r#"{"speed":"fast","inference_geo":"us"}"#,
            Service {
                is_fast: true,
                region: Label::named(b"us"),
                ..plain
            },
        ),
        (
            Messages,
            r#"{"system":[{"cache_control":{}}]}"#,
            caches(CacheLife::Minutes),
        ),
        (
            Messages,
            r#"{"tools":[{"cache_control":{"ttl":"1h"}}],"cache_control":{}}"#,
            caches(CacheLife::Hour),
        ),
        (
            Completions,
            r#"{"web_search_options":{}}"#,
            searches(SearchSize::Medium),
        ),
        (
            Responses,
            r#"{"tools":[{"search_context_size":"low","type":"web_search"}]}"#,
            searches(SearchSize::Low),
        ),
        (
            Gemini,
            r#"{"generationConfig":{"responseModalities":["AUDIO"]}}"#,
            Service {
                speaks: true,
                ..plain
            },
        ),
    ] {
        assert_eq!(read(format, body).unwrap().service, expected, "{body}");
    }
}
