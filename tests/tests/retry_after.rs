//! `Retry-After` is true.

use std::process::Command;
use std::thread;
use std::time::Duration;

use limit_id_tests::{Nginx, assert_counts_down_from, in_parallel};

#[test]
fn a_client_that_waits_as_told_passes() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=rate:64k rate=40r/m;
         limit_id_zone $uri zone=window:64k quota=1/2s;
         limit_id_zone $uri zone=calendar:64k quota=1/second;
         server {
             %listen%;
             location /rate { limit_id zone=rate; empty_gif; }
             location /burst { limit_id zone=rate burst=3 nodelay; empty_gif; }
             location /window { limit_id zone=window; empty_gif; }
             location /calendar { limit_id zone=calendar; empty_gif; }
             location /all {
                 limit_id zone=calendar; limit_id zone=window; limit_id zone=rate;
                 empty_gif;
             }
         }",
    );
    let paths = ["/rate", "/burst", "/window", "/calendar", "/all"];
    let statuses = in_parallel(paths.len(), |index| {
        let wait = nginx.exhaust(paths[index]).number("Retry-After");
        assert!((1..=2).contains(&wait), "{}: {wait}", paths[index]);
        thread::sleep(Duration::from_secs(wait as u64));
        nginx.status(paths[index])
    });
    assert_eq!(statuses, [200; 5]);
}

#[test]
fn curl_waits_out_a_refusal_and_succeeds() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=15r/m;
         server { %listen%; location / { limit_id zone=z; proxy_pass http://%upstream%; } }",
    );
    // Both transfers are in one process, so the second follows the first closely. Left to
    // itself, curl would retry after one second, and be refused again.
    let url = nginx.url("/");
    let curl = Command::new("curl")
        .args(["--disable", "--noproxy", "*", "--silent", "--fail"])
        .args(["--retry", "1", &url, &url])
        .output()
        .unwrap();
    assert!(curl.status.success(), "{curl:?}");
    assert_eq!(curl.stdout, b"okok");
    assert!(nginx.wait_for_lines("access.log", 3)[1].contains(" 429 "));
}

#[test]
fn of_several_refusing_limits_the_headers_name_the_one_that_clears_last() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=soon:64k rate=1r/h;
         limit_id_zone all zone=last:64k quota=1/3h;
         limit_id_zone all zone=later:64k quota=1/2h;
         limit_id_zone all zone=roomy:64k quota=9/4h;
         server {
             %listen%;
             limit_id zone=soon; limit_id zone=last; limit_id zone=later; limit_id zone=roomy;
             location / { empty_gif; }
         }",
    );
    let refusal = nginx.exhaust("/");
    assert_eq!(refusal.refused_by(), Some("last"));
    assert_counts_down_from(3 * 3600, refusal.number("Retry-After"));
    let mut violated: Vec<String> =
        serde_json::from_value(refusal.json()["violated-policies"].take()).unwrap();
    violated.sort();
    assert_eq!(violated, ["last", "later", "soon"]);
}

#[test]
fn of_several_spent_values_the_one_that_clears_last_sets_the_wait() {
    let nginx = Nginx::start(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller zone=z:64k rate=1r/h;
         server {
             %listen%;
             location /strict { limit_id zone=z; empty_gif; }
             location /loose { limit_id zone=z burst=9 nodelay; empty_gif; }
         }",
    );
    assert_eq!(nginx.status("/loose?k=a&k=c"), 200);
    assert_eq!(nginx.statuses("/loose?k=b", 3), [200; 3]);
    let refusal = nginx.send("/strict?k=a&k=b&k=c");
    assert_counts_down_from(3 * 3600, refusal.number("Retry-After"));
    assert_eq!(refusal.policy_names("RateLimit"), ["z"]);
    assert_eq!(
        refusal.json()["violated-policies"],
        serde_json::json!(["z"])
    );
}

#[test]
fn the_header_is_capped_and_the_body_is_exact() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/90d;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let refusal = nginx.exhaust("/");
    assert_eq!(refusal.number("Retry-After"), 2_147_483);
    assert_counts_down_from(90 * 86_400, refusal.json()["retry_after"].as_i64().unwrap());
}

#[test]
fn only_a_wait_over_a_minute_tells_sdks_not_to_retry() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=short:64k quota=1/60s;
         limit_id_zone all zone=long:64k quota=1/2m;
         server {
             %listen%;
             location /short { limit_id zone=short; empty_gif; }
             location /long { limit_id zone=long; empty_gif; }
         }",
    );
    assert_eq!(nginx.exhaust("/short").header("X-Should-Retry"), None);
    let long = nginx.exhaust("/long");
    assert_eq!(long.header("X-Should-Retry"), Some("false"));
}
