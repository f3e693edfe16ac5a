//! A response has one `Retry-After` and one of each `X-RateLimit-*`.

use limit_id_tests::{Nginx, Reply, Request};

fn start(location: &str) -> Nginx {
    let nginx = Nginx::start(format!(
        "limit_id_zone $remote_addr zone=z:64k quota=5/1h;
         limit_id_headers always legacy;
         server {{ %listen%; location / {{ limit_id zone=z; proxy_pass http://%upstream%; {location} }} }}"
    ));
    nginx
        .upstream()
        .reply_with(|request| match request.headers.get("Left") {
            Some(left) => Reply::ok()
                .header("x-ratelimit-remaining", left)
                .header("X-RateLimit-Limit", "99"),
            None => Reply::ok(),
        });
    nginx
}

#[test]
fn the_operators_header_wins_wherever_nginx_adds_it() {
    let nginx = start(
        "add_header retry-after 5 always; add_header X-RateLimit-Limit 7; add_header X-RateLimit-Name $arg_name always;",
    );
    assert_eq!(nginx.send("/").headers.all("X-RateLimit-Limit"), ["7"]);
    let refusal = nginx.exhaust("/");
    assert_eq!(
        ["Retry-After", "X-RateLimit-Limit", "X-RateLimit-Name"]
            .map(|name| refusal.headers.all(name)),
        [["5"], ["5"], ["z"]]
    );
    assert_eq!(
        nginx.send("/?name=mine").headers.all("X-RateLimit-Name"),
        ["mine"]
    );
}

#[test]
fn of_the_upstreams_legacy_set_and_ours_the_one_with_less_remaining_stands_whole() {
    let nginx = start("");
    let set = |left| {
        let headers = nginx.send(Request::get("/").header("Left", left)).headers;
        let all = |name| headers.all(name).join(",");
        (
            all("X-RateLimit-Limit"),
            all("X-RateLimit-Remaining"),
            headers.all("X-RateLimit-Reset").len(),
        )
    };
    assert_eq!(set("1"), ("99".into(), "1".into(), 0));
    assert_eq!(set("50"), ("5".into(), "3".into(), 1));
    assert_eq!(set("many"), ("5".into(), "2".into(), 1));
}

#[test]
fn an_error_page_does_not_double_a_refusals_headers() {
    let nginx = start("error_page 429 /page; location /page { proxy_pass http://%upstream%; }");
    nginx.upstream().reply_with(|_| {
        Reply::ok()
            .header("Retry-After", "1")
            .header("X-RateLimit-Name", "theirs")
    });
    let refusal = nginx.exhaust("/");
    assert_eq!(
        (
            refusal.headers.all("Retry-After").len(),
            refusal.headers.all("X-RateLimit-Name")
        ),
        (1, vec!["z"])
    );
}
