//! The page's jobs on each kind of key in `nginx-conf/`.

use super::{change, look_up};
use limit_id_tests::browser::Browser;
use limit_id_tests::{Example, Reply, Request};

fn in_zone(zone: &str) -> String {
    format!("[aria-label='In {zone}']")
}

fn open(browser: &Browser, example: Example) -> Example {
    browser.open(&example.nginx.url("/limits/"));
    browser.wait_for_text("#zones", "Passed");
    example
}

/// The caller whose answer is on the screen.
fn block(browser: &Browser, example: &Example, request: Request) {
    change(
        browser,
        ("#caller", "block"),
        &[("ttl", "7 days")],
        "is blocked in every zone",
    );
    assert_eq!(example.nginx.status(request), 403);
}

pub(super) fn each_kind_of_key_is_found_and_steered(browser: &Browser) -> [Example; 9] {
    [
        a_credential(browser),
        a_confirmed_cookie(browser),
        a_token(browser),
        a_user_with_dollars(browser),
        an_address_through_a_map(browser),
        an_address_with_an_account(browser),
        a_mailbox(browser),
        an_address_behind_a_proxy(browser),
        a_constant(browser),
    ]
}

fn a_credential(browser: &Browser) -> Example {
    let api = open(browser, Example::start("api.conf"));
    let orders = || Request::get("/api/orders").header("X-API-Key", "s3cret");
    assert_eq!(api.nginx.status(orders()), 200);
    let answer = look_up(
        browser,
        "s3cret",
        "1 request in daily (10,000 requests per day)",
    );
    assert!(!answer.contains("s3cret"), "{answer}");
    block(browser, &api, orders());
    api
}

fn a_confirmed_cookie(browser: &Browser) -> Example {
    let site = open(browser, Example::start_with_stand_in("anonymous.conf"));
    for path in ["/account", "/search"] {
        assert_eq!(
            site.nginx
                .status(Request::get(path).header("Cookie", "session=alice")),
            200
        );
    }
    look_up(
        browser,
        "alice",
        "1 request in searches (1,000 requests per hour)",
    );
    site
}

fn a_token(browser: &Browser) -> Example {
    let plans = open(browser, Example::start("plans.conf"));
    let file = Example::file("plans.conf");
    let token = file
        .lines()
        .find_map(|line| line.strip_prefix("#   free="))
        .unwrap();
    assert_eq!(plans.nginx.status(Request::get("/").bearer(token)), 200);
    look_up(
        browser,
        token,
        "user:ann has spent 1 request in daily (1,000 requests per day), and has 999 requests left",
    );
    block(browser, &plans, Request::get("/").bearer(token));
    browser.wait_for_text("[aria-label='Blocks']", "user:ann");
    plans
}

fn a_user_with_dollars(browser: &Browser) -> Example {
    let llm = open(browser, Example::start_with_stand_in("llm.conf"));
    let spend = &*in_zone("spend");
    look_up(browser, "user:alice", "in spend ($20 per month)");
    // The first answer is lost on its way, so the button is pressed twice.
    browser.run(
        "const real = fetch;
         window.fetch = (url, options) => options.method !== 'POST' ? real(url, options)
             : real(url, options).then(() => { window.fetch = real; throw new Error(); })",
    );
    browser.click(&format!("{spend} .credit"));
    browser.fill("#fields [name=amount]", "$5\u{e007}");
    browser.wait_for_text("#refusal", "safe to press the button again");
    browser.click("#confirm");
    browser.wait_for_text(spend, "a credit of $5 ");
    change(
        browser,
        (spend, "take"),
        &[("amount", "$2")],
        "has less credit",
    );
    browser.wait_for_text(spend, "a credit of $3 ");
    llm
}

fn an_address_through_a_map(browser: &Browser) -> Example {
    let site = Example::start("site.conf");
    let visit = || Request::get("/static/x").from_address("127.0.0.3");
    site.nginx.upstream().reply_with(|_| Reply::status(404));
    site.nginx.wait_for_status(visit(), 429);
    let site = open(browser, site);
    browser.wait_for_text("[aria-label='Bans']", "ip:127.0.0.3");
    look_up(browser, "127.0.0.3", "Banned until");
    change(
        browser,
        (&in_zone("scanning"), "forgive"),
        &[],
        "is forgiven",
    );
    assert_eq!(site.nginx.status(visit()), 404);
    site
}

fn an_address_with_an_account(browser: &Browser) -> Example {
    let login = open(browser, Example::start_with_stand_in("login.conf"));
    let guess = || {
        let form = Request::post("/login", "username=Alice").from_address("127.0.0.3");
        form.header("Content-Type", "application/x-www-form-urlencoded")
    };
    assert_eq!(
        login.nginx.statuses(guess(), 6),
        [401, 401, 401, 401, 401, 429]
    );
    look_up(browser, "alice", "guesses (needs $address and $account)");
    browser.click("#add-value");
    browser.press("#values input", "127.0.0.3\u{e007}");
    browser.wait_for_text(
        "#answer",
        "5 requests in guesses (5 requests per 15 minutes)",
    );
    change(
        browser,
        (&in_zone("guesses"), "forgive"),
        &[],
        "is forgiven",
    );
    assert_eq!(login.nginx.status(guess()), 401);
    login
}

fn a_mailbox(browser: &Browser) -> Example {
    let signup = open(browser, Example::start("signup.conf"));
    let mail = || {
        Request::post("/signup", r#"{"email": "sam@gmail.com"}"#)
            .header("Content-Type", "application/json")
    };
    assert_eq!(signup.nginx.statuses(mail(), 4), [200, 200, 200, 429]);
    look_up(browser, "S.am+news@GoogleMail.com", "3 requests in inbox");
    change(browser, (&in_zone("inbox"), "forgive"), &[], "is forgiven");
    assert_eq!(signup.nginx.status(mail()), 200);
    signup
}

fn an_address_behind_a_proxy(browser: &Browser) -> Example {
    let site = open(browser, Example::start("behind-proxy.conf"));
    let visit = || Request::get("/").header("X-Forwarded-For", "2001:db8::7");
    assert_eq!(site.nginx.status(visit()), 200);
    look_up(
        browser,
        "2001:db8::8",
        "ip:2001:db8::/64 has spent 1 request in address",
    );
    block(browser, &site, visit());
    site
}

fn a_constant(browser: &Browser) -> Example {
    let queue = open(browser, Example::start("queue.conf"));
    browser.click("[aria-label='Zone application'] .shared button");
    browser.wait_for_text("#answer", "in flight in application (2 requests at once)");
    change(
        browser,
        (&in_zone("application"), "override"),
        &[("limit", "5")],
        "has a new limit",
    );
    browser.wait_for_text("#answer", "(5 requests at once)");
    queue
}

#[test]
fn every_example_serves_the_page_and_says_where() {
    let directory = limit_id_tests::repository_root().join("nginx-conf");
    for entry in std::fs::read_dir(directory).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let text = Example::file(&name);
        let serves =
            text.contains("limit_id_api") && text.contains("http://127.0.0.1:8080/limits/\n");
        assert!(serves || !name.ends_with(".conf"), "{name}");
    }
}
