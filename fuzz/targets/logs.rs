//! The command's reader of access logs, and the replay of what it finds.

#![no_main]

use limit_id_fuzz::command::check_reports;

const CONF: &str = r#"
    log_format json escape=json '{"t":$msec,"d":$request_time,"a":"$remote_addr","r":"$request","k":"$caller","c":"$http_cost"}';
    limit_id_key  $caller authorization $remote_user ip;
    limit_id_zone $caller zone=rate:32k  rate=1r/s;
    limit_id_zone $caller zone=quota:32k quota=3/1m sliding distinct=$uri ban=1s..1m;
    limit_id_zone $caller zone=costs:32k quota=9/month;
    limit_id_zone all     zone=slots:32k concurrent=1;
    server {
        listen 8080;
        rewrite ^/old/(.*) /$1 last;
        limit_id zone=rate burst=2;
        location ~ \.php$ { limit_id zone=quota count=404; try_files $uri /; }
        location / { limit_id zone=costs cost=$http_cost refund=5xx; limit_id zone=slots queue=1s max_queue=2 fair=$caller; }
    }"#;

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    check_reports(CONF.as_bytes(), log);
    // Few mutations would find the second format by themselves.
    let as_json = |(line, number): (&[u8], u64)| {
        let mut parts = line
            .split(|&byte| byte == b' ')
            .map(String::from_utf8_lossy);
        let [d, r, k, c] = [(); 4].map(|()| parts.next().unwrap_or_default());
        format!(
            r#"{{"t":1800000000.{number},"d":{d},"a":"::1","r":"GET /{r} HTTP/1.1","k":"{k}","c":"{c}"}}"#
        ) + "\n"
    };
    let log: String = log
        .split(|&byte| byte == b'\n')
        .zip(0..)
        .map(as_json)
        .collect();
    check_reports(CONF.as_bytes(), log.as_bytes());
});
