//! All that leans on what nginx does not promise to modules. Read each new nginx against this list.
//! `layouts.c` checks the structures that no header declares. Nothing checks the rest but the
//! tests.
//!
//! - [`add_header`]: the layout of the headers filter's configuration, and the statuses that get a
//!   header without `always`.
//! - [`amend`]: an upstream builds its request from `headers_in` and `request_body`. A further try
//!   sends each buffer from its `start`, and a file from its beginning. That file can be written.
//! - [`auth_request`]: the layout of that module's configuration, and that it merges before ours.
//! - [`cache_manager`]: nginx starts that process if any path has a manager, and has made the
//!   paths' directories before `init_module`.
//! - [`channel`]: `ngx_add_channel_event` takes any descriptor, is level-triggered, and does not
//!   hold up a worker's exit.
//! - [`connection`]: the flags by which HTTP/1, 2 and 3 tell of a client that has left, and that
//!   clearing them makes it look ready. Only a stream's `queued` frames point into its buffers.
//! - [`copies`]: `set` compiles to its text and then one instruction that stores it, and an `if` ends
//!   in its own. Its variables are weak. A flush leaves a value's text and `no_cacheable` in place,
//!   and so does `auth_request_set` the latter.
//! - [`ctx`]: a variable's slot starts as zeros, survives internal redirects, is shared with
//!   subrequests, and has its flags in the top bits of its first 32.
//! - [`exchange`]: `content_handler` can be replaced before its phase, and has started its upstream
//!   when it returns. A request's cleanups run last to first, while it still has its connection.
//!   - `client`: a broken connection shows only through its events' handlers and `send_chain`.
//!     nginx puts its own back only for an error page or with the head. The connection's `data` is
//!     a request. `finalize_request` still has the connection to the upstream. A buffer whose
//!     `shadow` ends where it does stands for that one. `close` has the handlers end the request.
//!   - `interim`: before 1.29 a 103 is taken for the answer. `reinit_request` and an empty
//!     `headers_in` make an upstream ready for another head.
//!   - `relay`: the upstream's `write_event_handler` can be wrapped, and the pipe's `busy` and
//!     `out` hold what is in the temporary file.
//!   - `waiting`: a buffer's owner reuses it once it is marked as sent. A pool's `chain` lists its
//!     free links.
//! - [`maps`]: a variable's handler can be wrapped during postconfiguration. A `map` is changeable
//!   and not weak, flushes what it reads, and is read again while its value says `no_cacheable`.
//! - [`open_requests`], with `open_requests.c`: an HTTP connection's log has its request, and its
//!   `data` starts with the connection only in HTTP/2, whose streams are all in the tree of
//!   dependencies. Each HTTP/3 stream has a connection. `close` has the read event end a request.
//! - [`output`]: one bit of a connection's `buffered` is spare, and keeps a request from ending.
//!   The copy filter runs before ours. A `count` above 1 at the head means a subrequest.
//!   `header_only` drops a built-in page's body, and the flag `error_page` stops that directive.
//! - [`park`]: as for `limit_req`, a request in a phase leaves its write event idle, and nginx
//!   clears `delayed` when the timer fires. A draining worker exits once it has no timer.
//! - [`prolong`]: a main request is logged once its `count` is 0, and may be finalized with
//!   `NGX_DONE` before or after its response is.
//! - [`rewrite`]: that module is the first to join its phase, and never finalizes a request. Its
//!   configuration starts with its script, whose instructions start with their function. Only a text
//!   and the flags at a `rewrite`'s end leave part of a word unwritten. The copy filter starts anew
//!   without its context.
//! - [`segment`]: an entry can be added to the core module's `env` while zones are set up, and
//!   reaches a new master. nginx never reads a block that a zone has given out.
//! - [`slab`]: a new zone's free pages can be taken as one block, which a debug build fills with
//!   junk. `data` is ours, and `pages` to `last` gives the size.
//! - [`suppose`]: the indexed variables' handlers are read from the core's array at each use, and
//!   `geo` reads the connection's `sockaddr`.
//! - [`upstream`]: `cleanup` is set while an upstream is at work. What `upstream_states` and the
//!   pipe's flags say of each try and of the response's end. Which of `headers_in_hash`'s handlers
//!   need no upstream.
//! - [`variables`], with `variables.c`: a request's `variables` and captures can be swapped for the
//!   length of one read, and zeros are a value that has not been read.

mod add_header;
mod amend;
mod auth_request;
pub mod cache_manager;
pub mod channel;
mod connection;
pub mod copies;
pub mod ctx;
pub mod exchange;
pub mod maps;
mod open_requests;
pub mod output;
pub mod park;
mod prolong;
pub mod rewrite;
pub mod segment;
pub mod slab;
pub mod suppose;
pub mod upstream;
mod variables;
