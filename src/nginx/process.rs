//! This process: its start and end, its id, and the others that it may wait for.

use super::private::cache_manager::add_manager;
use super::{Cycle, Level, OK, ProcessEvent, every, guarded, log, with_cycle};
use limit_id_limiter::lock::{Peers, Process};
use ngx::ffi::*;

/// Often enough for a killed worker's slots to return within two seconds.
const TICK_MILLISECONDS: u64 = 500;
const UPKEEP_MILLISECONDS: ngx_msec_t = 200;

#[inline]
pub fn process() -> Process {
    Process {
        // SAFETY: nginx writes it only as a process starts.
        id: unsafe { ngx_pid } as u32,
        peers: &Peers { is_alive, on_stall },
    }
}

fn is_alive(id: u32) -> bool {
    let Ok(id @ 1..) = libc::pid_t::try_from(id) else {
        return false;
    };
    // SAFETY: signal 0 is never delivered; the call only looks the process up.
    let found = unsafe { libc::kill(id, 0) } == 0;
    if found {
        !is_unreaped_child(id)
    } else {
        std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
    }
}

/// The master cannot reap a worker while it waits for that worker's lock.
fn is_unreaped_child(id: libc::pid_t) -> bool {
    // SAFETY: zeros are a valid result. `WNOWAIT` leaves the child for nginx to reap.
    unsafe {
        let mut found = std::mem::zeroed::<libc::siginfo_t>();
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        !is_worker()
            && libc::waitid(libc::P_PID, id as libc::id_t, &mut found, options) == 0
            && found.si_pid() == id
    }
}

fn on_stall(holder: u32) {
    let advice = "if it is frozen, resume it or kill it";
    log(
        Level::Alert,
        format_args!("limit_id: waiting for a lock that the process {holder} holds; {advice}"),
    );
}

fn kind() -> u32 {
    // SAFETY: nginx writes it only as a process starts.
    unsafe { ngx_process as u32 }
}

/// nginx's cache manager and loader start modules too.
fn is_worker() -> bool {
    matches!(kind(), NGX_PROCESS_WORKER | NGX_PROCESS_SINGLE)
}

/// Never fails, because that would end a master that reloads.
pub(super) unsafe extern "C" fn init_module(raw: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the cycle that it has just read.
    guarded((), || unsafe {
        // Without an `http` block, this is its first call.
        super::note_thread();
        let Some(cycle) = Cycle::of(raw).filter(|_| ngx_test_config == 0) else {
            return;
        };
        super::clock::WORKERS_FOLLOW_DATE.store(
            cycle.common().needs_tick.get(),
            std::sync::atomic::Ordering::Relaxed,
        );
        super::shared::commit(cycle);
        cycle.announce(ProcessEvent::MasterStart);
        if cycle.common().needs_upkeep && add_manager(raw, Some(manage)).is_none() {
            cycle.log(
                Level::Alert,
                format_args!("limit_id: no memory to start the cache manager"),
            );
        }
    });
    OK
}

pub(super) extern "C" fn init_process(_: *mut ngx_cycle_t) -> ngx_int_t {
    if is_worker() {
        guarded(None, || {
            with_cycle(|cycle| {
                cycle.announce(ProcessEvent::WorkerStart);
                if cycle.common().needs_tick.get() {
                    every(TICK_MILLISECONDS, tick);
                }
            })
        });
    }
    OK
}

impl Cycle<'_> {
    /// Whether this worker only finishes the requests that it has.
    pub fn is_draining(self) -> bool {
        // SAFETY: only nginx's thread writes it.
        unsafe { ngx_exiting != 0 }
    }

    /// A worker with nothing but rates sleeps until it has a date to word, or log lines to count.
    #[inline]
    pub fn start_ticking(self) {
        if !self.common().needs_tick.replace(true) {
            super::clock::take_machine_date();
            every(TICK_MILLISECONDS, tick);
        }
    }
}

fn tick(cycle: Cycle<'_>) {
    super::clock::follow_date();
    cycle.announce(ProcessEvent::WorkerTick);
    // Under `master_process off` there is no cache manager.
    if kind() == NGX_PROCESS_SINGLE {
        cycle.announce(ProcessEvent::Upkeep);
    }
}

fn announce(event: ProcessEvent) {
    guarded(None, || with_cycle(|cycle| cycle.announce(event)));
}

extern "C" fn manage(_: *mut std::ffi::c_void) -> ngx_msec_t {
    announce(ProcessEvent::Upkeep);
    UPKEEP_MILLISECONDS
}

pub(super) extern "C" fn exit_process(_: *mut ngx_cycle_t) {
    if is_worker() {
        announce(ProcessEvent::WorkerStop);
    }
}

pub(super) unsafe extern "C" fn exit_master(raw: *mut ngx_cycle_t) {
    // SAFETY: nginx passes the running cycle.
    if let Some(cycle) = unsafe { Cycle::of(raw) } {
        cycle.announce(ProcessEvent::MasterStop);
    }
}
