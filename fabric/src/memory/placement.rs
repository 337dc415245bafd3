//! Where a [`Memory`]'s pages go, and which the kernel really gave it.
//!
//! Safety argument: the two raw calls take locals and a range that the memory owns, and change none
//! of its bytes.

use std::ffi::{c_int, c_ulong};
use std::ops::Range;
use std::{fs, io, ptr};

use super::{HUGE_PAGE_BYTES, Memory, Pages};

/// Also moves the pages that are there already. The libc crate leaves it out.
const MPOL_MF_MOVE: c_ulong = 2;
/// The most NUMA nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

impl Memory {
    /// Takes pages from a NUMA `node` while that has any. Does nothing, and returns false, if this
    /// thread has a policy of its own, as under `numactl`.
    pub fn prefer_node(&self, node: u32) -> io::Result<bool> {
        const BITS: usize = c_ulong::BITS as usize;
        let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
        let (mut policy, mut nodes): (c_int, _) = (0, [0 as c_ulong; MAX_NODES / BITS]);
        *nodes.get_mut(node as usize / BITS).ok_or(io::ErrorKind::InvalidInput)? =
            1 << (node as usize % BITS);
        let (none, zero) = (ptr::null_mut::<u8>(), 0 as c_ulong);
        // SAFETY: with no mask, address or flags, the call only fills in the integer.
        checked(unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, zero, none, zero)
        })?;
        if policy != libc::MPOL_DEFAULT {
            return Ok(false);
        }
        let (start, len, mode) =
            (self.as_ptr(), self.len as usize, libc::MPOL_PREFERRED as c_ulong);
        // SAFETY: the range is this memory's. The kernel reads one bit fewer than it is told of.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                mode,
                nodes.as_ptr(),
                MAX_NODES + 1,
                MPOL_MF_MOVE,
            )
        })?;
        Ok(true)
    }

    /// What kind of pages hold this memory now that all of it is backed, by the kernel's own count.
    pub fn pages_now(&self) -> Pages {
        let start = self.as_ptr().addr() as u64;
        match (self.pages, fs::read("/proc/self/smaps")) {
            (Pages::Huge(_), _) | (_, Err(_)) => self.pages,
            (_, Ok(smaps)) => pages_in(&String::from_utf8_lossy(&smaps), start..start + self.len),
        }
    }
}

fn pages_in(smaps: &str, memory: Range<u64>) -> Pages {
    let (mut is_inside, mut huge_bytes) = (false, 0);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        let (name, hex) = (words.next().unwrap_or_default(), |text| u64::from_str_radix(text, 16));
        if let Some((Ok(start), Ok(end))) = name.split_once('-').map(|(a, b)| (hex(a), hex(b))) {
            is_inside = start < memory.end && memory.start < end;
        } else if is_inside && ["AnonHugePages:", "ShmemPmdMapped:"].contains(&name) {
            huge_bytes += words.next().and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10;
        }
    }
    // A tail that is shorter than a hugepage could not have had one.
    match (huge_bytes / HUGE_PAGE_BYTES, (memory.end - memory.start) / HUGE_PAGE_BYTES) {
        (0, _) => Pages::Plain,
        (huge, whole) if huge >= whole => Pages::Transparent,
        (huge, whole) => Pages::Mixed((huge * 100 / whole) as u8),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hugepages_of_the_memory_itself_are_counted() {
        let smaps = "200000-a01000 rw-s 00000000 00:19 7 /dev/shm/pool\nShmemPmdMapped: 6144 kB\n\
            c00000-1001000 rw-p 00000000 00:00 0\nAnonHugePages: 4096 kB\nShmemPmdMapped: 0 kB\n\
            2000000-2400000 rw-p 00000000 00:00 0\nRss: 4096 kB\nAnonHugePages: 0 kB\n";
        let ranges = [0x200000..0xa01000, 0xc00000..0x1001000, 0x2000000..0x2400000];
        let pages = ranges.map(|range| pages_in(smaps, range));
        assert_eq!(pages, [Pages::Mixed(75), Pages::Transparent, Pages::Plain]);
    }

    #[test]
    #[ignore = "needs the guest, whose kernel is known to have NUMA and to allow its calls"]
    fn guest_memory_takes_the_node_that_it_is_told_to() {
        let (memory, _file) = Memory::shared(64 << 10).unwrap();
        assert!(memory.prefer_node(0).unwrap());
        let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
        assert!(maps.contains(&format!("{:x} prefer:0", memory.as_ptr().addr())), "{maps}");
        assert!(memory.prefer_node(700).is_err() && memory.prefer_node(u32::MAX).is_err());
    }
}
