//! What the server asks of the host that std does not offer.
//!
//! Safety argument: each call fills in a local, or gives a list that is read only until it is freed.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{self, Path};
use std::{io, mem, ptr};

use xxhash_rust::xxh3::xxh3_64;

/// Allows as many descriptors as the hard limit does: the usual 1,024 are enough for few clients.
pub(super) fn raise_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to an `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

pub(super) fn host_name() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.replace(char::is_control, "")
}

/// Names this boot of this host. It is never zero.
pub(super) fn this_boot() -> io::Result<u64> {
    Ok(xxh3_64(&fs::read("/proc/sys/kernel/random/boot_id")?) | 1)
}

/// The host's physical memory.
pub(super) fn memory_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    (pages as u64).saturating_mul(page_bytes as u64)
}

/// The free space on the file system of `file`, if that has a limit.
pub(super) fn available_bytes(file: &File) -> Option<u64> {
    // SAFETY: `statvfs` is plain integers, and the kernel fills it in.
    let (result, system) = unsafe {
        let mut system: libc::statvfs = mem::zeroed();
        (libc::fstatvfs(file.as_raw_fd(), &mut system), system)
    };
    (result == 0 && system.f_blocks > 0).then(|| system.f_bavail.saturating_mul(system.f_frsize))
}

/// Has the file system set aside room for some bytes of `file`, if it is of a kind that can.
pub(super) fn set_aside(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let (start, len) = (bytes.start as libc::off_t, (bytes.end - bytes.start) as libc::off_t);
    // SAFETY: the call takes only integers.
    while len > 0 && unsafe { libc::fallocate(file.as_raw_fd(), 0, start, len) } != 0 {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR) => {}
            Some(libc::EOPNOTSUPP | libc::ENOSYS) => break,
            _ => return Err(error),
        }
    }
    Ok(())
}

/// Whether the file at `path`, or one made there, is known to be on neither tmpfs nor hugetlbfs.
pub(super) fn is_on_disk(path: &Path) -> bool {
    let Ok(path) = path::absolute(path) else { return false };
    let mut places = path.ancestors().take(2).filter(|place| place.is_file() || place.is_dir());
    let Some(Ok(file)) = places.next().map(File::open) else { return false };
    // SAFETY: `statfs` is plain integers, and the kernel fills it in.
    let (result, system) = unsafe {
        let mut system: libc::statfs = mem::zeroed();
        (libc::fstatfs(file.as_raw_fd(), &mut system), system)
    };
    let in_memory = [libc::TMPFS_MAGIC as u32, libc::HUGETLBFS_MAGIC as u32];
    result == 0 && !in_memory.contains(&(system.f_type as u32))
}

/// The addresses of the interfaces that are running.
pub(super) fn interface_addresses() -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid until it is freed, and an address is of the type its family names.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return addresses;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = entry.ifa_addr;
            if address.is_null() || entry.ifa_flags & libc::IFF_RUNNING as u32 == 0 {
                continue;
            }
            addresses.push(match i32::from((*address).sa_family) {
                libc::AF_INET => {
                    (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()
                }
                libc::AF_INET6 => (*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into(),
                _ => continue,
            });
        }
        libc::freeifaddrs(list);
    }
    addresses
}
