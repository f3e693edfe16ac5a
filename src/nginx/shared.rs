//! Shared memory zones, as slices of atomic words.

use super::cycle::Common;
use super::private::segment::{self, Label, Segment};
use super::private::slab::{take_all_pages, words};
use super::{Conf, Cycle, ERROR, Level, OK, bytes, elements, guarded, module};
use limit_id_limiter::lock::Word;
use limit_id_policy::config::{Error, Host, Result};
use ngx::ffi::*;
use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::rc::Rc;

/// What a feature lays over a zone's words.
pub trait Layout: 'static {
    type Over<'m>;

    /// Its body is `over`, which compiles only if nothing of a shorter life can be put into it.
    fn shorten<'a, 'm: 'a>(over: &'a Self::Over<'m>) -> &'a Self::Over<'a>;
}

/// Plain words.
impl Layout for [Word] {
    type Over<'m> = &'m [Word];

    fn shorten<'a, 'm: 'a>(over: &'a &'m [Word]) -> &'a &'a [Word] {
        over
    }
}

pub struct NewMemory<'m, 'o> {
    pub cycle: Cycle<'o>,
    pub words: &'m [Word],
    /// The last configuration's memory of this name, if the new one replaces it.
    pub replaced: Option<&'o [Word]>,
}

/// A zone. It is there from when its configuration has been read until that ends. The `'static`
/// never leaves this file. Under `master_process off`, a reload unmaps a replaced zone early, as it
/// does stock's.
pub struct Shared<L: Layout + ?Sized>(Rc<UnsafeCell<Option<L::Over<'static>>>>);

impl<L: Layout + ?Sized> Clone for Shared<L> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}

impl<L: Layout + ?Sized> Shared<L> {
    /// The cycle bounds the borrow by one call from nginx, or by a request.
    #[inline]
    pub fn get<'c>(&'c self, _: Cycle<'c>) -> Option<&'c L::Over<'c>> {
        // SAFETY: only `init` and the end of the cycle write it, and no such borrow lasts into
        // either.
        unsafe { &*self.0.get() }.as_ref().map(L::shorten)
    }

    /// For code that the event loop calls back, which has no cycle at hand.
    pub fn with<R>(&self, work: impl for<'c> FnOnce(&'c L::Over<'c>) -> R) -> Option<R> {
        super::with_cycle(|cycle| self.get(cycle).map(work)).flatten()
    }
}

/// A zone of which it is yet to be said how it shows in the node's health.
#[must_use]
pub struct Unwatched<L: Layout + ?Sized> {
    shared: Shared<L>,
    /// Its name and size. A reload keeps the memory if it keeps these.
    pub identity: (String, usize),
}

impl<L: Layout + ?Sized> Unwatched<L> {
    /// For fixed contents, and for a copy of what is watched elsewhere.
    pub fn cannot_fill(self) -> Shared<L> {
        self.shared
    }
}

/// Empties a zone's handles as its cycle ends.
struct Owner<L: Layout + ?Sized>(Shared<L>);

impl<L: Layout + ?Sized> Drop for Owner<L> {
    fn drop(&mut self) {
        // SAFETY: see `Shared::get`.
        unsafe { *self.0.0.get() = None };
    }
}

type OnReady = Box<dyn Fn(NewMemory<'static, '_>) -> bool>;

struct ShmZone {
    http: *const Common,
    previous: *mut ngx_slab_pool_t,
    on_ready: OnReady,
    /// Of a zone that a new master is to share.
    label: Option<Label>,
    segment: Cell<Option<Segment>>,
}

impl Conf<'_> {
    /// Asks for shared memory, which `lay_out` gets after the whole configuration is read. `None`
    /// from it refuses the configuration. A reload keeps the memory if the name and size are the
    /// same.
    pub fn share<L: Layout + ?Sized>(
        &self,
        name: &str,
        size: usize,
        lay_out: impl for<'m> Fn(NewMemory<'m, '_>) -> Option<L::Over<'m>> + 'static,
    ) -> Result<Unwatched<L>> {
        self.add_zone(name, size, None, lay_out)
    }

    /// As [`Self::share`], but a binary upgrade keeps the memory too, if `layout` is also the same.
    /// The workers of both masters then use it.
    pub fn share_with_new_master<L: Layout + ?Sized>(
        &self,
        name: &str,
        size: usize,
        layout: u64,
        lay_out: impl for<'m> Fn(NewMemory<'m, '_>) -> Option<L::Over<'m>> + 'static,
    ) -> Result<Unwatched<L>> {
        let label = Label {
            name: name.to_owned(),
            size,
            layout,
        };
        self.add_zone(name, size, Some(label), lay_out)
    }

    /// In a binary upgrade, a copy of what the old master shares under this name.
    pub fn inherited_words(&self, name: &str) -> Option<Vec<u64>> {
        let inherited = segment::inherited(self.cycle());
        inherited.iter().find(|it| it.0.name == name)?.1.read()
    }

    fn add_zone<L: Layout + ?Sized>(
        &self,
        name: &str,
        size: usize,
        label: Option<Label>,
        lay_out: impl for<'m> Fn(NewMemory<'m, '_>) -> Option<L::Over<'m>> + 'static,
    ) -> Result<Unwatched<L>> {
        let shared = Shared(Rc::new(UnsafeCell::new(None)));
        let owner = Owner::<L>(shared.clone());
        let on_ready: OnReady = Box::new(move |memory| {
            let owner = &owner;
            let Some(over) = lay_out(memory) else {
                return false;
            };
            // SAFETY: see `Shared::get`.
            unsafe { *owner.0.0.get() = Some(over) };
            true
        });
        let zone = self.keep(ShmZone {
            http: self.raw_main_conf(),
            previous: self.previous().pool(name),
            on_ready,
            label,
            segment: Cell::new(None),
        })?;
        let identity = (name.to_owned(), size);
        let mut name = self.string(name)?;
        // SAFETY: the name is in the configuration's pool, and the entry is ours to fill.
        let entry =
            unsafe { ngx_shared_memory_add(self.raw, &mut name, size, module::tag()).as_mut() }
                .ok_or(Error::Logged)?;
        entry.init = Some(init);
        entry.data = zone.cast();
        Ok(Unwatched { shared, identity })
    }

    /// For fixed contents.
    pub fn share_words(&self, name: &str, size: usize) -> Result<Shared<[Word]>> {
        self.share::<[Word]>(name, size, |new| Some(new.words))
            .map(Unwatched::cannot_fill)
    }

    /// Has nginx refuse the configuration after it has read all of it. Logs nothing.
    pub(super) fn fail_later(&self) -> Result<()> {
        self.share::<[Word]>("limit_id:refusal", self.min_zone_size(), |_| None)
            .map(drop)
    }

    /// On a reload, the running configuration's memory of this name.
    pub fn previous_memory(&self, name: &str) -> Option<&[Word]> {
        self.previous().memory(name)
    }

    /// The names and sizes of the zones that have this text in their names: on a reload the running
    /// configuration's, and in a binary upgrade those that the old master shares.
    pub fn previous_zones(&self, text: &str) -> Vec<(String, usize)> {
        let inherited = segment::inherited(self.cycle()).iter();
        let inherited = inherited.filter(|(it, _)| it.name.contains(text));
        let mut zones = Vec::from_iter(inherited.map(|(it, _)| (it.name.clone(), it.size)));
        if let Previous(Some(old)) = self.previous() {
            // SAFETY: the list holds zones, whose names last as long as it. At start it is zeros.
            zones.extend(unsafe {
                elements::<ngx_shm_zone_t>(&old.shared_memory).filter_map(|zone| {
                    let name = str::from_utf8(bytes((*zone).shm.name)).ok()?;
                    name.contains(text)
                        .then(|| (name.to_owned(), (*zone).shm.size))
                })
            });
        }
        zones
    }

    fn previous(&self) -> Previous<'_> {
        // SAFETY: the old cycle outlasts the reading of the new one.
        Previous(unsafe { self.cycle().old_cycle.as_ref() })
    }

    /// Has the master run `work` once the configuration can no longer be refused, before
    /// [`MasterStart`](super::ProcessEvent::MasterStart). The last configuration's workers still run.
    pub fn on_commit(&mut self, work: impl Fn(Cycle<'_>, Previous<'_>) + 'static) {
        self.common_mut().on_commit.push(Box::new(work));
    }
}

pub(super) type OnCommit = Box<dyn Fn(Cycle<'_>, Previous<'_>)>;

/// The configuration that a reload replaces, while its zones are still mapped.
#[derive(Clone, Copy)]
pub struct Previous<'p>(Option<&'p ngx_cycle_t>);

impl<'p> Previous<'p> {
    pub fn memory(self, name: &str) -> Option<&'p [Word]> {
        // SAFETY: only this module's zones have such names, and they are mapped for `'p`.
        unsafe { words(self.pool(name)) }
    }

    fn pool(self, name: &str) -> *mut ngx_slab_pool_t {
        let Some(old) = self.0 else {
            return std::ptr::null_mut();
        };
        // SAFETY: the list holds zones. At start it is zeros.
        unsafe {
            elements::<ngx_shm_zone_t>(&old.shared_memory)
                .find(|&zone| bytes((*zone).shm.name) == name.as_bytes())
                .map_or(std::ptr::null_mut(), |zone| (*zone).shm.addr.cast())
        }
    }
}

/// # Safety
/// For `init_module`, which nginx calls before it frees the old cycle and its zones.
pub(super) unsafe fn commit(cycle: Cycle<'_>) {
    // SAFETY: both cycles are live.
    let previous = Previous(unsafe { (*cycle.common().cycle).old_cycle.as_ref() });
    for work in &cycle.common().on_commit {
        guarded((), || work(cycle, previous));
    }
}

/// Puts the old master's segment in the place of `words`, or else a new one.
///
/// # Safety
/// As for [`Segment::map_over`].
unsafe fn map_segment(cycle: Cycle<'_>, label: &Label, words: &[Word]) -> Option<Segment> {
    // SAFETY: the cycle is live, and the caller vouches for `words`.
    let mapped = unsafe {
        let inherited = segment::inherited(&*cycle.common().cycle);
        match inherited.iter().find(|it| it.0 == *label) {
            Some(&(_, segment)) if segment.map_over(words).is_ok() => Ok(segment),
            _ => Segment::create(words),
        }
    };
    let warn = |error: &std::io::Error| {
        let name = &label.name;
        cycle.log(
            Level::Warn,
            format_args!("limit_id: a binary upgrade will not share \"{name}\", which has got no System V memory: {error}"),
        );
    };
    mapped.inspect_err(warn).ok()
}

unsafe extern "C" fn init(entry: *mut ngx_shm_zone_t, kept: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes an entry that `share` filled, with a slab pool at its address, and the
    // last configuration's data if it keeps that one's memory. It has read the whole configuration
    // by now. A new zone's words are whole pages.
    guarded(ERROR, || unsafe {
        let zone = &*(*entry).data.cast::<ShmZone>();
        let pool = (*entry).shm.addr.cast::<ngx_slab_pool_t>();
        let is_new = (*pool).data.is_null();
        if is_new {
            take_all_pages(pool);
        }
        let replaced = words(zone.previous).filter(|_| is_new);
        let Some(words) = words(pool) else {
            return ERROR;
        };
        let cycle = Cycle::from_raw(zone.http);
        if let Some(label) = zone.label.as_ref().filter(|_| !cycle.is_only_tested()) {
            zone.segment.set(if is_new {
                map_segment(cycle, label, words)
            } else {
                kept.cast::<ShmZone>()
                    .as_ref()
                    .and_then(|it| it.segment.get())
            });
            if let Some(segment) = zone.segment.get()
                && segment.announce(label, &*cycle.common().cycle).is_err()
            {
                return ERROR;
            }
        }
        let memory = NewMemory {
            cycle,
            words,
            replaced,
        };
        if (zone.on_ready)(memory) { OK } else { ERROR }
    })
}
