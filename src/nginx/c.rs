//! The functions of the C files, and the proof that Rust and C agree on every other field.

use ngx::ffi::*;
use std::mem::offset_of;

include!(concat!(env!("OUT_DIR"), "/accessors.rs"));
include!(concat!(env!("OUT_DIR"), "/layout.rs"));
