//! Why RDMA could not be set up, and what to do about it.

use std::{fs, io};

use farleaf_common::units::format_size;

/// Something that stands in RDMA's way.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {cure}")]
pub struct Problem {
    /// What sort of thing it is.
    pub kind: ProblemKind,
    /// What is wrong.
    pub cause: String,
    /// What to do.
    pub cure: String,
}

/// What a caller may conclude from a [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// This host or this build has no RDMA at all, which is ordinary.
    Absent,
    /// There is RDMA here, and it is set up wrongly.
    Setup,
    /// Trying again may work.
    Passing,
}

/// How a server's device stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It works, as far as it says.
    Fine,
    /// Clients may not reach it until this is mended.
    Amiss(Problem),
    /// It has failed or been removed, and nothing that was made on it will work again.
    Gone,
}

impl Problem {
    pub(super) fn absent(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Absent, cause: cause.into(), cure: cure.into() }
    }

    pub(super) fn setup(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Setup, ..Self::absent(cause, cure) }
    }

    pub(super) fn passing(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Passing, ..Self::absent(cause, cure) }
    }

    /// Explains a call that pins memory and failed. The kernel says only ENOMEM, or EPERM if the
    /// memlock limit is zero.
    pub(super) fn pinning(attempt: &str, error: &io::Error, memlock_bytes: Option<u64>) -> Self {
        match (error.raw_os_error(), memlock_bytes) {
            (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => Self::setup(
                format!("cannot {attempt}: the memlock limit is {}", format_size(limit)),
                MEMLOCK_CURE,
            ),
            (Some(libc::ENOMEM), None) => Self::setup(
                format!("cannot {attempt}: the host or the NIC is out of memory"),
                "use a smaller pool or fewer connections, or reserve hugepages",
            ),
            _ => Self::setup(format!("cannot {attempt}: {error}"), "see what `dmesg` says"),
        }
    }
}

/// How to lift the limit on pinned memory.
pub const MEMLOCK_CURE: &str = "raise `ulimit -l`: set memlock to unlimited in \
    /etc/security/limits.conf and log in again, or LimitMEMLOCK=infinity under systemd";

/// How much memory this process may pin, or `None` if no limit binds it.
pub fn memlock_bytes() -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    memlock_in(&read("limits"), &read("status"), &read("uid_map"))
}

fn memlock_in(limits: &str, status: &str, uid_map: &str) -> Option<u64> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
    }
    let capabilities = field(status, "CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    // The root of a user namespace has the capability only in name.
    let whole_host = uid_map.split_whitespace().nth(2).is_none_or(|count| count == "4294967295");
    let exempt = whole_host && capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0);
    field(limits, "Max locked memory")?.parse().ok().filter(|_| !exempt)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memlock_limit_binds_all_but_the_hosts_own_root() {
        let limits = "Max open files 1024 4096 files\nMax locked memory 65536 8388608 bytes\n";
        let (user, root) = ("CapEff:\t0000000000000000\n", "CapEff:\t000001ffffffffff\n");
        let (host, container) = ("0 0 4294967295\n", "0 100000 65536\n");
        assert_eq!(memlock_in(limits, user, host), Some(65536));
        assert_eq!(memlock_in(limits, root, host), None);
        assert_eq!(memlock_in(limits, root, container), Some(65536));
        assert_eq!(memlock_in("Max locked memory unlimited unlimited bytes", user, host), None);
    }

    #[test]
    fn a_bare_enomem_is_put_down_to_the_limit_only_where_there_is_one() {
        let explain = |errno, limit| {
            Problem::pinning("register", &io::Error::from_raw_os_error(errno), limit).to_string()
        };
        for errno in [libc::ENOMEM, libc::EPERM] {
            let text = explain(errno, Some(8 << 20));
            assert!(text.contains(&format_size(8 << 20)) && text.contains("ulimit -l"), "{text}");
        }
        assert!(!explain(libc::ENOMEM, None).contains("ulimit"));
        assert!(!explain(libc::EINVAL, Some(8 << 20)).contains("ulimit"));
    }
}
