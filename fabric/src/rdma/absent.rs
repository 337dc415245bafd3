//! What stands in for RDMA in a build without it. Nothing here can be made, so callers need no
//! conditional compilation of their own.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farleaf_common::control::{Grant, ServerInfo};

use super::choose::{ControlPath, Selection};
use super::device::{Device, Traffic};
use super::problem::{Problem, Standing};
use crate::memory::{LockTable, Memory, Pages};
use crate::net::NetOptions;
use crate::tcp::TcpFabric;

fn not_built() -> Problem {
    Problem::absent("this program was built without RDMA", "build it with `--features rdma`")
}

pub fn survey() -> Result<Vec<(Device, u64)>, Problem> {
    Err(not_built())
}

pub enum Dialing {}

impl Dialing {
    pub fn start(
        _: &ServerInfo,
        _: &[u8],
        _: ControlPath,
        _: &NetOptions,
    ) -> Result<(Self, Vec<u8>), Problem> {
        Err(not_built())
    }

    /// It never returns, so any type of fabric will do.
    pub fn finish(self, _: &ServerInfo, _: &Grant, _: &[u8]) -> Result<TcpFabric, Problem> {
        match self {}
    }
}

pub enum Nic {}

impl Nic {
    pub fn open(_: &Selection, _: IpAddr, _: Traffic) -> Result<Self, Problem> {
        Err(not_built())
    }

    pub fn describe(&self) -> String {
        match *self {}
    }

    pub fn name(&self) -> &str {
        match *self {}
    }

    pub fn on_chip_lock_count(&self) -> Option<u32> {
        match *self {}
    }

    pub fn serve(self, _: Arc<Memory>, _: LockTable, _: bool) -> Result<Server, Problem> {
        match self {}
    }
}

pub enum Server {}

impl Server {
    pub fn advert(&self) -> Vec<u8> {
        match *self {}
    }

    pub fn nic(&self) -> &Nic {
        match *self {}
    }

    pub fn pages(&self) -> Pages {
        match *self {}
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        match *self {}
    }

    pub fn refresh(&self) -> Standing {
        match *self {}
    }

    pub fn locks_on_chip(&self) -> bool {
        match *self {}
    }

    pub fn attach(&self, _: &[u8]) -> Result<(Attachment, Vec<u8>), Problem> {
        match *self {}
    }
}

pub enum Attachment {}

impl Attachment {
    pub fn fence(&self) {
        match *self {}
    }
}
