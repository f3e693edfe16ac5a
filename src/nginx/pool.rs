//! Memory that lasts as long as an nginx pool.

use super::{OutOfMemory, guarded};
use limit_id_limiter::rule::Unit;
use limit_id_policy::answer::Text;
use ngx::ffi::{NGX_ALIGNMENT, ngx_palloc, ngx_pool_cleanup_add, ngx_pool_t};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, needs_drop};
use std::ptr::NonNull;

#[derive(Clone, Copy)]
pub struct Pool<'p>(*mut ngx_pool_t, PhantomData<*mut &'p ()>);

impl<'p> Pool<'p> {
    /// # Safety
    /// `pool` must not be destroyed during `'p`.
    #[inline]
    pub(super) unsafe fn from_raw(pool: *mut ngx_pool_t) -> Self {
        Self(pool, PhantomData)
    }

    #[inline]
    fn reserve<T>(self, count: usize) -> Result<&'p mut [MaybeUninit<T>], OutOfMemory> {
        const { assert!(align_of::<T>() <= NGX_ALIGNMENT) };
        let size = size_of::<T>()
            .checked_mul(count)
            .filter(|&size| size <= isize::MAX as usize)
            .ok_or(OutOfMemory)?;
        // SAFETY: the pool is live, and returns null or `size` aligned bytes that nothing else
        // uses.
        unsafe {
            let memory = NonNull::new(ngx_palloc(self.0, size)).ok_or(OutOfMemory)?;
            Ok(std::slice::from_raw_parts_mut(
                memory.as_ptr().cast(),
                count,
            ))
        }
    }

    /// Stores a value that needs no drop.
    #[inline(always)]
    pub fn put<T>(self, value: T) -> Result<&'p mut T, OutOfMemory> {
        const { assert!(!needs_drop::<T>()) };
        Ok(self.reserve(1)?[0].write(value))
    }

    /// As [`Self::put`], but builds the value in its place.
    #[inline]
    pub fn put_default<T: Default>(self) -> Result<&'p mut T, OutOfMemory> {
        const { assert!(!needs_drop::<T>()) };
        Ok(self.reserve(1)?[0].write(T::default()))
    }

    /// Stores a value, and drops it with the pool. Values are dropped last to first.
    pub fn keep<T: 'static>(self, value: T) -> Result<&'p mut T, OutOfMemory> {
        unsafe extern "C" fn drop_value<T>(value: *mut c_void) {
            // SAFETY: this is the box that `keep` leaked, and nginx runs a cleanup once.
            guarded((), || drop(unsafe { Box::from_raw(value.cast::<T>()) }));
        }
        let value = Box::into_raw(Box::new(value));
        // SAFETY: the box is ours until the cleanup takes it, or is taken back if there is none.
        unsafe {
            self.on_destroy(drop_value::<T>, value.cast())
                .inspect_err(|_| drop(Box::from_raw(value)))?;
            Ok(&mut *value)
        }
    }

    /// # Safety
    /// It must be sound to call `cleanup` with `data` as the pool is destroyed.
    unsafe fn on_destroy(
        self,
        cleanup: unsafe extern "C" fn(*mut c_void),
        data: *mut c_void,
    ) -> Result<(), OutOfMemory> {
        // SAFETY: the pool is live, and the entry that it returns is ours to fill.
        let entry = unsafe { ngx_pool_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
        (entry.handler, entry.data) = (Some(cleanup), data);
        Ok(())
    }

    pub fn zeroed(self, length: usize) -> Result<&'p mut [u8], OutOfMemory> {
        self.fill(length, |_| 0)
    }

    /// The number in decimal.
    #[inline]
    pub fn number(self, number: u64) -> Result<&'p [u8], OutOfMemory> {
        Ok(Text::new(self.put([0; 20])?).number(number).take())
    }

    /// The count as a number in its unit.
    pub fn amount(self, count: u64, unit: Unit) -> Result<&'p [u8], OutOfMemory> {
        Ok(Text::new(self.put([0; 24])?).amount(count, unit).take())
    }

    #[inline(always)]
    pub fn fill<T: Copy>(
        self,
        count: usize,
        value: impl Fn(usize) -> T,
    ) -> Result<&'p mut [T], OutOfMemory> {
        let memory = self.reserve::<T>(count)?;
        for (index, place) in memory.iter_mut().enumerate() {
            place.write(value(index));
        }
        // SAFETY: every element was just written.
        Ok(unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), count) })
    }

    pub fn copy<T: Copy>(self, values: &[T]) -> Result<&'p mut [T], OutOfMemory> {
        let memory = self.reserve::<T>(values.len())?.as_mut_ptr().cast::<T>();
        // SAFETY: the memory is new and has room for all the values.
        unsafe {
            memory.copy_from_nonoverlapping(values.as_ptr(), values.len());
            Ok(std::slice::from_raw_parts_mut(memory, values.len()))
        }
    }
}
