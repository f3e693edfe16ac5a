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
        ("/v1/chat/completions", Some((Completions, None))),
        ("/groq/v1/Chat/Completions/", Some((Completions, None))),
        ("/v1/chat/completions;/cancel", Some((Completions, None))),
        (
            "/openai/deployments/mine/chat/completions",
            Some((Completions, Some("mine"))),
        ),
        ("/v1/responses", Some((Responses, None))),
        ("/v1/embeddings", Some((Embeddings, None))),
        ("/v1/messages", Some((Messages, None))),
        ("/v2/chat", Some((Messages, None))),
        ("/api/chat", Some((Ollama, None))),
        (
            "/v1beta/models/flash:streamGenerateContent",
            Some((Gemini, Some("flash"))),
        ),
        (
            "/model/arn:aws:bedrock:::profile/us.nova-v1:0/converse",
            Some((Bedrock, Some("arn:aws:bedrock:::profile/us.nova-v1:0"))),
        ),
        ("/model/nova/converse-stream", Some((Bedrock, Some("nova")))),
        ("/model/claude/invoke", Some((Invoke, Some("claude")))),
        (
            "/model/claude/invoke-with-response-stream",
            Some((Invoke, Some("claude"))),
        ),
        (
            "/model/titan-embed/invoke",
            Some((Embeddings, Some("titan-embed"))),
        ),
        (
            "/publishers/anthropic/models/claude@1:streamRawPredict",
            Some((Invoke, Some("claude@1"))),
        ),
        ("/v1/images/edits", Some((Images, None))),
        ("/v1/audio/transcriptions", Some((Transcription, None))),
        ("/v2/rerank", Some((Rerank, None))),
    ] {
        let found = match route("POST", path, ("", "")) {
            Metered(endpoint) => Some((endpoint.format, endpoint.model)),
            _ => None,
        };
        assert_eq!(found, expected, "{path}");
    }
    for (path, expected) in [
        ("/v1/moderations", Free),
        ("/publishers/anthropic/models/count-tokens:rawPredict", Free),
        ("/v1/messages/count_tokens", Free),
        ("/v1beta/models/flash:countTokens", Free),
        ("/v1/responses/resp_1/cancel", Free),
        ("/v1/audio/speech", Other),
        ("/v1/audio/speech?/cancel", Other),
        ("/v1/messages/batches", Other),
        ("/guardrail-checks/invoke", Other),
        ("/model/stability.sd3/invoke", Other),
        ("/model/nova/invoke-with-bidirectional-stream", Other),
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
