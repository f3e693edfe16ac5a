//! The early exit changes nothing that a client or a counter could show.

use crate::request::{Node, Request};
use limit_id_policy::admission::Driver;

const ZONES: &str = "limit_id_key $caller authorization ip;
    limit_id_zone $caller zone=paced:1m  rate=2r/s;
    limit_id_zone $user   zone=burst:1m  rate=5r/s;
    limit_id_zone $caller zone=short:1m  quota=4/3s;
    limit_id_zone all     zone=shared:1m quota=40/20s;";
const LINES: [&str; 4] = [
    "limit_id zone=paced burst=3 delay=1;",
    "limit_id zone=burst burst=2 nodelay;",
    "limit_id zone=short;",
    "limit_id zone=shared;",
];

/// All that the answer, its headers and the variables are made of.
fn result(request: &'static Request) -> String {
    let action = request.arrive();
    let admission = request.admitted();
    let summary = admission.summary().map(|it| (it.status, it.retry_after));
    let claims = admission.claims().unwrap();
    let claims = Vec::from_iter(claims.iter().map(|it| (it.id, it.outcome, it.reading)));
    format!("{action} {summary:?} {claims:?} {}", request.node.spent())
}

#[test]
fn it_agrees_with_the_full_way_on_seeded_traffic() {
    let mut random = fastrand::Rng::with_seed(24);
    for subset in 1..16 {
        let chosen = (0..4).filter(|index| subset >> index & 1 == 1);
        let lines = Vec::from_iter(chosen.map(|index| LINES[index])).join("\n");
        let [early, full] = [(); 2].map(|()| Node::new(&format!("{ZONES}\n/ {{\n{lines}\n}}")));
        let mut passed = 0;
        for _ in 0..400 {
            let token = ["Bearer a", "Bearer b", "bearer  a", ""][random.usize(..4)];
            let user = ["ann", "bo", "cy"][random.usize(..3)];
            // Under `rejections=`, only an accepted credential leaves early.
            let standing = if random.usize(..8) == 0 {
                "$new"
            } else {
                "$confirmed"
            };
            let parts = [("Authorization", token), ("$user", user), (standing, "1")];
            let pause = [0, 0, 1, 90, 700][random.usize(..5)];
            early.wait(pause);
            full.wait(pause);
            // A request that has an admission never takes the early exit.
            let in_full = full.request(&parts);
            in_full.admission_or_new().unwrap();
            let expected = result(in_full);
            assert_eq!(result(early.request(&parts)), expected, "{lines}");
            passed += usize::from(expected.starts_with("pass"));
        }
        assert!((40..400).contains(&passed), "{lines}: {passed} passed");
    }
}
