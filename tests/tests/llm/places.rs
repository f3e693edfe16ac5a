//! A budget behaves alike in shared memory, in a store and with `lease`.

use super::{
    PRICES, http, in_every_place, logged, spent, start, start_with, wait_until_it_stands_at,
};
use limit_id_tests::model::chat;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Request, wait_until};
use serde_json::json;

/// Holds 100 tokens, or 196 millionths of a dollar.
fn call() -> Request {
    chat(json!({"max_tokens": 96, "stream": true}))
}

#[test]
fn of_fifty_parallel_calls_ten_fit_and_without_a_wait_the_others_are_told_to_come_right_back() {
    for (limit, used) in [
        ("quota=1000/1h unit=tokens", json!(170)),
        ("quota=0.00196/1h unit=usd", json!(0.000_22)),
    ] {
        in_every_place(limit, "limit_id_llm wait=0;", |nginx| {
            let mut calls: Vec<_> = (0..50)
                .map(|_| nginx.begin(call().header("Hold", "all")))
                .collect();
            wait_until("each call to be held or refused", || {
                nginx.upstream().held() + nginx.read_file("calls.log").lines().count() == 50
            });
            nginx.upstream().release();
            let refusals: Vec<_> = calls
                .iter_mut()
                .map(|call| call.response())
                .filter(|it| it.status != 200)
                .collect();
            assert_eq!(refusals.len(), 40);
            for refusal in refusals {
                assert_eq!(
                    (
                        refusal.number("Retry-After"),
                        refusal.header("X-Should-Retry")
                    ),
                    (1, None)
                );
                assert!(
                    refusal.text().contains("is held by calls"),
                    "{}",
                    refusal.text()
                );
            }
            wait_until("every call to be settled", || spent(nginx) == used);
            nginx.wait_for_status(call(), 200);
        });
    }
}

#[test]
fn a_budget_that_is_spent_is_not_taken_for_held() {
    in_every_place("quota=1000/1h unit=tokens", "", |nginx| {
        let _running = nginx.begin_held(call().header("Hold", "all"));
        assert_eq!(nginx.status(call().header("Uses", "950 0")), 200);
        wait_until_it_stands_at(nginx, 950, 100);
        assert!(nginx.send(call()).number("Retry-After") > 3000);
    });
}

#[test]
fn one_node_knows_of_anothers_holds() {
    let redis = Redis::start();
    let config = node(
        &format!("{} timeout=30s", redis.url()),
        &http(
            "quota=150/1h unit=tokens store=fleet",
            "limit_id zone=z; limit_id_llm wait=0;",
        ),
    );
    let nodes = [(); 2].map(|()| start_with(config.clone()));
    nodes
        .iter()
        .for_each(|node| drop(node.wait_for_log("is up")));
    let mut running = nodes[0].begin_held(call().header("Hold", "all"));
    assert_eq!(
        [(); 20].map(|()| nodes[1].send(call()).number("Retry-After")),
        [1; 20]
    );
    nodes[0].upstream().release();
    assert_eq!(running.response().status, 200);
    wait_until_it_stands_at(&nodes[1], 17, 0);
    assert_eq!(nodes[1].status(call()), 200);
}

#[test]
fn a_client_that_leaves_while_the_store_decides_pays_nothing() {
    let redis = Redis::start();
    let nginx = start_with(node(
        &format!("{} timeout=30s", redis.url()),
        &http("quota=900/1h unit=tokens store=fleet", "limit_id zone=z;"),
    ));
    nginx.wait_for_log("is up");
    assert_eq!(nginx.status(call()), 200);
    wait_until("the settlement", || spent(&nginx) == 17);
    crate::fleet::pause(&redis);
    let client = nginx.begin(call());
    crate::fleet::wait_for_held_call(&redis);
    drop(client);
    logged(&nginx, 2);
    crate::fleet::resume(&redis);
    wait_until("the hold to end", || {
        spent(&nginx) == 17 && redis.keys().len() == 1
    });
}

#[test]
fn dollars_outlast_a_reload_and_a_restart_and_are_never_taken_for_tokens() {
    let config = |limit| {
        Config::new(http(&format!("{limit} state=z.state"), "limit_id zone=z;"))
            .file("prices.json", PRICES)
    };
    let mut nginx = start("quota=1/1h unit=usd state=z.state", "limit_id zone=z;");
    let mut running = nginx.begin_held(call().header("Hold", "all"));
    nginx.reload();
    nginx.upstream().release();
    assert_eq!(
        (running.response().status, spent(&nginx)),
        (200, json!(0.000_022))
    );
    drop(running);
    nginx.restart();
    assert_eq!(spent(&nginx), 0.000_022);
    nginx.reload_with(config("quota=1000/1h unit=tokens"));
    assert_eq!(spent(&nginx), 0);
}
