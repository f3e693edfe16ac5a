//! The configurations in the README and in `docs/` stop what they claim to, as they are written.

use crate::doc_snippets::nginx_blocks;
use crate::real_clients::output_of;
use limit_id_tests::redis::{Authority, Redis};
use limit_id_tests::{
    Config, Connection, Example, Nginx, Port, Reply, Request, body, model, repository_root, token,
};
use serde_json::json;

/// The page's first block that has this text. Only its addresses and files are the test's own.
fn pasted(page: &str, text: &str) -> Nginx {
    configure(block_of(page, text)).start()
}

fn block_of(page: &str, text: &str) -> String {
    let markdown = std::fs::read_to_string(repository_root().join(page)).unwrap();
    let mut blocks = nginx_blocks(&markdown).into_iter().map(|(_, block)| block);
    blocks.find(|it| it.contains(text)).expect(text)
}

/// For a block that has only zones: it is applied to all that an application gets.
fn applied(block: String, lines: &str) -> Nginx {
    configure(format!(
        "{block} server {{ location / {{ {lines} proxy_pass http://app; }} }}"
    ))
    .start()
}

fn configure(mut block: String) -> Config {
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
        (
            "https://id.example.com/.well-known/openid-configuration",
            "keys.json",
        ),
        ("/var/log/nginx/", ""),
        ("/etc/nginx/", ""),
        ("/var/lib/nginx/", ""),
    ] {
        block = block.replace(written, own);
    }
    // So a call of the stand-in's costs $17.
    let prices = r#"{"default": {"input_cost_per_token": 1, "output_cost_per_token": 1}}"#;
    let config = Config::new(block).file("prices.json", prices);
    let config = config.file("limit_id.secret", "the secret of one fleet");
    config.file("keys.json", token::KEYS)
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
fn each_sdk_reaches_its_hosted_provider_if_that_has_a_good_certificate() {
    let (authority, stranger, port) = (Authority::create(), Authority::create(), Port::reserve());
    let [certificate, key] = ["named.pem", "named.key"].map(|file| authority.path(file));
    let address = port.address();
    let start = |trusted: &Authority| {
        let block = block_of("docs/llm.md", "api.openai.com")
            .replace(
                "/etc/ssl/certs/ca-certificates.crt",
                "ca.pem; proxy_ssl_name localhost",
            )
            .replace("quota=20/", "quota=2000/");
        let providers = format!(
            "upstream api.openai.com {{ server {address}; }}
             upstream api.anthropic.com {{ server {address}; }}
             server {{
                 listen {address} ssl;
                 ssl_certificate {certificate:?};
                 ssl_certificate_key {key:?};
                 location / {{ proxy_pass http://app; }}
             }}"
        );
        configure(block + &providers)
            .file("ca.pem", trusted.pem())
            .start()
    };
    let nginx = start(&authority);
    nginx.upstream().reply_with(model::reply);
    let calls = "import anthropic, openai, sys
call = dict(model='small', max_tokens=9, messages=[])
openai.OpenAI(base_url=sys.argv[1] + '/v1', api_key='alice-key').chat.completions.create(**call)
anthropic.Anthropic(base_url=sys.argv[1], api_key='alice-key').messages.create(**call)";
    let mut python = std::process::Command::new(repository_root().join("target/python/bin/python"));
    output_of(python.args(["-c", calls, &nginx.url("")]));
    let sent = nginx.upstream().requests();
    let keys = |it: usize| ["Authorization", "X-API-Key"].map(|name| sent[it].headers.get(name));
    assert_eq!(
        (&*sent[0].path, keys(0)),
        (model::CHAT, [Some("Bearer openai-key"), None])
    );
    assert_eq!(
        (&*sent[1].path, keys(1)),
        ("/v1/messages", [None, Some("anthropic-key")])
    );
    drop(nginx);

    let mut nginx = start(&stranger);
    nginx.allow_fault("upstream SSL certificate verify error");
    assert_eq!(
        nginx.status(model::chat(json!({"max_tokens": 9})).bearer("alice-key")),
        502
    );
}

#[test]
fn a_user_has_a_budget_for_each_class_of_model() {
    let nginx = pasted("docs/llm.md", "zone=models");
    nginx.upstream().reply_with(model::reply);
    let call = |(user, name): (&str, &str)| {
        let call = model::chat(json!({"model": name, "max_tokens": 1}));
        nginx.status(call.bearer(&signed_for(user)))
    };
    let calls = [
        ("alice", "gpt-5"),
        ("alice", "invented"),
        ("alice", "gpt-5-mini"),
        ("bob", "gpt-5"),
    ];
    assert_eq!(calls.map(call), [200, 429, 200, 200]);
}

#[test]
fn a_call_must_fit_its_user_its_team_and_its_organisation() {
    let nginx = pasted("docs/llm.md", "zone=teams");
    nginx.upstream().reply_with(model::reply);
    let call = |(org, team, user, dollars): (&str, &str, &str, u64)| {
        let (iss, aud) = ("https://id.example.com", "api");
        let token =
            token::signed(&json!({"org": org, "team": team, "sub": user, "iss": iss, "aud": aud}));
        let call = model::chat(json!({"max_tokens": 1})).header("Uses", &format!("{dollars} 0"));
        nginx.status(call.bearer(&token))
    };
    for (caller, status) in [
        (("acme", "sales", "a", 50), 200),
        (("acme", "sales", "a", 1), 429),
        (("acme", "sales", "b", 150), 200),
        (("acme", "sales", "c", 1), 429),
        (("acme", "legal", "d", 800), 200),
        (("acme", "other", "e", 1), 429),
        (("zeta", "sales", "f", 1), 200),
        (("zeta", "", "g", 1), 400),
    ] {
        assert_eq!(call(caller), status, "{caller:?}");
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
        ("docs/migrating.md", "limit_id_stock_rules", 150),
    ] {
        let count = served(&pasted(page, text), 401, 300, |it| invented("/api/", it));
        assert!((1..=most).contains(&count), "{page}: {count}");
    }
}

#[test]
fn invented_names_buy_no_further_turns_in_a_queue() {
    let example = Example::start("queue.conf");
    for (page, nginx, slots) in [
        ("README.md", &pasted("README.md", "queue=10s"), 8),
        ("queue.md", &pasted("docs/queue.md", "queue=10s"), 8),
        ("queue.conf", &example.nginx, 2),
    ] {
        nginx.upstream().reply_with(|it| match &*it.path {
            "/other" => Reply::ok(),
            _ => Reply::status(401).held(),
        });
        let flood = (0..80).map(|it| invented("/", it));
        let waiting = flood.chain([Request::get("/other").from_address("127.0.0.2")]);
        let _waiting: Vec<_> = waiting.map(|it| nginx.begin(it)).collect();
        nginx.upstream().wait_until_holding(slots);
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

/// Three requests then spend each quota, and no window ends meanwhile.
fn with_small_quotas(block: String) -> String {
    let large = [
        "quota=10000/day",
        "quota=1000/day",
        "quota=1000/hour",
        "quota=1000/1h",
        "quota=90000/month",
    ];
    large
        .iter()
        .fold(block, |block, quota| block.replace(quota, "quota=3/1d"))
}

#[test]
fn a_fleet_has_one_budget_and_bounds_invented_tokens() {
    let redis = Redis::start();
    let block = with_small_quotas(block_of("docs/fleet.md", "zone=daily"));
    let block = block.replace(
        "redis://127.0.0.1:6379",
        &format!("{} timeout=30s", redis.url()),
    );
    let nodes = [(); 2].map(|()| configure(block.clone()).start());
    nodes.iter().for_each(crate::fleet::wait_until_up);
    let statuses = [0, 1, 0, 1].map(|it| nodes[it].status(Request::get("/").bearer("alice")));
    assert_eq!(statuses, [200, 200, 200, 429]);
    assert!(served(&nodes[0], 401, 300, |it| invented("/", it)) < 150);
}

#[test]
fn a_dry_run_refuses_nobody_and_says_whom_it_would() {
    let nginx = configure(with_small_quotas(block_of("docs/operations.md", "dry_run"))).start();
    assert_eq!(served(&nginx, 200, 5, |_| invented("/api/", 0)), 5);
    nginx.wait_for_log("limiting requests, dry run");
    assert_eq!(served(&nginx, 401, 100, |it| invented("/api/", it)), 100);
}

#[test]
fn a_restart_gives_back_only_the_zone_that_says_so() {
    let block = with_small_quotas(block_of("docs/operations.md", "state=off"));
    for (zone, afterwards) in [("daily", 429), ("paid", 429), ("hourly", 200)] {
        let mut nginx = applied(block.clone(), &format!("limit_id zone={zone};"));
        assert_eq!(served(&nginx, 200, 5, |_| invented("/", 0)), 3);
        nginx.restart();
        assert_eq!(nginx.status(invented("/", 0)), afterwards, "{zone}");
    }
}

#[test]
fn an_order_runs_once_and_invented_tokens_leave_room_for_the_next() {
    let block = block_of("docs/idempotency.md", "zone=orders").replace("orders:10m", "orders:128k");
    let nginx = configure(block).start();
    let order = |token: &str, key: &str| {
        Request::post("/orders", "item=book")
            .bearer(token)
            .header("Idempotency-Key", key)
    };
    assert_eq!(served(&nginx, 201, 3, |_| order("alice", "1")), 1);
    assert_eq!(served(&nginx, 201, 3, |_| order("bob", "1")), 1);
    // This application reads the order before it looks at the token.
    served(&nginx, 400, 1000, |it| order(&format!("invented{it}"), "1"));
    assert_eq!(served(&nginx, 201, 1, |_| order("alice", "2")), 1);
}

#[test]
fn forged_tokens_share_the_budget_of_their_address() {
    let block = with_small_quotas(block_of("docs/identities.md", "zone=daily"));
    let nginx = applied(block, "limit_id zone=daily;");
    let stranger = |it: usize| {
        let claims = |audience| json!({"sub": it.to_string(), "iss": "https://id.example.com", "aud": audience});
        let tokens = [
            token::forged(&claims("api")),
            token::signed(&claims("another")),
        ];
        Request::get("/").bearer(&tokens[it % 2])
    };
    assert_eq!(served(&nginx, 200, 8, stranger), 3);
    assert_eq!(
        served(&nginx, 200, 8, |_| Request::get("/")
            .bearer(&signed_for("alice"))),
        3
    );
}

#[test]
fn a_stranger_can_neither_spend_a_claimed_name_nor_invent_names_without_end() {
    let nginx = configure(with_small_quotas(block_of(
        "docs/identities.md",
        "auth_name",
    )))
    .start();
    let claiming =
        |name: &str| Request::get("/").header("Authorization", &format!("AWS {name}:signature"));
    let stranger = |name: &str| claiming(name).from_address("127.0.0.2");
    assert_eq!(served(&nginx, 403, 8, |_| stranger("alice")), 8);
    assert!(served(&nginx, 403, 300, |it| stranger(&format!("invented{it}"))) < 150);
    assert_eq!(served(&nginx, 200, 8, |_| claiming("alice")), 3);
}

#[test]
fn the_api_lets_no_proxy_and_no_web_page_forgive() {
    let block = block_of("docs/api.md", "limit_id_api").replace("127.0.0.1:8079", "8080");
    let nginx = configure(block).start();
    let forgive = || Request::new("DELETE", "/limits/zones/daily/keys/ip:203.0.113.7");
    let strangers = [
        forgive().header("X-Forwarded-For", "203.0.113.7"),
        forgive().header("Origin", "https://elsewhere.example"),
    ];
    assert_eq!(strangers.map(|it| nginx.status(it)), [403; 2]);
    assert!((200..300).contains(&nginx.status(forgive())));
}

#[test]
fn the_log_for_replays_holds_no_credential() {
    let nginx = applied(block_of("docs/command.md", "log_format"), "");
    // The second is `s3cret:`, an API key that is sent as the user's name.
    for credential in ["Bearer s3cret", "Basic czNjcmV0Og=="] {
        nginx.send(Request::get("/").header("Authorization", credential));
    }
    for line in nginx.wait_for_lines("limits.log", 2) {
        assert!(
            line.contains("\"hash:") && !line.contains("s3cret"),
            "{line}"
        );
    }
}

#[test]
fn a_browser_can_read_a_refusal_and_its_preflight_still_passes() {
    let nginx = configure(block_of("docs/refusals.md", "@slow_down").replace("r/s", "r/d")).start();
    let refusal = nginx.exhaust(Request::get("/"));
    assert!(
        refusal
            .text()
            .starts_with("Too many requests. Try again in ")
    );
    assert!(refusal.header("Access-Control-Allow-Origin").is_some());
    assert!(refusal.number("Retry-After") > 0);
    assert_eq!(nginx.status(Request::new("OPTIONS", "/")), 204);
}
