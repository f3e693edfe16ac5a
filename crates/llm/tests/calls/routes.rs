use limit_id_llm::Format::*;
use limit_id_llm::Route::{self, *};
use limit_id_llm::{is_signed, needs_identity};

fn route<'p>(method: &str, path: &'p str, header: (&str, &str)) -> Route<'p> {
    Route::of(
        method.as_bytes(),
        path.as_bytes(),
        [(header.0.as_bytes(), header.1.as_bytes())].into_iter(),
    )
}

#[test]
fn the_ending_of_a_path_tells_the_format_and_some_paths_the_model() {
    for (path, expected) in [
        ("/v1/chat/completions", Metered(Completions, None)),
        ("/groq/v1/Chat/Completions/", Metered(Completions, None)),
        ("/v1/chat/completions;/cancel", Metered(Completions, None)),
        (
            "/openai/deployments/mine/chat/completions",
            Metered(Completions, Some("mine")),
        ),
        ("/v1/responses", Metered(Responses, None)),
        ("/v1/embeddings", Metered(Embeddings, None)),
        ("/v1/messages", Metered(Messages, None)),
        ("/v2/chat", Metered(Messages, None)),
        ("/api/chat", Metered(Ollama, None)),
        (
            "/v1beta/models/flash:streamGenerateContent",
            Metered(Gemini, Some("flash")),
        ),
        (
            "/model/arn:aws:bedrock:::profile/us.nova-v1:0/converse",
            Metered(Bedrock, Some("arn:aws:bedrock:::profile/us.nova-v1:0")),
        ),
        ("/v1/messages/count_tokens", Free),
        ("/v1beta/models/flash:countTokens", Free),
        ("/v1/responses/resp_1/cancel", Free),
        ("/v1/images/generations", Other),
        ("/v1/images/generations?/cancel", Other),
        ("/v1/messages/batches", Other),
        ("/model/nova/converse-stream", Other),
        ("/é", Other),
    ] {
        assert_eq!(route("POST", path, ("", "")), expected, "{path}");
    }
}

#[test]
fn reading_is_free_unless_it_turns_into_something_else() {
    for (method, header, expected) in [
        ("GET", ("", ""), Free),
        ("DELETE", ("Upgrade", "h2c"), Free),
        ("GET", ("upgrade", "WebSocket"), Other),
        ("GET", ("X-HTTP-Method-Override", "POST"), Other),
        ("PUT", ("", ""), Other),
    ] {
        assert_eq!(
            route(method, "/v1/responses", header),
            expected,
            "{method} {header:?}"
        );
    }
}

#[test]
fn a_signature_is_told_from_a_bearer_token() {
    let signed =
        |name: &str, value: &str| is_signed(b"", [(name.as_bytes(), value.as_bytes())].into_iter());
    assert!(
        signed("Authorization", "AWS4-HMAC-SHA256 Credential=a")
            && signed("content-digest", "sha-256=:a:")
    );
    assert!(!signed("Authorization", "Bearer aws-hmac-key"));
    assert!(
        needs_identity(b"gzip, br")
            && needs_identity(b"*")
            && !needs_identity(b"gzip;q=1, Deflate")
    );
}
