//! From what became of a request to what it pays.

use crate::request::Node;
use limit_id_limiter::rule::MAX_COUNT;
use limit_id_policy::settle::{final_cost, status_of_grpc, status_of_upstreams};

fn node(quota: &str) -> &'static Node {
    Node::new(&format!(
        "limit_id_zone all zone=quota:1m quota=1/day;
         limit_id_zone all zone=rate:1m  rate=1r/s;
         limit_id_zone all zone=slots:1m concurrent=1;
         / {{
             limit_id zone=quota {quota};
             limit_id zone=rate;
             limit_id zone=slots;
         }}"
    ))
}

/// Whether a request that is answered with this status gets its quota back.
fn is_refunded(refund: &str, status: u16) -> bool {
    let node = node(refund);
    let request = node.request(&[]);
    assert_eq!(request.arrive(), "pass");
    request.admitted().on_status(request, status, true);
    request.admitted().on_end(request);
    let spent = node.spent();
    assert!(spent.ends_with(" rate=1 slots=0"), "{spent}");
    spent.starts_with("quota=0")
}

#[test]
fn a_refund_takes_statuses_and_classes() {
    for (status, expected) in [
        (200, false),
        (403, false),
        (404, true),
        (500, true),
        (599, true),
    ] {
        assert_eq!(is_refunded("refund=5xx,404", status), expected, "{status}");
    }
}

#[test]
fn leaving_is_refunded_only_by_its_own_number() {
    assert!(!is_refunded("refund=4xx", 499));
    assert!(is_refunded("refund=499", 499));
}

#[test]
fn what_was_not_charged_is_not_given_back() {
    let node = node("refund=4xx");
    assert_eq!(node.request(&[]).arrive(), "pass");
    let refused = node.request(&[]);
    assert_eq!(refused.arrive(), "429 by quota");
    refused.admitted().on_status(refused, 429, true);
    refused.admitted().on_end(refused);
    assert_eq!(node.spent(), "quota=1 rate=1 slots=1");
}

#[test]
fn a_final_cost_is_rounded_up_and_nonsense_leaves_the_first_cost() {
    let node = node("settle=$used");
    let limit = node.request(&[]).decided()[0].tag.limit;
    let cases = [
        ("0", Some(0)),
        (" 2.1 ", Some(3)),
        ("1e30", Some(MAX_COUNT)),
        ("", None),
        ("-1", None),
        ("NaN", None),
    ];
    for (text, cost) in cases {
        assert_eq!(
            final_cost(node.request(&[("$used", text)]), limit),
            cost,
            "{text}"
        );
    }
}

#[test]
fn the_first_upstream_that_does_not_succeed_decides() {
    for (statuses, expected) in [
        (&[][..], None),
        (&[None], None),
        (&[Some(200), Some(404)], Some(404)),
        (&[Some(401), Some(200)], Some(401)),
        (&[Some(200), None], None),
    ] {
        assert_eq!(
            status_of_upstreams(statuses.iter().copied()),
            expected,
            "{statuses:?}"
        );
    }
}

#[test]
fn a_grpc_status_that_is_not_0_is_no_success() {
    let statuses = [&b"0"[..], b"16", b"17", b"-1", b"", b"\xff"].map(status_of_grpc);
    assert_eq!(statuses, [200, 401, 500, 500, 500, 500]);
}
