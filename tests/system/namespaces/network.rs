//! Hosts on one switch, each a network namespace.
//!
//! All live in a user namespace of their own, so this needs no root and cannot touch the real
//! network. Each namespace ends with the last process in it.

use std::process::Command;

use crate::support::{Process, under};

pub struct Network {
    switch: Host,
    hosts: u8,
}

pub struct Host {
    pub ip: String,
    /// Its port on the switch.
    cable: String,
    /// Keeps the namespace alive until its standard input closes.
    holder: Process,
}

impl Network {
    pub fn new() -> Self {
        let holder = hold(&["--user", "--map-root-user"], |command| command);
        let switch = Host { ip: String::new(), cable: String::new(), holder };
        switch.ip("link add name switch up type bridge");
        Self { switch, hosts: 0 }
    }

    pub fn add_host(&mut self) -> Host {
        self.hosts += 1;
        let (ip, cable) = (format!("198.51.100.{}", self.hosts), format!("cable{}", self.hosts));
        let holder = hold(&[], |command| self.switch.enter(command));
        let pid = holder.pid();
        self.switch.ip(&format!(
            "link add name {cable} up master switch type veth peer name eth0 netns {pid}"
        ));
        let host = Host { ip, cable, holder };
        host.ip(&format!("address add {}/24 dev eth0", host.ip));
        host.ip("link set eth0 up");
        host.ip("link set lo up");
        host
    }

    /// Drops or passes all of a host's packets. The host itself sees no change in its link.
    pub fn set_reachable(&self, host: &Host, reachable: bool) {
        let master = if reachable { "master switch" } else { "nomaster" };
        self.switch.ip(&format!("link set {} {master}", host.cable));
    }
}

impl Host {
    /// Makes `command` run on this host.
    pub fn enter(&self, command: Command) -> Command {
        let target = format!("--target={}", self.holder.pid());
        under(&["nsenter", &target, "--user", "--net", "--preserve-credentials"], command)
    }

    fn ip(&self, arguments: &str) {
        let mut ip = Command::new("ip");
        ip.args(arguments.split(' '));
        Process::spawn(self.enter(ip)).succeed();
    }
}

fn hold(flags: &[&str], place: impl FnOnce(Command) -> Command) -> Process {
    let mut unshare = Command::new("unshare");
    unshare.args(flags).args(["--net", "sh", "-c", "echo && exec cat"]);
    let holder = Process::spawn(place(unshare));
    holder.line();
    holder
}
