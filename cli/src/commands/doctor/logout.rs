//! The check of whether systemd-logind would delete this user's pool file in /dev/shm.

use std::path::Path;
use std::process::Command;

use farleaf_fabric::shm::os::user;

use super::Finding;

/// logind spares system users. This is where they end unless systemd was built otherwise.
const LAST_SYSTEM_USER: u32 = 999;

/// Finds nothing for a system user, or on a host that systemd does not run.
pub fn check() -> Option<Finding> {
    if user() <= LAST_SYSTEM_USER || !Path::new("/run/systemd/system").is_dir() {
        return None;
    }
    let output = |program, args: &[&str]| {
        let output = Command::new(program).args(args).output().map(|output| output.stdout);
        String::from_utf8_lossy(&output.unwrap_or_default()).into_owned()
    };
    let name = output("id", &["-un"]);
    let lingers = Path::new("/var/lib/systemd/linger").join(name.trim()).is_file();
    let settings = output("systemd-analyze", &["cat-config", "systemd/logind.conf"]);
    Some(if lingers || !removes_ipc(&settings) {
        Finding::ok("logout", "this user's files in /dev/shm outlast a logout")
    } else {
        Finding::note(
            "logout",
            "logind's RemoveIPC deletes this user's files in /dev/shm at logout, and so any pool file there",
            "run the server as a system user, as the systemd unit does, or `loginctl enable-linger`",
        )
    })
}

/// The last setting wins. With none, the distribution's default is the one that is commented out.
fn removes_ipc(settings: &str) -> bool {
    let last = |wanted: &str| {
        let pairs = settings.lines().rev().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.trim(), value.trim())).find(|(name, _)| *name == wanted)
    };
    let is_no =
        |value: &str| ["no", "n", "false", "f", "off", "0"].contains(&&*value.to_lowercase());
    !last("RemoveIPC").or_else(|| last("#RemoveIPC")).is_some_and(|(_, value)| is_no(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_setting_wins_over_the_default() {
        for (settings, removes) in [
            ("", true),
            ("[Login]\n#RemoveIPC=yes\n", true),
            ("[Login]\n#RemoveIPC=no\n", false),
            ("RemoveIPC=yes\n#RemoveIPC=no\n", true),
            ("RemoveIPC=yes\n# /etc/systemd/logind.conf.d/a.conf\n RemoveIPC = Off\n", false),
        ] {
            assert_eq!(removes_ipc(settings), removes, "{settings}");
        }
    }
}
