//! The configurations in the README and in `docs/` stop what they claim to, as they are written.

use crate::doc_snippets::nginx_blocks;
use limit_id_tests::{
    Config, Connection, Nginx, Port, Reply, Request, body, model, repository_root, token,
};
use serde_json::json;

/// The page's first block that has this text. Only its addresses and files are the test's own.
fn pasted(page: &str, text: &str) -> Nginx {
    let markdown = std::fs::read_to_string(repository_root().join(page)).unwrap();
    let mut blocks = nginx_blocks(&markdown).into_iter().map(|(_, block)| block);
    let mut block = blocks.find(|it| it.contains(text)).expect(text);
    if !block.contains("listen 8080;") {
        block = block.replacen("server {", "server { listen 8080;", 1);
    }
    let api = Port::reserve();
    for (written, own) in [
        ("listen 8080;", "%listen%;"),
        ("127.0.0.1:8079", &api.address().to_string()),
        ("127.0.0.1:3000", "%upstream%"),
        ("127.0.0.1:8000", "%upstream%"),
        ("http://app", "http://%upstream%"),
        ("https://id.example.com/jwks.json", "keys.json"),
        ("/etc/nginx/", ""),
        ("/var/lib/nginx/", ""),
    ] {
        block = block.replace(written, own);
    }
    // So a call of the stand-in's costs $17.
    let prices = r#"{"default": {"input_cost_per_token": 1, "output_cost_per_token": 1}}"#;
    let config = Config::new(block).file("prices.json", prices);
    config.file("keys.json", token::KEYS).start()
}

fn signed_for(name: &str) -> String {
    token::signed(&json!({"sub": name, "iss": "https://id.example.com", "aud": "api"}))
}

fn invented(path: &str, number: usize) -> Request {
    Request::get(path).bearer(&format!("invented{number}"))
}

fn login(path: &str, account: &str) -> Request {
    body::form(path, format!("username={account}"))
}

/// How many of so many requests reach an application that answers them with this status.
fn served(nginx: &Nginx, status: u16, count: usize, request: impl Fn(usize) -> Request) -> usize {
    nginx.upstream().reply_with(move |_| Reply::status(status));
    let before = nginx.upstream().count();
    for number in 0..count {
        nginx.send(request(number));
    }
    nginx.upstream().count() - before
}

#[test]
fn twenty_dollars_stop_a_user_and_a_stranger_gets_nothing() {
    let call = || model::chat(json!({"max_tokens": 10}));
    for (page, key) in [
        ("README.md", signed_for("alice")),
        ("docs/llm.md", "alice-key".to_owned()),
    ] {
        let nginx = pasted(page, "unit=usd");
        nginx.upstream().reply_with(model::reply);
        let strangers = [
            call(),
            call().bearer("invented"),
            call().header("Authorization", "Basic Ym9iOg=="),
        ];
        assert_eq!(strangers.map(|it| nginx.status(it)), [401; 3], "{page}");
        assert_eq!(nginx.statuses(call().bearer(&key), 2), [200, 429], "{page}");
    }
}

#[test]
fn invented_tokens_share_the_budget_of_their_address() {
    for (page, text, most) in [
        ("README.md", "zone=burst", 150),
        ("docs/directives.md", "zone=inbox", 150),
        ("docs/migrating.md", "confirm=", 150),
        ("docs/axes.md", "zone=hourly", 100),
        ("docs/plans.md", "zone=monthly", 200),
    ] {
        let count = served(&pasted(page, text), 401, 300, |it| invented("/api/", it));
        assert!((1..=most).contains(&count), "{page}: {count}");
    }
}

#[test]
fn invented_names_buy_no_further_turns_in_a_queue() {
    for page in ["README.md", "docs/queue.md"] {
        let nginx = pasted(page, "queue=10s");
        nginx.upstream().reply_with(|it| match &*it.path {
            "/other" => Reply::ok(),
            _ => Reply::status(401).held(),
        });
        let flood = (0..80).map(|it| invented("/", it));
        let waiting = flood.chain([Request::get("/other").from_address("127.0.0.2")]);
        let _waiting: Vec<_> = waiting.map(|it| nginx.begin(it)).collect();
        nginx.upstream().wait_until_holding(8);
        let turn = || {
            nginx
                .upstream()
                .requests()
                .iter()
                .position(|it| it.path == "/other")
        };
        limit_id_tests::wait_until("the other caller's turn", || {
            nginx.upstream().release();
            turn().is_some()
        });
        assert!(turn() < Some(60), "{page}");
    }
}

#[test]
fn a_sixth_account_is_refused_however_the_path_is_spelled() {
    let paths = ["/login", "/login/", "/Login", "/login.json"];
    for page in ["README.md", "docs/abuse.md"] {
        let nginx = pasted(page, "distinct=$account");
        let attempt = |it: usize| login(paths[it % 4], &format!("user{it}"));
        assert_eq!(served(&nginx, 401, 12, attempt), 5, "{page}");
    }
}

#[test]
fn a_guesser_and_a_scanner_are_stopped() {
    let nginx = pasted("docs/abuse.md", "zone=guesses");
    assert_eq!(served(&nginx, 401, 9, |_| login("/login", "alice")), 5);
    assert_eq!(
        served(&nginx, 404, 30, |it| Request::get(&format!("/{it}"))),
        20
    );
}

#[test]
fn an_inbox_gets_three_mails_an_hour() {
    for (page, paths) in [
        ("docs/axes.md", ["/signup", "/signup"]),
        ("docs/directives.md", ["/api/signup", "/api/Signup/"]),
    ] {
        let mail = |it: usize| body::json_email(paths[it % 2], &format!("sam+{it}@example.com"));
        assert_eq!(
            served(&pasted(page, "zone=inbox"), 200, 8, mail),
            3,
            "{page}"
        );
    }
}

#[test]
fn a_batch_pays_for_each_of_its_calls() {
    let nginx = pasted("docs/bodies.md", "cost=$calls");
    let batch = |_| body::json("/rpc", json!(vec![0; 400]).to_string());
    assert_eq!(served(&nginx, 200, 4, batch), 2);
}

#[test]
fn a_stranger_cannot_spend_in_the_name_that_only_a_proxy_may_give() {
    let nginx = pasted("docs/steering.md", "$http_x_user");
    let request = Request::get("/").header("X-User", "alice");
    for _ in 0..20 {
        let mut stranger = Connection::open_from([127, 0, 0, 2].into(), nginx.address());
        assert_eq!(stranger.count_status(403, vec![request.clone(); 500]), 500);
    }
    assert_eq!(nginx.status(request), 200);
}
