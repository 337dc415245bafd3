//! `sessions` and `trees --sizes`: who is connected, and what holds the memory.

use farleaf::SessionStatus;
use farleaf_common::units::format_size;
use serde_json::{Map, Value, json};

use crate::args::Report;
use crate::connection::Connection;
use crate::escape::show;
use crate::failure::Outcome;
use crate::terminal;

/// Lists the trees with their sizes.
pub fn tree_sizes(connection: &Connection, report: Report) -> Outcome {
    let sizes = connection.client()?.tree_sizes()?;
    if report.json {
        let objects = sizes.iter().map(|size| {
            let by_node = size.bytes_by_node.iter().map(|(node, it)| (node.to_string(), json!(it)));
            json!({
                "tree": size.name,
                "keys": size.keys,
                "bytes_used": size.bytes_used,
                "bytes_by_node": Map::from_iter(by_node),
            })
        });
        let names = Vec::from_iter(sizes.iter().map(|size| &size.name));
        return terminal::print_json(
            &json!({ "trees": names, "sizes": Value::from_iter(objects) }),
        );
    }
    let mut rows = vec![["TREE", "KEYS", "MEMORY", "BY NODE"].map(String::from).to_vec()];
    for size in sizes {
        let by_node =
            size.bytes_by_node.iter().map(|(node, it)| format!("{node}: {}", format_size(*it)));
        let (name, memory) = (show(&size.name).to_string(), format_size(size.bytes_used));
        rows.push(vec![name, size.keys.to_string(), memory, Vec::from_iter(by_node).join(", ")]);
    }
    terminal::print_table(&rows)
}

/// Lists the sessions of every client but this command.
pub fn sessions(connection: &Connection, report: Report) -> Outcome {
    let mut sessions = connection.client()?.sessions()?;
    sessions.retain(|session| !session.is_own);
    if report.json {
        let objects = sessions.iter().map(|session| {
            json!({
                "node": session.node,
                "session": session.session,
                "host": session.host,
                "pid": session.pid,
                "fabric": session.fabric.map(|fabric| fabric.to_string()),
                "age_seconds": session.age.map(|age| age.as_secs_f64()),
                "leased_bytes": session.leased_bytes,
                "outdated": session.is_outdated,
            })
        });
        return terminal::print_json(&json!({ "sessions": Value::from_iter(objects) }));
    }
    let head = ["NODE", "SESSION", "HOST", "PID", "FABRIC", "AGE", "LEASED"].map(String::from);
    terminal::print_table(&Vec::from_iter(
        [head.to_vec()].into_iter().chain(sessions.iter().map(row)),
    ))
}

fn row(session: &SessionStatus) -> Vec<String> {
    let known = |text: Option<String>| text.unwrap_or_else(|| "?".into());
    let age = session.age.map(|age| match age.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    });
    vec![
        session.node.to_string(),
        session.session.to_string(),
        known(session.host.clone()),
        known(session.pid.map(|pid| pid.to_string())),
        known(session.fabric.map(|fabric| fabric.to_string())),
        known(age),
        if session.is_outdated {
            "? (release 0.1)".into()
        } else {
            format_size(session.leased_bytes)
        },
    ]
}
