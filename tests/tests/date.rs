//! The machine's date is stepped under a running nginx.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use limit_id_tests::{Config, Nginx, wait_until};

use crate::idempotency::{gateway, is_replay, order};

/// libfaketime reads the step from a file at each call.
fn start(http: &str) -> (Nginx, impl Fn(&Nginx, &str) + use<>) {
    let library = format!(
        "/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1",
        std::env::consts::ARCH
    );
    assert!(
        Path::new(&library).exists(),
        "libfaketime is missing: scripts/test installs it"
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "+0").unwrap();
    fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    let config = Config::new(http)
        .env("LD_PRELOAD", &library)
        .env("FAKETIME_TIMESTAMP_FILE", file.path().to_str().unwrap());
    let nginx = config
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .start();
    let step = move |nginx: &Nginx, seconds: &str| {
        // In place, because an empty file would mean the true date.
        std::io::Write::write_all(
            &mut fs::File::options().write(true).open(&file).unwrap(),
            seconds.as_bytes(),
        )
        .unwrap();
        wait_until("nginx to have the date", || {
            let told: f64 = nginx.send("/date").text().parse().unwrap();
            (told - jiff::Timestamp::now().as_second() as f64 - seconds.parse::<f64>().unwrap())
                .abs()
                < 5.0
        });
    };
    (nginx, step)
}

const PAGES: &str = "location /date { return 200 $msec; } location /limits/ { limit_id_api; }";

#[test]
fn a_date_that_is_far_ahead_for_a_while_ends_no_window_and_no_record() {
    let locations = format!("{PAGES} location /month {{ limit_id zone=z; empty_gif; }}");
    let (mut nginx, step) = start(&format!(
        "limit_id_zone $arg_k zone=z:64k quota=1/month state=z; {}",
        gateway("", &locations)
    ));
    let keys = |range: std::ops::Range<u32>| range.map(|key| format!("/month?k={key}"));
    assert_eq!(
        (
            nginx.connect().count_status(200, keys(0..100)),
            nginx.status(order("k"))
        ),
        (100, 200)
    );
    step(&nginx, "+3456000");
    assert_eq!(nginx.connect().count_status(200, keys(50..300)), 200);
    nginx.reload();
    // Long enough to sweep the table and save it.
    thread::sleep(Duration::from_secs(5));
    step(&nginx, "+0000000");
    assert!(is_replay(&nginx.send(order("k"))));
    nginx.restart();
    assert_eq!(nginx.connect().count_status(429, keys(0..300)), 300);
}

#[test]
fn windows_go_on_ending_after_the_date_is_stepped_back() {
    let (nginx, step) = start(&format!(
        "limit_id_zone all zone=z:64k quota=1/second;
         server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} {PAGES} }}"
    ));
    assert_eq!(nginx.status("/"), 200);
    step(&nginx, "-20");
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(1010));
        assert_eq!(nginx.status("/"), 200);
    }
}
