//! The error log.

use super::{Level, Request};
use limit_id_identity::Escaped;
use limit_id_policy::answer::Text;
use ngx::ffi::{ngx_cycle, ngx_log_t};
use std::fmt::{Arguments, Write};

/// Logs a line that is about no request.
pub fn log(level: Level, message: Arguments<'_>) {
    super::assert_thread();
    // SAFETY: nginx has a cycle with a log before it loads any module, and only this thread
    // replaces it.
    unsafe { write((*ngx_cycle).log, level, message) }
}

/// # Safety
/// `log` must be a live log.
pub(super) unsafe fn write(log: *mut ngx_log_t, level: Level, message: Arguments<'_>) {
    // SAFETY: the log is live.
    if unsafe { (*log).log_level } < level as usize {
        return;
    }
    let mut buffer = [0; ngx::ffi::NGX_MAX_ERROR_STR as usize];
    let mut line = Text::new(&mut buffer);
    // `Text` never fails.
    let _ = line.write_fmt(message);
    // SAFETY: the log is live. The line is passed as data, not as a format.
    unsafe { ngx::log::log_error(level as usize, log, 0, line.take()) }
}

impl Request<'_> {
    #[inline]
    pub fn logs(self, level: Level) -> bool {
        // SAFETY: the connection and its log are live.
        unsafe { (*(*self.connection()).log).log_level >= level as usize }
    }

    /// Logs `message` with the client, the server, the key's label and the path. nginx's own ending
    /// is left off: it quotes the query and the referrer, which may hold a credential.
    pub fn log(self, level: Level, message: Arguments<'_>, label: Option<&[u8]>) {
        let client = Escaped(self.client_text());
        let server = Escaped(self.server_name());
        let path = Escaped(self.original_path());
        let key = label
            .map(|label| format!(", key: \"{}\"", Escaped(label)))
            .unwrap_or_default();
        // SAFETY: the connection's log is live. The copy shares its files and is used only here.
        unsafe {
            let mut log = ngx_log_t {
                handler: None,
                ..*(*self.connection()).log
            };
            write(
                &mut log,
                level,
                format_args!(
                    "{message}, client: {client}, server: {server}{key}, path: \"{path}\""
                ),
            );
        }
    }
}
