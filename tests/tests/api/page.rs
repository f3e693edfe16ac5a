//! The status page in headless Chromium.

use limit_id_tests::browser::Browser;
use limit_id_tests::{Nginx, Request, wait_until};

const HOSTILE_USER: &str = "<img src=x onerror=\"document.title='run'\">/../../../../app?#";

fn site() -> Nginx {
    Nginx::start(
        "limit_id_key $caller $http_x_user authorization ip;
         limit_id_zone $caller zone=daily:64k quota=2/1h state=daily.state;
         limit_id_zone $caller zone=trial:64k quota=1/1h;
         server {
             %listen%;
             location / { limit_id zone=daily; limit_id zone=trial dry_run; empty_gif; }
             location /app { proxy_pass http://%upstream%; }
             location /limits { limit_id_api write=on; }
             location /read-only/ { limit_id_api; }
         }",
    )
}

#[test]
fn the_page_shows_live_figures_and_forgives_a_user_whose_name_is_markup() {
    let (nginx, browser) = (site(), Browser::start());
    let user = Request::get("/").header("X-User", HOSTILE_USER);
    browser.open(&nginx.url("/limits"));
    browser.wait_for_text("[aria-label='Zone daily'] .refused-total", "0 in all");

    assert_eq!(nginx.statuses(&user, 5), [200, 200, 429, 429, 429]);
    browser.wait_for_text("[aria-label='Zone daily'] .refused-total", "3 in all");
    browser.wait_for_text("[aria-label='Zone daily'] .passed-total", "2 in all");
    browser.wait_for_text("[aria-label='Zone daily'] .live", "1 of ");
    browser.wait_for_text("[aria-label='Zone trial'] .dry-run", "dry run");
    browser.wait_for_text("#health", "up to date");
    assert_eq!(browser.run("return document.querySelector('[aria-label=\"Zone daily\"] .dry-run').hidden"), true);
    wait_until("a line in the chart", || {
        browser.run("return document.querySelector('svg .refused path').getBBox().height > 50") == true
    });

    let label = format!("user:{HOSTILE_USER}");
    assert_eq!(browser.wait_for_text("[aria-label='Zone daily'] .label", "user:"), label);
    browser.click("[aria-label='Zone daily'] .label");
    browser.wait_for_text("#answer", &format!("{label} has spent 2 in daily"));
    browser.click("#forgive");
    browser.wait_for_text("#answer", "is forgiven");
    assert_eq!(nginx.status(&user), 200);

    assert_eq!(browser.run("return [document.title, document.images.length].join()"), "limit_id status,0");
    let elsewhere = "return performance.getEntriesByType('resource').map(entry => entry.name)
        .filter(url => !url.startsWith(location.href + '/zones')).join()";
    assert_eq!(browser.run(elsewhere), "");
    assert_eq!(browser.console(), [""; 0]);
}

#[test]
fn the_page_looks_up_a_credential_without_putting_it_in_a_url_and_says_when_nginx_is_gone() {
    let (mut nginx, browser) = (site(), Browser::start());
    nginx.exhaust(Request::get("/").bearer("s3cret-token"));
    browser.open(&nginx.url("/read-only/"));
    browser.wait_for_text("#connection", "live");
    browser.fill("#key", "s3cret-token");
    browser.click("#lookup button");
    let answer = browser.wait_for_text("#answer", "has spent 2 in daily");
    assert!(answer.starts_with("hash:") && answer.ends_with("Forgiving needs write=on."), "{answer}");
    assert_eq!(browser.run("return document.querySelector('#forgive').hidden"), true);
    assert!(!nginx.read_file("access.log").contains("s3cret"));

    nginx.kill();
    browser.wait_for_text("#connection", "not updating");
}

#[test]
fn a_page_of_another_origin_gets_nothing_even_where_cors_is_open() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             add_header Access-Control-Allow-Origin * always;
             location /other { default_type text/html; return 200 '<title>other</title>'; }
             location /limits/ { limit_id_api write=on; }
         }",
    );
    let browser = Browser::start();
    let status = format!("return fetch({:?}).then(response => response.status)", nginx.url("/limits/zones"));
    for (host, expected) in [("127.0.0.1", 200), ("localhost", 403)] {
        browser.open(&nginx.url("/other").replace("127.0.0.1", host));
        assert_eq!(browser.run(&status), expected);
    }
}

#[test]
fn the_page_is_found_without_its_trailing_slash() {
    let nginx = Nginx::start("server { %listen%; location /limits/ { limit_id_api; } }");
    let redirect = nginx.send("/limits");
    assert_eq!(redirect.status, 301);
    assert!(redirect.header("Location").is_some_and(|location| location.ends_with("/limits/")));
}
