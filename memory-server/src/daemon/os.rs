//! What the server asks of the host that std does not offer.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::path::{self, Path};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use xxhash_rust::xxh3::xxh3_64;

/// Allows as many descriptors as the hard limit does: the usual 1,024 are enough for few clients.
pub(super) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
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
    let info = rustix::system::sysinfo();
    (info.totalram as u64).saturating_mul(info.mem_unit.into())
}

/// The free space on the file system of `file`, if that has a limit.
pub(super) fn available_bytes(file: &File) -> Option<u64> {
    let system = rustix::fs::fstatvfs(file).ok().filter(|system| system.f_blocks > 0)?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

/// Has the file system set aside room for some bytes of `file`, if it is of a kind that can.
pub(super) fn set_aside(file: &File, bytes: Range<u64>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let len = bytes.end - bytes.start;
    match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), bytes.start, len)) {
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Whether the file at `path`, or one made there, is known to be on neither tmpfs nor hugetlbfs.
pub(super) fn is_on_disk(path: &Path) -> bool {
    let Ok(path) = path::absolute(path) else { return false };
    let in_memory = [libc::TMPFS_MAGIC as u32, libc::HUGETLBFS_MAGIC as u32];
    let system = path.ancestors().take(2).find_map(|place| rustix::fs::statfs(place).ok());
    system.is_some_and(|system| !in_memory.contains(&(system.f_type as u32)))
}

/// The addresses of the interfaces that are running.
pub(super) fn interface_addresses() -> Vec<IpAddr> {
    let addresses = farleaf_fabric::os::addresses().into_iter();
    addresses.filter(|address| address.is_running).map(|address| address.ip).collect()
}
