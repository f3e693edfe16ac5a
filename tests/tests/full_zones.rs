//! What a zone does when it has no room. A 32k zone holds about 1,000 keys.

use limit_id_tests::{Nginx, Reply};

const CAPACITY: usize = 1000;

fn keys(prefix: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |n| format!("/?k={prefix}{n}"))
}

#[test]
fn a_zone_at_half_its_capacity_forgets_nothing() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_k zone=z:32k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let (mut client, count) = (nginx.connect(), CAPACITY / 2);
    assert_eq!(client.count_status(200, keys("a", count)), count);
    assert_eq!(client.count_status(429, keys("a", count)), count);
}

#[test]
fn a_flood_of_fresh_keys_pardons_no_key_that_spent_more() {
    for (limit, burst) in [("quota=10/1h", ""), ("rate=1r/h", "burst=9 nodelay")] {
        let nginx = Nginx::start(format!(
            "limit_id_zone $arg_k zone=crowded:32k {limit};
             server {{ %listen%; location / {{ limit_id zone=crowded {burst}; empty_gif; }} }}"
        ));
        let mut client = nginx.connect();
        for _ in 0..10 {
            assert_eq!(client.count_status(200, keys("spent", 50)), 50);
        }
        let flood = 10 * CAPACITY;
        assert_eq!(client.count_status(200, keys("fresh", flood)), flood);

        let log = nginx.error_log();
        let warnings = log.lines_with(r#""crowded""#);
        assert!(warnings.iter().any(|line| line.contains("full")), "{log}");
        assert!(warnings.len() < flood / 10, "{} lines", warnings.len());
        assert_eq!(client.count_status(429, keys("spent", 50)), 50, "{limit}");
    }
}

#[test]
fn on_full_refuse_answers_503_to_new_keys_and_forgets_none() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_k zone=z:32k quota=2/1h on_full=refuse;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let mut client = nginx.connect();
    let (admitted, turned_away): (Vec<_>, Vec<_>) =
        keys("k", 2 * CAPACITY).partition(|path| client.send(path.as_str()).status == 200);
    let count = admitted.len();
    assert!(count.abs_diff(CAPACITY) < CAPACITY / 5, "{count}");

    let refusal = client.send(turned_away[0].as_str());
    assert_eq!(refusal.status, 503);
    assert_eq!(refusal.json()["status"], 503);
    assert!(refusal.number("Retry-After") >= 1);
    assert_eq!(client.count_status(200, admitted.clone()), count);
    assert_eq!(client.count_status(429, admitted), count);
}

#[test]
fn a_503_from_a_full_zone_charges_no_other_limit() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=total:32k quota=10000/1h;
         limit_id_zone $arg_k zone=z:32k quota=1/1h on_full=refuse;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=total; limit_id zone=z; empty_gif; } }",
    );
    let passed = nginx.connect().count_status(200, keys("k", 2 * CAPACITY));
    assert!(passed < 2 * CAPACITY);
    assert_eq!(nginx.send("/").remaining("total"), 9999 - passed as i64);
}

#[test]
fn refused_requests_take_no_room() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_k zone=z:32k quota=1/1h on_full=refuse;
         limit_id_zone all zone=gate:32k quota=1/1h;
         server {
             %listen%;
             limit_id zone=z;
             location / { limit_id zone=gate; empty_gif; }
             location /open { empty_gif; }
         }",
    );
    let mut client = nginx.connect();
    assert_eq!(client.count_status(200, keys("k", 2 * CAPACITY)), 1);
    let newcomers = (0..100).map(|n| format!("/open?k=new{n}"));
    assert_eq!(client.count_status(200, newcomers), 100);
}

#[test]
fn expired_keys_make_room() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_k zone=z:32k quota=1/2s on_full=refuse;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    nginx.connect().count_status(200, keys("k", 2 * CAPACITY));
    for path in keys("new", 50) {
        nginx.wait_for_status(path, 200);
    }
}

#[test]
fn a_full_concurrent_zone_answers_503_until_slots_come_back() {
    const VALUES: usize = 50;
    let nginx = Nginx::start(
        "limit_id_key $caller arg=k;
         limit_id_zone $caller zone=slots:32k concurrent=1;
         server { %listen%; location / { limit_id zone=slots; proxy_pass http://%upstream%; } }",
    );
    nginx.upstream().reply_with(|_| Reply::ok().held());
    let path = |request: usize| {
        (0..VALUES).fold("/?".to_owned(), |path, n| {
            path + &format!("k={request}-{n}&")
        })
    };
    let requests = 2 * CAPACITY / VALUES;
    let mut clients: Vec<_> = (0..requests).map(|n| nginx.begin(path(n))).collect();
    let mut last = clients.pop().unwrap();
    let refusal = last.response();
    assert_eq!(refusal.status, 503);
    assert!(refusal.number("Retry-After") >= 1);
    assert_eq!(nginx.status("/?k=0-0"), 429, "a held slot was forgotten");

    nginx.upstream().reply_with(|_| Reply::ok());
    drop(clients);
    nginx.wait_for_status(path(requests), 200);
}

#[test]
fn newcomers_to_a_full_zone_are_still_limited() {
    for (quota, spent) in [("10/1h", 10), ("10/month", 10), ("10/month", 1)] {
        let nginx = Nginx::start(format!(
            "limit_id_zone $arg_k zone=z:64k quota={quota};
             server {{
                 %listen%;
                 location /    {{ limit_id zone=z; empty_gif; }}
                 location /old {{ limit_id zone=z cost={spent}; empty_gif; }}
             }}"
        ));
        let mut client = nginx.connect();
        client.count_status(200, (0..4 * CAPACITY).map(|n| format!("/old?k=old{n}")));
        let passed: usize = (0..20)
            .map(|_| client.count_status(200, keys("new", 100)))
            .sum();
        assert!(
            (1000..=1100).contains(&passed),
            "{quota}, {spent}: {passed}"
        );
    }
}
