//! `trees`, `drop`, `status` and `check`: whole trees and servers.

use farleaf::NodeStatus;
use farleaf_common::units::format_size;
use farleaf_common::url::{ClusterUrl, Servers};
use serde_json::{Value, json};

use super::copies;
use crate::args::Report;
use crate::connection::{Connection, no_such_tree};
use crate::escape::{self, show};
use crate::failure::{CLUSTER_FAILED, Failure, NEGATIVE, Outcome};
use crate::loss;
use crate::terminal::{self, counted};

/// Lists the trees.
pub fn trees(connection: &Connection, report: Report) -> Outcome {
    let names = connection.client()?.list_trees()?;
    if report.json {
        return terminal::print_json(&json!({ "trees": names }));
    }
    let mut lines = Vec::new();
    for name in names {
        escape::write(name.as_bytes(), &mut lines);
        lines.push(b'\n');
    }
    terminal::write(&lines)
}

/// Deletes a tree.
pub fn drop_tree(connection: &Connection, name: &str) -> Outcome {
    if connection.client()?.drop_tree(name)? {
        Ok(())
    } else {
        Err(Failure::new(NEGATIVE, no_such_tree(name)))
    }
}

/// Shows each server, and fails if one does not answer.
pub fn status(connection: &Connection, report: Report) -> Outcome {
    let nodes = connection.client()?.status()?;
    let down = nodes.iter().filter(|node| node.error.is_some()).count() as u64;
    let printed = if report.json {
        let protected = copies::are_protected(&nodes);
        let nodes: Vec<Value> = nodes.iter().map(node_json).collect();
        terminal::print_json(&json!({ "ok": down == 0, "protected": protected, "nodes": nodes }))
    } else {
        let head =
            ["NODE", "ADDRESS", "FABRICS", "POOL", "USED", "FREE", "LOCKS", "SESSIONS", "PAGES"];
        let rows = [head.map(String::from).to_vec()].into_iter().chain(nodes.iter().map(node_row));
        terminal::print_table(&rows.collect::<Vec<_>>()).and(copies::print(&nodes))
    };
    if let Ok(ClusterUrl { servers: Servers::Direct(named), .. }) = connection.url.parse() {
        for address in named.iter().filter(|&named| nodes.iter().all(|node| !is_at(node, named))) {
            terminal::say(format!(
                "note: the URL names {address}, which is not among these; `farleaf doctor` checks it"
            ));
        }
    }
    if down > 0 {
        let message = format!("{} of {} failed", counted(down, "server", "servers"), nodes.len());
        return Err(Failure::new(CLUSTER_FAILED, message));
    }
    printed
}

fn is_at(node: &NodeStatus, address: &str) -> bool {
    let mut copies = node.replication.iter().flat_map(|it| &it.copies);
    node.address == address || copies.any(|copy| copy.address == address)
}

fn node_json(node: &NodeStatus) -> Value {
    let mut object = node.server.as_ref().map_or(json!({}), |server| {
        json!({
            "cluster": server.cluster,
            "fabrics": server.fabrics.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "pages": server.pages,
            "locks_on_chip": server.locks_on_chip,
            "pool_bytes": server.pool_bytes,
            "used_bytes": server.used_bytes,
            "free_bytes": server.free_bytes,
            "sessions": server.sessions,
        })
    });
    object["node"] = json!(node.node);
    object["address"] = json!(node.address);
    object["error"] = json!(node.error);
    copies::describe(node, &mut object);
    object
}

fn node_row(node: &NodeStatus) -> Vec<String> {
    let mut row = vec![node.node.to_string(), node.address.clone()];
    if let Some(server) = &node.server {
        row.extend([
            server.fabrics.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            format_size(server.pool_bytes),
            format_size(server.used_bytes),
            format_size(server.free_bytes),
            if server.locks_on_chip { "on chip" } else { "host" }.into(),
            server.sessions.to_string(),
            server.pages.clone(),
        ]);
    }
    row.extend(node.error.clone());
    row
}

/// Verifies a tree, and fails if it is damaged.
pub fn check(connection: &Connection, copies: bool, report: Report) -> Outcome {
    let (found, slot_bytes) = match connection.client()?.find_tree(&connection.tree)? {
        Some(tree) => {
            (if copies { tree.check_copies()? } else { tree.check()? }, Some(tree.slot_bytes()))
        }
        // A new cluster is sound, but a mistyped name must not pass a health check.
        None if connection.is_default_tree() => (farleaf::CheckReport::default(), None),
        None => return Err(Failure::input(connection.no_such_tree())),
    };
    let printed = if report.json {
        let by_node =
            found.bytes_by_node.iter().map(|(node, bytes)| (node.to_string(), json!(bytes)));
        terminal::print_json(&json!({
            "ok": found.ok(),
            "tree": connection.tree,
            "keys": found.keys,
            "depth": found.depth,
            "leaves": found.leaves,
            "inner_nodes": found.inner_nodes,
            "slot_bytes": slot_bytes,
            "fill": found.fill,
            "bytes_used": found.bytes_used,
            "bytes_by_node": by_node.collect::<serde_json::Map<_, _>>(),
            "bytes_compared": found.bytes_compared,
            "problems": found.problems,
            "damaged": Vec::from_iter(found.damaged.iter().map(loss::to_json)),
        }))
    } else {
        let row = |name: &str, value: String| vec![name.to_owned(), value];
        let verdict = if found.ok() { "ok" } else { "damaged" };
        let mut rows = vec![
            row("tree", format!("{} is {verdict}", show(&connection.tree))),
            row("keys", found.keys.to_string()),
            row("depth", found.depth.to_string()),
            row("leaves", format!("{}, {:.0}% full", found.leaves, found.fill * 100.0)),
            row("inner nodes", found.inner_nodes.to_string()),
        ];
        rows.push(row("memory", format_size(found.bytes_used)));
        let on_node =
            |(node, bytes): (_, &u64)| row(&format!("  on node {node}"), format_size(*bytes));
        rows.extend(found.bytes_by_node.iter().map(on_node));
        rows.extend(copies.then(|| match found.bytes_compared {
            0 => row("copies", "nothing compared: no part of the tree has a mirror".into()),
            bytes => row("copies", format!("{} of mirrors compared", format_size(bytes))),
        }));
        rows.extend(found.problems.iter().map(|problem| row("problem", problem.clone())));
        rows.extend(found.damaged.iter().map(|lost| row("cannot read", loss::describe(lost))));
        terminal::print_table(&rows)
    };
    if !found.ok() {
        let problems = counted(found.problems.len() as u64, "problem", "problems");
        let mut failure = Failure::new(NEGATIVE, format!("the check found {problems}"));
        if !found.damaged.is_empty() {
            failure = failure.and("`put` or `del` of a damaged key mends it");
        }
        return Err(failure.and("`dump --salvage` saves all that can be read"));
    }
    printed
}
