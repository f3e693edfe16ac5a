//! The harness itself, against stock nginx: other tests are only as strict as it is.

use limit_id_tests::{Config, Reply, Request, Signal, repository_root};

fn proxy() -> Config {
    Config::new(
        "server {
             %listen%;
             location / {
                 proxy_pass http://%upstream%;
                 proxy_set_header X-Client $remote_addr;
             }
         }",
    )
    .without_module()
}

#[test]
#[should_panic(expected = "faults in the error log")]
fn a_worker_that_dies_fails_the_test() {
    let nginx = proxy().start();
    nginx.signal_process(nginx.worker_pids()[0], Signal::KILL);
    nginx.wait_for_log("exited on signal");
}

#[test]
fn a_whole_file_shares_no_path_with_other_tests() {
    let text = "events {} http { server { %listen%; location / { empty_gif; } } }";
    let nginx = Config::whole_file(text).without_module().start();
    assert_eq!(nginx.status("/"), 200);
    assert_eq!(
        nginx.read_file("nginx.pid").trim(),
        nginx.master_pid().to_string()
    );
    assert!(nginx.wait_for_lines("access.log", 1)[0].contains("GET / "));
    assert!(nginx.dir().join("proxy_temp").is_dir());
}

#[test]
fn requests_and_replies_cross_nginx_over_both_protocols() {
    let nginx = proxy().start();
    let upstream = nginx.upstream();
    upstream.reply_with(|request| Reply::status(201).body(request.body.clone()).chunked(2));
    let request = Request::post("/", "hello").chunked(3);

    let over_http1 = nginx.send(request.clone().from_address("127.0.0.9"));
    let over_http2 = nginx.connect_http2().send(request);

    assert_eq!((over_http1.status, over_http1.text()), (201, "hello"));
    assert_eq!((over_http2.status, over_http2.text()), (201, "hello"));
    let client = upstream.requests()[0].headers.clone();
    assert_eq!(client.get("X-Client"), Some("127.0.0.9"));
}

#[test]
fn nginx_serves_after_a_reload_a_killed_worker_and_a_restart() {
    let mut nginx = proxy().workers(2).start();
    let mut held = nginx.begin_held("/hold");
    nginx.reload();
    assert_eq!(nginx.worker_pids().len(), 2);
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    drop(held);

    nginx.kill_worker(nginx.worker_pids()[0]);
    assert_eq!(nginx.status("/"), 200);
    nginx.kill();
    nginx.restart();
    assert_eq!(nginx.status("/"), 200);
}

#[test]
fn a_bad_config_gives_its_message() {
    assert!(proxy().check().is_ok());
    let message = proxy().main("nonsense;").check().unwrap_err();
    assert!(message.contains(r#"unknown directive "nonsense""#));
}

/// Cargo does not find the files by itself, and one that no `mod` line names would never run.
#[test]
fn every_file_of_tests_is_part_of_the_suite() {
    let root = repository_root().join("tests/tests");
    let mut parents = vec![(root.join("suite.rs"), root)];
    while let Some((parent, directory)) = parents.pop() {
        let text = std::fs::read_to_string(&parent).unwrap();
        for path in directory
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            if path.is_dir() {
                parents.push((path.with_extension("rs"), path));
            } else if path != parent && path.extension().is_some_and(|extension| extension == "rs")
            {
                let line = format!("mod {};", path.file_stem().unwrap().display());
                assert!(text.contains(&line), "{} lacks `{line}`", parent.display());
            }
        }
    }
}
