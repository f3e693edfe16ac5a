//! Somebody must pay for each call.

use super::start;
use limit_id_tests::{Config, Nginx, Port, Request, body, model};
use serde_json::json;

fn call() -> Request {
    model::chat(json!({"max_tokens": 10}))
}

fn site(lines: &str) -> Nginx {
    super::start_with(Config::new(format!(
        "map $http_plan $plan {{ free off; paid 1000/1h; }}
         limit_id_zone $http_user zone=user:64k quota=1000/1h unit=tokens;
         limit_id_zone $http_team zone=team:64k quota=1000/1h unit=tokens;
         limit_id_zone $http_user zone=planned:64k quota=$plan unit=tokens;
         server {{ %listen%; location / {{ {lines} proxy_pass http://%upstream%; }} }}"
    )))
}

#[test]
fn a_call_gets_401_if_every_key_is_empty() {
    let nginx = site("limit_id zone=user; limit_id zone=team;");
    for request in [call(), body::json("/v1/images/generations", "{}")] {
        let refused = nginx.send(request);
        assert_eq!(
            (refused.status, refused.header("WWW-Authenticate")),
            (401, Some("Bearer"))
        );
    }
    assert_eq!(nginx.upstream().count(), 0);
    assert_eq!(
        ["User", "Team"].map(|name| nginx.status(call().header(name, "a"))),
        [200; 2]
    );
    assert_ne!(nginx.status("/v1/models"), 401);
}

#[test]
fn only_the_plan_off_and_a_condition_exempt_a_caller() {
    let planned = site("limit_id zone=planned;");
    let statuses = ["free", "paid", "none"].map(|it| planned.status(call().header("Plan", it)));
    assert_eq!(statuses, [200, 401, 401]);
    let outside = site("limit_id zone=user if=$http_outside;");
    let statuses = ["0", "1"].map(|it| outside.status(call().header("Outside", it)));
    assert_eq!(statuses, [200, 401]);
}

#[test]
fn a_dry_run_neither_refuses_nor_vouches() {
    assert_eq!(site("limit_id zone=user dry_run;").status(call()), 200);
    let nginx = site("limit_id zone=user; limit_id zone=team dry_run;");
    assert_eq!(nginx.status(call().header("Team", "a")), 401);
}

#[test]
fn a_call_that_an_error_page_hands_on_is_metered_there() {
    let closed = Port::reserve();
    let nginx = start(
        "quota=20/1h unit=tokens",
        &format!(
            "location /v1/ {{ error_page 502 = @paid; proxy_pass http://{}; }}
             location @paid {{ limit_id zone=z; proxy_pass http://%upstream%; }}",
            closed.address()
        ),
    );
    assert_eq!(nginx.statuses(call(), 2), [200, 429]);
    assert_eq!(super::spent(&nginx), 17);
}

#[test]
fn a_refused_call_pays_its_usage_to_the_budget_of_the_fallback() {
    let nginx = super::start_with(Config::new(
        "limit_id_zone all zone=dear:64k quota=20/1h unit=tokens;
         limit_id_zone all zone=cheap:64k quota=45/1h unit=tokens;
         server {
             %listen%;
             location / { limit_id zone=dear; error_page 429 = @cheap; proxy_pass http://%upstream%; }
             location @cheap { limit_id zone=cheap; proxy_pass http://%upstream%; }
         }",
    ));
    assert_eq!(nginx.statuses(call(), 3), [200; 3]);
    assert_eq!(nginx.send(call()).refused_by(), Some("cheap"));
}
