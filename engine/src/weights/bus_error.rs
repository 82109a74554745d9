//! Survives the read of a mapped page that its file no longer has, which would end the process with SIGBUS and no word.
//!
//! The handler notes the fault and turns the whole mapping into zeros, so that the work in progress runs to its end.
//! [`Watch`](super::Watch) then has that work thrown away.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// The addresses of one mapping. Regions form a list that only grows, since a signal handler can take no lock.
#[cfg_attr(not(unix), expect(dead_code))]
pub struct Region {
    addresses: Range<usize>,
    mapped: AtomicBool,
    faulted: AtomicBool,
    next: OnceLock<&'static Region>,
}

static FIRST: OnceLock<&'static Region> = OnceLock::new();

impl Region {
    /// `bytes` must be a whole read-only mapping, which stays until [`Region::retire`].
    pub fn protect(bytes: &[u8]) -> &'static Region {
        #[cfg(unix)]
        handler::install();
        let start = bytes.as_ptr().addr();
        let (addresses, next) = (start..start + bytes.len(), OnceLock::new());
        let region = &*Box::leak(Box::new(Region { addresses, mapped: true.into(), faulted: false.into(), next }));
        let mut link = &FIRST;
        while link.set(region).is_err() {
            link = &link.wait().next;
        }
        region
    }

    pub fn retire(&self) {
        self.mapped.store(false, Ordering::SeqCst);
    }

    pub fn has_faulted(&self) -> bool {
        self.faulted.load(Ordering::SeqCst)
    }
}

#[cfg(unix)]
mod handler {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;
    use std::{iter, mem, ptr};

    use super::FIRST;

    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn install() {
        // SAFETY: all zeros are a valid `sigaction`, and the handler has the signature that SA_SIGINFO calls for.
        PREVIOUS.get_or_init(|| unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        });
    }

    /// The instruction that faulted runs again when this returns.
    extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the system passes a valid `siginfo_t`.
        let address = unsafe { (*info).si_addr() }.addr();
        let mut regions = iter::successors(FIRST.get(), |region| region.next.get());
        if let Some(region) = regions.find(|it| it.mapped.load(Ordering::SeqCst) && it.addresses.contains(&address)) {
            region.faulted.store(true, Ordering::SeqCst);
            let start = ptr::without_provenance_mut(region.addresses.start);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: this replaces exactly the pages of a mapping that the faulting thread borrows, and so keeps
            // alive.
            if unsafe { libc::mmap(start, region.addresses.len(), libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                return;
            }
        }
        // No model file is to blame, so the fault goes to whoever handled it before.
        if let Some(previous) = PREVIOUS.get() {
            // SAFETY: the action came from the system.
            unsafe { libc::sigaction(signal, previous, ptr::null_mut()) };
        }
    }
}
