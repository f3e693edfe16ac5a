use limit_id_tests::model::chat;
use limit_id_tests::{Example, Request};
use serde_json::json;

#[test]
fn llm_conf_does_what_its_comment_says() {
    let Example { nginx, .. } = &Example::start_with_stand_in("llm.conf");
    let stream = nginx.send(chat(json!({"model": "large", "stream": true})).bearer("alice-key"));
    assert!(
        stream.text().ends_with("\"stop\"}]}\n\ndata: [DONE]\n\n"),
        "{}",
        stream.text()
    );
    assert_eq!(
        nginx.send("/limits/zones/spend/keys/user:alice").json()["spent"],
        0.006
    );
    let own = nginx.send(Request::get("/me").bearer("alice-key")).json();
    let spend = &own["zones"]["spend"];
    assert_eq!(
        json!([spend["limit"], spend["spent"], spend["unit"]]),
        json!([20.0, 0.006, "usd"])
    );
    assert_eq!(nginx.status(Request::get("/me").bearer("invented")), 401);
    let too_large = chat(json!({"model": "large", "max_tokens": 2_000_000})).bearer("bob-key");
    let fitted = nginx.send(too_large);
    assert_eq!(fitted.number("X-RateLimit-Max-Output"), 1_333_332);
    assert_eq!(fitted.json()["usage"]["completion_tokens"], 200);
    assert_eq!(nginx.status(chat(json!({})).bearer("invented")), 401);
    // Two workers write their lines in any order.
    let lines = nginx.wait_for_lines("logs/access.log", 6);
    assert!(
        lines
            .iter()
            .any(|it| it.ends_with("user:alice 200 \"large\" in=1000 cached=0 out=200 usd=0.006")),
        "{lines:?}"
    );
}
