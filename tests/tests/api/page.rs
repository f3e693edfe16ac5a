//! The status page in headless Chromium and Firefox. A browser is slow to start, so jobs share one.
//! Each gives back its server, which cannot stop while the browser keeps an unused connection to it.

mod examples;

use crate::fleet::wait_until_up;
use limit_id_tests::browser::Browser;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Request, wait_until};

const HOSTILE_USER: &str = "<img src=x onerror=\"document.title='run'\">/../../../../app?#";

const SITE: &str = "limit_id_key $caller $http_x_user authorization ip;
    map $http_x_user $plan { default 2/1h; }
    limit_id_zone $caller zone=trial:64k quota=1/1h;
    limit_id_zone $caller zone=daily:64k quota=$plan report_size=64k state=daily.state %store%;
    limit_id_zone $caller zone=probes:64k quota=1/1h ban=1h;
    limit_id_zone all zone=everyone:64k quota=1000/1h;
    limit_id_zone all zone=idle:64k rate=1r/s;
    server {
        %listen%;
        location / { limit_id zone=daily; limit_id zone=trial dry_run; limit_id zone=everyone; empty_gif; }
        location /probe { limit_id zone=probes; empty_gif; }
        location /limits { limit_id_api write=on; }
        location /read-only/ { limit_id_api; }
    }";
const DAILY: &str = "[aria-label='Zone daily']";
const IN_DAILY: &str = "[aria-label='In daily']";

#[test]
fn in_chromium_the_page_tells_the_truth() {
    let browser = Browser::chromium();
    let _servers = [
        // First, because it wants a clean console.
        the_page_shows_live_figures_and_forgives_a_user_whose_name_is_markup(&browser),
        the_page_keeps_a_credential_out_of_urls_its_form_over_a_reload_and_marks_old_figures(
            &browser,
        ),
        the_page_warns_before_a_zone_turns_keys_away_and_hints_at_an_unconfirmed_credential(
            &browser,
        ),
        many_zones_have_a_filter_and_no_name_can_hide(&browser),
        a_page_of_another_origin_gets_nothing_even_where_cors_is_open(&browser),
    ];
    drop(browser);
}

fn support_does_its_jobs(browser: Browser) {
    let _examples = examples::each_kind_of_key_is_found_and_steered(&browser);
    let _node = a_support_person_steers_a_customer_of_two_nodes(&browser);
    drop(browser);
}

#[test]
fn in_chromium_support_does_its_jobs() {
    support_does_its_jobs(Browser::chromium());
}

#[test]
fn alone_in_firefox_support_does_its_jobs() {
    support_does_its_jobs(Browser::firefox());
}

fn site() -> Nginx {
    Nginx::start(SITE.replace("%store%", ""))
}

fn user(name: &str) -> Request {
    Request::get("/").header("X-User", name)
}

fn look_up(browser: &Browser, text: &str, expected: &str) -> String {
    browser.fill("#key", text);
    browser.click("#lookup .main");
    browser.wait_for_text("#answer", expected)
}

/// Presses a button in that part of the answer, and fills in its dialog.
fn change(browser: &Browser, (part, verb): (&str, &str), fields: &[(&str, &str)], expected: &str) {
    browser.click(&format!("{part} .{verb}"));
    fields
        .iter()
        .for_each(|(name, text)| browser.fill(&format!("#fields [name={name}]"), text));
    if !fields.is_empty() {
        browser.click("#confirm");
    }
    browser.wait_for_text("#outcome", expected);
}

fn the_page_shows_live_figures_and_forgives_a_user_whose_name_is_markup(
    browser: &Browser,
) -> Nginx {
    let nginx = site();
    browser.open(&nginx.url("/limits"));
    browser.wait_for_text(&format!("{DAILY} .refused-total"), "0 in all");

    assert_eq!(
        nginx.statuses(user(HOSTILE_USER), 5),
        [200, 200, 429, 429, 429]
    );
    for (part, text) in [
        (".refused-total", "3 in all"),
        (".passed-total", "2 in all"),
        (".live", "1 of "),
        (".limit", "by plan"),
    ] {
        browser.wait_for_text(&format!("{DAILY} {part}"), text);
    }
    browser.wait_for_text("[aria-label='Zone trial'] .dry-run", "dry run");
    browser.wait_for_text("[aria-label='Zone trial'] .most tbody", "0\t4");
    browser.wait_for_text("[aria-label='Zone idle'] .unused", "No location applies");
    browser.wait_for_text("#health", "up to date");
    wait_until("a line in the chart", || {
        browser.run("return document.querySelector('svg .refused path')?.getBBox().height > 50")
            == true
    });

    let label = format!("user:{HOSTILE_USER}");
    assert_eq!(
        browser.wait_for_text(&format!("{DAILY} .most .label"), "user:"),
        label
    );
    browser.press(&format!("{DAILY} .most .label"), "\u{e007}");
    let answer = browser.wait_for_text(
        "#answer",
        &format!("{label} has spent 2 requests in daily (2 requests per hour)"),
    );
    assert!(
        answer.contains("Its limit is spent") && !answer.contains("everyone"),
        "{answer}"
    );
    assert_eq!(browser.run("return document.activeElement.id"), "answer");
    change(browser, (IN_DAILY, "forgive"), &[], "is forgiven in daily");
    assert_eq!(nginx.status(user(HOSTILE_USER)), 200);

    assert_eq!(
        browser.run("return [document.title, document.images.length].join()"),
        "limit_id status,0"
    );
    let elsewhere = "return performance.getEntriesByType('resource').map(entry => entry.name)
        .filter(url => !url.startsWith(location.href + '/')).join()";
    assert_eq!(browser.run(elsewhere), "");
    assert_eq!(browser.console(), [""; 0]);
    nginx
}

fn the_page_keeps_a_credential_out_of_urls_its_form_over_a_reload_and_marks_old_figures(
    browser: &Browser,
) -> Nginx {
    let mut nginx = site();
    nginx.exhaust(Request::get("/").bearer("s3cret-token"));
    browser.open(&nginx.url("/read-only/"));
    browser.wait_for_text("#connection", "live");
    let answer = look_up(browser, "s3cret-token", "has spent 2 requests in daily");
    assert!(
        answer.starts_with("hash:") && answer.ends_with("Changing a key needs write=on."),
        "{answer}"
    );
    assert_eq!(
        browser.run("return document.querySelectorAll('#answer .forgive').length"),
        0
    );
    assert!(!nginx.read_file("access.log").contains("s3cret"));

    let long_name = "n".repeat(113);
    nginx.reload_with(
        SITE.replace("%store%", "")
            .replace("=idle", &format!("={long_name}")),
    );
    browser.wait_for_text("#zones", &long_name);
    assert_eq!(
        browser.run("return document.querySelector('#key').value"),
        "s3cret-token"
    );
    let overflow = "document.body.style.width = '320px'; return document.body.scrollWidth";
    assert_eq!(browser.run(overflow), 320);

    nginx.kill();
    browser.wait_for_text("#connection", "not updating: ");
    browser.wait_for_text(".stale .age", "old");
    browser.wait_for_text("#answer-age", "seconds old");
    nginx
}

fn a_support_person_steers_a_customer_of_two_nodes(browser: &Browser) -> Nginx {
    let mut redis = Redis::start();
    let start = |()| {
        node(
            &format!("{} timeout=30s on_error=deny", redis.url()),
            &SITE.replace("%store%", "store=fleet"),
        )
        .start()
    };
    let [here, there] = [(); 2].map(start);
    [&here, &there].into_iter().for_each(wait_until_up);
    ["alice", "bob"]
        .into_iter()
        .for_each(|name| _ = there.exhaust(user(name)));
    here.exhaust(Request::get("/probe").header("X-User", "mallory"));
    browser.open(&here.url("/limits/"));
    browser.wait_for_text("[aria-label='Nearest their limit']", "user:alice");
    browser.wait_for_text("[aria-label='Bans']", "user:mallory");
    browser.click("[aria-label='Nearest their limit'] summary");
    browser.click("[aria-label='Nearest their limit'] details button");
    let csv = browser.wait_for_download("daily.csv");
    assert!(
        csv.starts_with("\u{feff}zone,label,") && csv.contains("user:alice"),
        "{csv}"
    );

    look_up(
        browser,
        "alice",
        "user:alice has spent 2 requests in daily (2 requests per hour)",
    );
    browser.fill("#key", "bob");
    assert_eq!(
        browser.run("return document.querySelector('#answer').childElementCount"),
        0
    );
    look_up(browser, "bob", "Forgive user:bob");
    change(
        browser,
        (IN_DAILY, "credit"),
        &[("amount", "1")],
        "user:bob has more credit in daily",
    );
    there.wait_for_status(user("bob"), 200);
    change(
        browser,
        ("#caller", "block"),
        &[("ttl", "7 days"), ("note", "<b>leaked</b>")],
        "user:bob is blocked",
    );
    there.wait_for_status(user("bob"), 403);
    browser.wait_for_text("[aria-label='Blocks']", "<b>leaked</b>");
    change(browser, ("#caller", "unblock"), &[], "is no longer blocked");

    browser.click(&format!("{IN_DAILY} .override"));
    browser.fill("#fields [name=limit]", "lots");
    browser.click("#confirm");
    browser.wait_for_text("#refusal", "\"limit\" is invalid");
    browser.click("#cancel");
    change(
        browser,
        (IN_DAILY, "override"),
        &[("limit", "9/1h")],
        "user:bob has a new limit",
    );
    there.wait_for_status(user("bob"), 200);

    // A colleague is quicker, and the answer on the screen must not undo that.
    let theirs = Request::new("PUT", "/limits/zones/daily/keys/user:bob/override");
    assert_eq!(there.status(theirs.body(r#"{"limit": "8/1h"}"#)), 200);
    change(browser, (IN_DAILY, "end"), &[], "Nothing was done");
    browser.wait_for_text(IN_DAILY, "override of 8 requests per hour");
    change(browser, (IN_DAILY, "end"), &[], "the usual limit again");
    assert_eq!(there.status(user("alice")), 429);

    let zone = "limit_id_zone all zone=daily:64k quota=1/day store=fleet; server { %listen%; }";
    let _stranger = node(&redis.url(), zone)
        .file("secret", "the secret of another fleet")
        .start();
    browser.wait_for_text(
        "#trouble",
        "The zone daily is also in use in the store \"fleet\" under another limit_id_secret",
    );

    redis.kill();
    here.wait_for_status(user("carol"), 503);
    browser.wait_for_text(
        "#trouble",
        "The store \"fleet\" is down, so requests get 503 in daily.",
    );
    browser.wait_for_text("#connection", "in trouble");
    browser.wait_for_text(&format!("{DAILY} .trouble"), "is down");
    browser.wait_for_text(&format!("{DAILY} .causes"), "1 for lack of the store");
    look_up(browser, "bob", "Nothing is known for daily");
    here
}

fn the_page_warns_before_a_zone_turns_keys_away_and_hints_at_an_unconfirmed_credential(
    browser: &Browser,
) -> Nginx {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization $arg_u confirm=64k;
         limit_id_zone $caller zone=daily:64k quota=9/1h on_full=refuse;
         server {
             %listen%;
             location / { limit_id zone=daily; limit_id_confirm $caller; empty_gif; }
             location /limits/ { limit_id_api; }
         }",
    );
    let capacity = nginx.send("/limits/zones/daily").json()["keys"]["capacity"].as_u64();
    let flood = |keys: u64| {
        nginx
            .connect()
            .count_status(503, (0..keys).map(|n| format!("/?u={n}")))
    };
    browser.open(&nginx.url("/limits/"));
    assert_eq!(flood((capacity.unwrap() * 76).div_ceil(100)), 0);
    browser.wait_for_text("#trouble", "The zone daily is 76% full");
    assert!(flood(capacity.unwrap() + 1) > 0);
    browser.wait_for_text(&format!("{DAILY} .trouble"), "turns new keys away with 503");
    browser.wait_for_text(&format!("{DAILY} .causes"), "for lack of room");
    look_up(browser, "made-up", "count under their address");
    nginx
}

fn many_zones_have_a_filter_and_no_name_can_hide(browser: &Browser) -> Nginx {
    let zones = (0..29).map(|n| format!("limit_id_zone all zone=z{n}:64k rate=1r/s;"));
    let nginx = Nginx::start(format!(
        "{}
         limit_id_key $caller $http_x_user;
         limit_id_zone $caller zone=daily:64k quota=1/1h;
         limit_id_zone $caller zone=slow:64k rate=1r/h;
         limit_id_zone $arg_k zone=small:32k quota=1/1h;
         server {{
             %listen%;
             location / {{ limit_id zone=daily; limit_id zone=small; empty_gif; }}
             location /slow {{ limit_id zone=slow burst=9 dry_run; empty_gif; }}
             location /limits/ {{ limit_id_api; }}
         }}",
        String::from_iter(zones)
    ));
    let long_name = format!("start{}", "é".repeat(200));
    for name in ["al\u{200b}ice\u{202e}", &long_name] {
        assert_eq!(nginx.statuses(user(name), 2), [200, 429]);
    }
    nginx.statuses(Request::get("/slow").header("X-User", "a"), 3);
    nginx
        .connect()
        .count_status(200, (0..2000).map(|n| format!("/?k={n}")));
    browser.open(&nginx.url("/limits/"));
    browser.wait_for_text("#zones > :first-child", "The zone small has no room");
    let listed = browser.wait_for_text(&format!("{DAILY} .most"), "user:al‹U+200B›ice‹U+202E›");
    assert!(
        listed.contains("user:startéé") && listed.contains("é… (hash:"),
        "{listed}"
    );
    browser.wait_for_text("[aria-label='Zone slow'] .held-up-total", "2 in all");
    browser.wait_for_text(&format!("{DAILY} .since"), "Requests since");
    let stays = "scrollTo(0, 2000); return scrollY > 0 && trouble.getBoundingClientRect().top > 0";
    assert_eq!(browser.run(stays), true);

    browser.press(&format!("{DAILY} .most .label"), "\u{e004}");
    assert_eq!(nginx.statuses(user("newcomer"), 2), [200, 429]);
    browser.wait_for_text(&format!("{DAILY} .most .held"), "1 new one waits");

    browser.fill("#filter", "Z2");
    browser.wait_for_text(
        "#zone-count",
        "10 of 32 zones match. Those in trouble stay.",
    );
    assert_eq!(
        browser.run("return document.querySelector('#zones').childElementCount"),
        11
    );
    let words = "return [percent(0.996), percent(0.99999), limitInWords('20/month', 'usd'), dated('2031-06-15T00:00:00Z').includes('2031')].join()";
    assert_eq!(browser.run(words), "99.6%,99.9%,$20 per month,true");
    nginx
}

fn a_page_of_another_origin_gets_nothing_even_where_cors_is_open(browser: &Browser) -> Nginx {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             add_header Access-Control-Allow-Origin * always;
             location /other { default_type text/html; return 200 '<title>other</title>'; }
             location /limits/ { limit_id_api write=on; }
         }",
    );
    let status = format!(
        "return fetch({:?}).then(response => response.status)",
        nginx.url("/limits/zones")
    );
    for (host, expected) in [("127.0.0.1", 200), ("localhost", 403)] {
        browser.open(&nginx.url("/other").replace("127.0.0.1", host));
        assert_eq!(browser.run(&status), expected);
    }
    nginx
}

#[test]
fn the_page_is_found_without_its_trailing_slash() {
    let nginx = Nginx::start("server { %listen%; location /limits/ { limit_id_api; } }");
    let redirect = nginx.send("/limits");
    assert_eq!(redirect.status, 301);
    assert!(
        redirect
            .header("Location")
            .is_some_and(|location| location.ends_with("/limits/"))
    );
}
