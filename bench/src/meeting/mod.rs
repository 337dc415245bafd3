//! How the processes of a run find each other and keep in step.

mod memcached;
mod pipes;

use serde_json::Value;

pub(crate) use memcached::Memcached;
pub(crate) use pipes::{Child, Parent};

use crate::failure::Failure;

/// One process's place among the others.
pub(crate) trait Meeting {
    /// This process's number, from 0.
    fn node(&self) -> usize;

    /// A barrier at which each process says something, and hears what all said, in node order.
    fn exchange(&mut self, message: Value) -> Result<Vec<Value>, Failure>;

    /// Tells the others why this process is leaving early, and returns the reasons of those that
    /// have left too. They took their memory with them, so the first cause may be one of theirs.
    fn give_up(&mut self, why: &Failure) -> Vec<Failure>;

    /// A barrier at which only node 0 says something.
    fn broadcast(&mut self, message: Value) -> Result<Value, Failure> {
        Ok(self.exchange(message)?.into_iter().next().unwrap_or_default())
    }
}

/// What another process said went wrong, made safe for a terminal.
fn relayed(node: usize, why: &str) -> Failure {
    let why: String = why.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    Failure::Cluster(format!("node {node} gave up: {why}"))
}
