//! The command's reader of configurations, and with it the module's own of directives.

#![no_main]

use limit_id_fuzz::command::{check_reports, output};

const LOG: &[u8] =
    br#"203.0.113.7 - ann [05/Jan/2026:10:00:26 +0000] "GET /api/a?b=c HTTP/1.1" 200 5 "-" "curl"
203.0.113.7 - ann [05/Jan/2026:10:00:26 +0000] "POST /login HTTP/1.1" 401 5 "-" "curl"
2001:db8::1 - - [05/Jan/2026:10:00:27 +0000] "GET / HTTP/2.0" 404 5 "-" "curl"
"#;

libfuzzer_sys::fuzz_target!(|conf: &[u8]| {
    if output("explain", conf, None, &[]).is_some() {
        output("explain", conf, None, &["http://localhost:8080/api/a"]);
        check_reports(conf, LOG);
    }
});
