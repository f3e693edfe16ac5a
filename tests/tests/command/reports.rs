use super::{Files, TWO_AN_HOUR, combined, command, text_of};
use limit_id_tests::repository_root;

#[test]
fn each_suggested_limit_refuses_as_many_callers_as_it_says() {
    let mut random = fastrand::Rng::with_seed(1);
    let line = |n: u64| {
        let caller = (random.f64().powi(3) * 1500.0) as u32;
        format!(
            "{}.{:03} 0.{:03} 10.0.{}.{} \"GET / HTTP/1.1\"\n",
            1_800_000_000 + n / 50,
            n % 50 * 20,
            random.u32(..900),
            caller / 250,
            caller % 250
        )
    };
    let log: String = (0..8000).map(line).collect();
    let zones = [
        "rate=1r/s;",
        "quota=9/minute;",
        "quota=9/30s;",
        "quota=9/30s sliding;",
        "concurrent=9;",
    ];
    for zone in zones.map(|limit| format!("limit_id_zone $remote_addr zone=z:1m {limit}")) {
        let conf = format!(
            "log_format f '$msec $request_time $remote_addr \"$request\"'; {zone} server {{ limit_id zone=z; }}"
        );
        let files = Files::new(&conf, &log);
        let suggested = files.json("suggest conf log")["suggestions"][0].clone();
        for limit in suggested["limits"].as_array().unwrap() {
            let line = limit["line"].as_str().unwrap();
            let changed = conf.replace(
                if line.starts_with("limit_id_zone") {
                    &zone
                } else {
                    "limit_id zone=z;"
                },
                line,
            );
            let refused =
                Files::new(&changed, &log).json("replay conf log")["zones"][0]["callers_refused"]
                    .clone();
            assert_eq!(refused, limit["callers_refused"], "{line}");
            assert!(
                refused.as_f64().unwrap()
                    <= suggested["callers"].as_f64().unwrap()
                        * (100.0 - limit["percent"].as_f64().unwrap())
                        / 100.0
                        + 1e-6
            );
        }
        assert!(
            suggested["limits"][0]["callers_refused"].as_u64() > Some(0),
            "{suggested}"
        );
    }
}

#[test]
fn a_change_is_held_against_the_old_config_and_can_fail_a_build() {
    let files = Files::new(TWO_AN_HOUR, &combined("::1", 0, "/").repeat(10))
        .with("old", TWO_AN_HOUR.replace("2/1h", "3/1h"));
    assert_eq!(
        files.json("replay conf log --against old")["against"].to_string(),
        r#"{"newly_refused":1,"no_longer_refused":0,"refused":7}"#
    );
    assert!(
        files
            .text("replay conf log --against old --each")
            .contains("T09:00:00.200Z / REJECTED z PASSED -\n")
    );
    let code = |more| {
        files
            .run(&format!("replay conf log --fail-above {more}"))
            .status
            .code()
            .unwrap()
    };
    assert_eq!(
        ["79%", "80%", "9% --against old", "10% --against old", "1"].map(code),
        [1, 0, 1, 0, 2]
    );
}

#[test]
fn every_example_is_explained() {
    for entry in repository_root().join("nginx-conf").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|it| it == "conf") {
            assert!(
                text_of(command().arg("explain").arg(&path).output().unwrap())
                    .contains("location "),
                "{path:?}"
            );
        }
    }
    let files = Files::new(&TWO_AN_HOUR.replace("zone=z;", "\nzone=y;"), "");
    assert!(
        files
            .error("explain conf")
            .contains("unknown zone \"y\": no \"limit_id_zone\" defines it in conf:1")
    );
}

#[test]
fn reading_ones_usage_is_explained_and_replayed_as_free() {
    let conf = TWO_AN_HOUR.replace(
        "limit_id zone=z;",
        "limit_id zone=z; location = /me { limit_id_usage zone=z; }",
    );
    let log = ["/", "/me", "/me", "/", "/me", "/"].map(|path| combined("192.0.2.1", 0, path));
    let files = Files::new(&conf, &log.concat());
    assert!(
        files
            .text("explain conf")
            .contains("shows the caller's standing in z, free of charge")
    );
    assert_eq!(
        files.statuses(),
        ["PASSED", "-", "-", "PASSED", "-", "REJECTED"]
    );
}

#[test]
fn warnings_are_explained_and_replayed() {
    let conf = TWO_AN_HOUR.replace("2/1h", "2/1h warn=50%,100%");
    let log = [1, 1, 1, 2].map(|host| combined(&format!("192.0.2.{host}"), 0, "/"));
    let files = Files::new(&conf, &log.concat());
    assert!(
        files
            .text("explain conf")
            .contains("quota 2/1h warn=50%,100%")
    );
    assert!(
        files
            .text("replay conf log")
            .contains("2 warnings at 50%\n  1 warning at 100%")
    );
}

#[test]
fn anchored_months_are_replayed_over_short_months_and_changed_days() {
    let conf = TWO_AN_HOUR.replace("2/1h", "1/month anchor=$arg_day tz=America/New_York");
    let (new, spent) = ("PASSED", "REJECTED");
    let histories: [&[_]; 4] = [
        &[
            ("31/Jan", 31, new),
            ("27/Feb", 31, spent),
            ("28/Feb", 31, new),
            ("30/Mar", 31, spent),
            ("31/Mar", 31, new),
        ],
        // Clocks go forward in this one, which has an hour less than 28 days.
        &[
            ("14/Feb", 15, new),
            ("15/Feb", 15, new),
            ("14/Mar", 15, spent),
            ("15/Mar", 15, new),
        ],
        &[
            ("02/Jan", 1, new),
            ("06/Jan", 5, spent),
            ("01/Feb", 5, new),
            ("04/Mar", 5, spent),
            ("05/Mar", 5, new),
        ],
        // The change is first seen when the old window has gone.
        &[
            ("02/Jan", 1, new),
            ("03/Feb", 5, new),
            ("06/Feb", 5, spent),
            ("05/Mar", 5, new),
            ("05/Apr", 5, new),
        ],
    ];
    for history in histories {
        let line = |&(date, day, _): &(&str, u8, &str)| {
            combined("192.0.2.1", 0, &format!("/?day={day}")).replace("05/Jan", date)
        };
        let files = Files::new(&conf, &String::from_iter(history.iter().map(line)));
        assert_eq!(
            files.statuses(),
            Vec::from_iter(history.iter().map(|it| it.2))
        );
        assert!(
            files
                .text("explain conf")
                .contains("1/month anchor=$arg_day")
        );
    }
}

#[test]
fn the_readme_shows_what_it_prints() {
    let readme = std::fs::read_to_string(repository_root().join("README.md")).unwrap();
    let (arguments, shown) = readme
        .split_once("$ limit-id ")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0
        .split_once('\n')
        .unwrap();
    assert_eq!(
        text_of(
            command()
                .args(arguments.split(' '))
                .current_dir(repository_root())
                .output()
                .unwrap()
        ),
        shown
    );
}

#[test]
fn it_has_help_completions_and_a_man_page() {
    for arguments in ["replay --help", "completions bash", "man"] {
        assert!(
            Files::new("", "")
                .text(arguments)
                .replace('\\', "")
                .contains("--fail-above"),
            "{arguments}"
        );
    }
}

#[test]
fn no_text_of_a_configuration_can_drive_the_terminal() {
    let conf = "limit_id_zone $remote_addr\x1b[2J zone=z:1m quota=${plan}\x1b[2J;
                limit_id_zone $remote_addr\x1b[2J zone=y:1m quota=1/1h;
                server { server_name a\x1b[2J; location /\x1b[2J { } limit_id zone=z; limit_id zone=y; }";
    let files = Files::new(conf, &combined("10.0.0.1", 0, "/"));
    for arguments in [
        "replay conf log",
        "suggest conf log",
        "explain conf",
        "explain conf http://a/",
    ] {
        let text = files.text(arguments);
        assert!(
            !text.contains('\x1b') && text.contains("\\u{1b}[2J"),
            "{arguments}: {text}"
        );
    }
}
