//! Copies between private bytes and shared words, tearing no word.
//!
//! Safety argument: shared memory is touched only by relaxed atomic accesses, or on x86-64 by
//! aligned 16-byte moves, which the CPU carries out as one access or as two of 8 bytes. The moves
//! are assembly, so the compiler can neither split nor repeat them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Fills `into` from the words at `from`.
///
/// # Safety
///
/// `from` must be aligned, and valid for `into.len()` bytes, which must be a multiple of 8.
#[inline(always)]
pub unsafe fn load(from: *mut u64, into: &mut [u8]) {
    let len = into.len();
    let into = into.as_mut_ptr();
    // SAFETY: every access is below `len` on both sides, and each wide one is 16-byte aligned.
    unsafe {
        let word = |at: usize| {
            let word = AtomicU64::from_ptr(from.byte_add(at)).load(Relaxed);
            into.add(at).cast::<u64>().write_unaligned(word);
        };
        let mut at = 0;
        #[cfg(target_arch = "x86_64")]
        if len >= 64 {
            if !from.addr().is_multiple_of(16) {
                word(0);
                at = 8;
            }
            while at + 64 <= len {
                load_line(from.byte_add(at), into.add(at));
                at += 64;
            }
        }
        while at < len {
            word(at);
            at += 8;
        }
    }
}

/// Stores `from` in the words at `to`.
///
/// # Safety
///
/// `to` must be aligned, and valid for `from.len()` bytes, which must be a multiple of 8.
#[inline(always)]
pub unsafe fn store(to: *mut u64, from: &[u8]) {
    for (index, word) in from.as_chunks::<8>().0.iter().enumerate() {
        // SAFETY: the word is below `from.len()`.
        unsafe { AtomicU64::from_ptr(to.add(index)) }.store(u64::from_ne_bytes(*word), Relaxed);
    }
}

/// # Safety
///
/// Both must be valid for 64 bytes, and `from` aligned to 16.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn load_line(from: *const u64, into: *mut u8) {
    use std::arch::x86_64::__m128i;
    let (a, b, c, d): (__m128i, __m128i, __m128i, __m128i);
    // SAFETY: as the caller promises.
    unsafe {
        std::arch::asm!(
            "movdqa {a}, [{from}]",
            "movdqa {b}, [{from} + 16]",
            "movdqa {c}, [{from} + 32]",
            "movdqa {d}, [{from} + 48]",
            from = in(reg) from,
            a = out(xmm_reg) a,
            b = out(xmm_reg) b,
            c = out(xmm_reg) c,
            d = out(xmm_reg) d,
            options(nostack, preserves_flags, readonly),
        );
        into.cast::<[__m128i; 4]>().write_unaligned([a, b, c, d]);
    }
}

/// Starts fetching the cache line at `address`.
#[inline(always)]
pub fn prefetch(address: *const u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
