//! Tests of the whole system: real processes, real sockets and a real memcached.
//!
//! `FARLEAF_TEST_FABRIC` names the fabric under test: shm (the default), tcp or rdma. The tests run
//! the workspace's binaries, which `cargo test` builds when it is run on the whole workspace.

mod access;
#[path = "../conformance/mod.rs"]
mod conformance;
mod costs;
mod crashes;
mod damage;
mod doctor;
mod expiry;
mod fabric;
mod forking;
mod guest;
mod linearizability;
mod long_life;
mod membership;
mod namespaces;
mod no_rdma;
mod ordered_map;
mod pool_file;
mod reclaim;
mod refusals;
mod rendezvous;
mod replication;
mod scan_adapters;
mod server_loss;
mod sessions;
mod signals;
mod space;
mod stored_pools;
mod support;
mod transactions;
mod upkeep;
mod versions;
