//! The order of things: which limits a request meets when, what it waits for, and what it pays.

use crate::request::{Node, Request};
use limit_id_limiter::stats::Status;
use limit_id_policy::admission::{Phase, Step};

const CALL: &str = r#"{"model":"m","max_tokens":100,"messages":[]}"#;
const KEYED: (&str, &str) = ("Idempotency-Key", "k");

/// The zones of each step, with `;` between steps.
fn order(node: &Node, phase: Phase, may_replay: bool) -> String {
    let step = |step: &Step| {
        let (name, stage) = match step {
            Step::ReadBody(stage) => ("body", stage),
            Step::CheckCredentials(stage) => ("credentials", stage),
            Step::Precheck(stage) => ("precheck", stage),
            Step::RefuseBlocked(_) => return "blocks".to_owned(),
            Step::Check(stage) => ("check", stage),
            Step::ReadStanding(stage) => ("standing", stage),
            Step::LookUpRecord => return "record".to_owned(),
        };
        let zones = stage.limits.iter().map(|limit| &*limit.zone.name);
        Vec::from_iter([name].into_iter().chain(zones)).join(" ")
    };
    let steps = node.config.block("/").steps(phase, may_replay);
    Vec::from_iter(steps.iter().map(step)).join("; ")
}

fn api() -> &'static Node {
    Node::new(
        "limit_id_key $to json=/email as=email;
        limit_id_zone all   zone=a_stored:1m rate=9r/s store=fleet;
        limit_id_zone all   zone=daily:1m    quota=5/day;
        limit_id_zone all   zone=failures:1m quota=5/1h;
        limit_id_zone $to   zone=mailbox:1m  quota=3/1h;
        limit_id_zone $user zone=user:1m     rate=1r/s after_auth;
        limit_id_zone all   zone=backend:1m  concurrent=1;
        / {
            limit_id zone=backend queue=5s;
            limit_id zone=user;
            limit_id zone=mailbox;
            limit_id zone=failures refund=2xx,3xx;
            limit_id zone=daily refund=5xx;
            limit_id zone=a_stored;
        }",
    )
}

#[test]
fn local_zones_come_first_in_the_order_of_their_locks() {
    assert_eq!(
        order(api(), Phase::Preaccess, false),
        "check daily failures a_stored"
    );
}

#[test]
fn what_reads_the_body_or_says_after_auth_is_late_and_the_queue_is_last() {
    assert_eq!(
        order(api(), Phase::Precontent, false),
        "check mailbox user; check backend"
    );
}

#[test]
fn a_replay_meets_only_rates_and_counts_of_failures() {
    assert_eq!(
        order(api(), Phase::Preaccess, true),
        "check failures a_stored"
    );
    assert_eq!(
        order(api(), Phase::Precontent, true),
        "blocks; check failures user a_stored; record; \
         check daily failures mailbox user a_stored; check backend"
    );
}

/// A budget in a store, and one slot to queue for.
fn gateway() -> &'static Node {
    Node::new(
        "limit_id_zone all zone=pace:1m    rate=1r/m;
        limit_id_zone all zone=budget:1m  quota=1000/day unit=output_tokens store=fleet;
        limit_id_zone all zone=backend:1m concurrent=1;
        / {
            limit_id zone=pace burst=9 nodelay;
            limit_id zone=budget;
            limit_id zone=backend queue=5s;
        }",
    )
}

fn call(node: &'static Node) -> &'static Request {
    node.request(&[("$uri", "/v1/chat/completions"), ("body", CALL)])
}

/// One call that has the slot, and one that waits for it.
fn one_running_and_one_waiting() -> (&'static Node, &'static Request, &'static Request) {
    let node = gateway();
    let (running, waiting) = (call(node), call(node));
    assert_eq!(
        [running.arrive(), running.hear_store()],
        ["ask the store", "pass"]
    );
    assert_eq!(
        [waiting.arrive(), waiting.hear_store()],
        ["ask the store", "wait 5000 for backend"]
    );
    assert_eq!(node.spent(), "pace=2 budget=0+200 backend=1");
    (node, running, waiting)
}

#[test]
fn a_call_has_its_body_read_before_its_budget_is_held() {
    let node = gateway();
    let request = call(node).set("body", "unread");
    assert_eq!(request.arrive(), "read the body");
    assert_eq!(node.spent(), "pace=1 budget=0 backend=0");
    assert_eq!(request.set("body", CALL).wake(), "ask the store");
    assert_eq!(request.hear_store(), "pass");
    assert_eq!(node.spent(), "pace=1 budget=0+100 backend=1");
}

#[test]
fn a_waiter_gets_the_slot_that_a_finished_call_frees() {
    let (node, running, waiting) = one_running_and_one_waiting();
    node.wait(2000);
    assert_eq!(waiting.wake(), "wait 3000 for backend");
    running.admitted().on_usage(running, |_, _| 15);
    running.admitted().on_end(running);
    assert_eq!(node.spent(), "pace=2 budget=15+100 backend=0");
    assert_eq!(waiting.wake(), "pass");
    assert_eq!(node.spent(), "pace=2 budget=15+100 backend=1");
    assert_eq!(waiting.admitted().waited(), 2000);
    assert_eq!(
        waiting.admitted().summary().unwrap().status,
        Status::Delayed
    );
}

#[test]
fn a_newcomer_does_not_take_a_slot_that_is_kept_for_a_waiter() {
    let (node, running, waiting) = one_running_and_one_waiting();
    running.admitted().on_end(running);
    let newcomer = call(node);
    assert_eq!(
        [newcomer.arrive(), newcomer.hear_store()],
        ["ask the store", "wait 5000 for backend"]
    );
    assert_eq!(waiting.wake(), "pass");
}

#[test]
fn a_waiter_that_times_out_lets_its_hold_go_and_keeps_its_rate_charged() {
    let (node, _, waiting) = one_running_and_one_waiting();
    node.wait(5000);
    assert_eq!(waiting.wake(), "429 by backend");
    assert_eq!(node.spent(), "pace=2 budget=0+100 backend=1");
}

#[test]
fn a_waiter_whose_client_leaves_pays_as_if_refused_and_loses_its_place() {
    let (node, running, waiting) = one_running_and_one_waiting();
    waiting.admitted().on_client_left(waiting);
    assert_eq!(node.spent(), "pace=2 budget=0+100 backend=1");
    running.admitted().on_end(running);
    let next = call(node);
    assert_eq!(
        [next.arrive(), next.hear_store()],
        ["ask the store", "pass"]
    );
}

#[test]
fn a_post_action_ends_the_wait_of_a_request_that_has_lost_its_client() {
    let (node, _, waiting) = one_running_and_one_waiting();
    assert_eq!(
        waiting.set("post_action", "").enter("/", Phase::Precontent),
        "pass"
    );
    assert_eq!(node.spent(), "pace=2 budget=0+100 backend=1");
}

#[test]
fn a_stored_budget_beside_an_idempotency_key_resumes_in_its_own_stage() {
    let node = gateway();
    let request = call(node).set(KEYED.0, KEYED.1);
    assert_eq!(request.arrive(), "look up the record");
    assert_eq!(node.spent(), "pace=1 budget=0 backend=0");
    assert_eq!(
        [request.wake(), request.hear_store()],
        ["ask the store", "pass"]
    );
    assert_eq!(node.spent(), "pace=1 budget=0+100 backend=1");
}

fn local_and_stored() -> &'static Node {
    Node::new(
        "limit_id_zone all zone=here:1m  quota=2/day;
        limit_id_zone all zone=there:1m quota=1/day store=fleet;
        / {
            limit_id zone=here cost=$cost;
            limit_id zone=there;
        }",
    )
}

#[test]
fn a_local_refusal_makes_no_round_trip() {
    assert_eq!(
        local_and_stored().request(&[("$cost", "3")]).arrive(),
        "429 by here"
    );
}

#[test]
fn the_stores_refusal_gives_the_local_charges_back() {
    let node = local_and_stored();
    for expected in ["pass", "429 by there"] {
        let request = node.request(&[("$cost", "1")]);
        assert_eq!(
            [request.arrive(), request.hear_store()],
            ["ask the store", expected]
        );
        assert_eq!(node.spent(), "here=1 there=1");
    }
}

#[test]
fn a_store_that_does_not_answer_leaves_it_to_on_error() {
    for (on_error, expected, here) in [
        ("local", ["pass", "429 by there"], 1),
        ("allow", ["pass", "pass"], 2),
        ("deny", ["503 by there", "503 by there"], 0),
    ] {
        let node = local_and_stored();
        let answers = [(); 2].map(|()| {
            let request = node.request(&[("$cost", "1"), ("on_error", on_error)]);
            assert_eq!(request.arrive(), "ask the store");
            request.wake()
        });
        assert_eq!(answers, expected);
        assert_eq!(node.spent(), format!("here={here} there=0"));
    }
}

#[test]
fn under_stocks_rules_a_slot_is_taken_only_after_the_delay() {
    let node = Node::new(
        "limit_id_zone all zone=pace:1m  rate=1r/s;
        limit_id_zone all zone=slots:1m concurrent=2;
        / {
            limit_id_stock_rules on;
            limit_id zone=pace burst=1;
            limit_id zone=slots;
        }",
    );
    let (first, second) = (node.request(&[]), node.request(&[]));
    assert_eq!([first.arrive(), second.arrive()], ["pass", "sleep 1000"]);
    assert_eq!(node.spent(), "pace=2 slots=1");
    assert_eq!(second.wake(), "pass");
    assert_eq!(node.spent(), "pace=2 slots=2");
}

fn three_locations() -> &'static Node {
    Node::new(
        "limit_id_zone all zone=daily:1m quota=9/day;
        limit_id_zone all zone=pace:1m  rate=1r/m;
        limit_id_zone all zone=slots:1m concurrent=9;
        limit_id_zone all zone=tight:1m quota=1/day;
        / {
            limit_id zone=daily;
            limit_id zone=pace burst=9 nodelay;
            limit_id zone=slots;
        }
        /again {
            limit_id zone=daily;
        }
        /tight {
            limit_id zone=tight cost=2;
        }",
    )
}

#[test]
fn a_zone_charges_a_request_once_over_all_its_locations() {
    let node = three_locations();
    let request = node.request(&[]);
    assert_eq!(
        [request.arrive(), request.enter("/again", Phase::Preaccess)],
        ["pass", "pass"]
    );
    assert_eq!(node.spent(), "daily=1 pace=1 slots=1 tight=0");
    request.admitted().on_end(request);
    assert_eq!(node.spent(), "daily=1 pace=1 slots=0 tight=0");
}

#[test]
fn a_later_refusal_leaves_only_rates_charged_and_an_error_page_asks_the_rest_afresh() {
    let node = three_locations();
    let request = node.request(&[]);
    assert_eq!(
        [request.arrive(), request.enter("/tight", Phase::Preaccess)],
        ["pass", "429 by tight"]
    );
    assert_eq!(node.spent(), "daily=0 pace=1 slots=0 tight=0");
    assert_eq!(request.arrive(), "pass");
    assert_eq!(node.spent(), "daily=1 pace=1 slots=1 tight=0");
}

#[test]
fn a_post_action_meets_no_limits() {
    let node = three_locations();
    assert_eq!(node.request(&[("post_action", "")]).arrive(), "pass");
    assert_eq!(node.spent(), "daily=0 pace=0 slots=0 tight=0");
}

#[test]
fn a_spent_address_is_refused_before_its_forged_token_is_read() {
    for parts in [&[][..], &[KEYED]] {
        let node = Node::new(
            "limit_id_zone $binary_remote_addr zone=address:1m rate=1r/m;
            limit_id_zone $subject zone=a_user:1m rate=$invalid;
            / {
                limit_id_jwt;
                limit_id zone=address;
                limit_id zone=a_user;
            }",
        );
        let request = || {
            node.request(parts)
                .set("$binary_remote_addr", "abcd")
                .set("forged", "")
        };
        assert_eq!(request().enter("/", Phase::Preaccess), "pass");
        assert_eq!(node.spent(), "address=1 a_user=0");
        // To reach the user's limit would be a fault, since its rate cannot be read.
        let second = request().set("$subject", "alice");
        assert_eq!(second.enter("/", Phase::Preaccess), "429 by address");
        assert!(second.faults.borrow().is_empty());
    }
}
