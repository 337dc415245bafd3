//! The steps that the manual gives for an upgrade and for a lost node, run as it gives them.

use std::collections::BTreeMap;
use std::fs;

use farleaf::{Bytes, Client, Error};
use serde_json::Value;

use super::{assert_as_loaded, load};
use crate::pool_file::pool_path;
use crate::support::{ServerProcess, farleaf, patient_client, url_of};

fn json(url: &str, args: &[&str]) -> Value {
    serde_json::from_str(&farleaf(url, args).expect(0, &[]).stdout).unwrap()
}

const RELEASED: [&[u8]; 2] = [
    include_bytes!("../../released/fixtures/node-0.pool"),
    include_bytes!("../../released/fixtures/node-1.pool"),
];

/// Every tree's entries, once it has passed its check.
fn contents(client: &Client) -> BTreeMap<String, Vec<(Bytes, Bytes)>> {
    let read = |name: String| {
        let tree = client.find_tree(&name).unwrap().unwrap();
        assert_eq!(tree.check().unwrap().problems, [""; 0]);
        (name, tree.iter().map(Result::unwrap).collect())
    };
    client.list_trees().unwrap().into_iter().map(read).collect()
}

/// docs/upgrading.md, on pool files that the release wrote.
#[test]
fn upgrading_from_the_release() {
    let (directory, _) = pool_path();
    let path = |name: &str| directory.path().join(name).to_str().unwrap().to_owned();
    let mut servers = Vec::from_iter([0, 1].map(|id| {
        let (pool, size) = (path(&id.to_string()), RELEASED[id].len().to_string());
        fs::write(&pool, RELEASED[id]).unwrap();
        ServerProcess::start(&["--id", &id.to_string(), "--pool", &pool, "--size", &size])
    }));
    servers.push(ServerProcess::start(&["--id", "2"]));
    let (url, dump) = (url_of(&servers), path("cluster.dump"));
    let client = patient_client(&url);
    let released = contents(&client);
    assert_eq!(released["numbers"].len(), 1300);
    assert_eq!(json(&url, &["sessions", "--json"])["sessions"][0]["outdated"], false);
    farleaf(&url, &["gc"]).expect(0, &["freed 0 blocks"]);

    // Trees of format 1 move too, but for the first nodes that the release put on node 1.
    farleaf(&url, &["rebalance"]).expect(0, &["moved"]);
    assert!(contents(&client) == released);
    let refused = farleaf(&url, &["drain", "1"]).expect(3, &["node 1 stays", "--replace"]);
    assert!(refused.stderr.contains("first nodes"));
    assert!(contents(&client) == released);

    farleaf(&url, &["dump", "--all", &dump]).expect(0, &["from 13 trees"]);
    farleaf(&url, &["restore", "--all", "--replace", &dump]).expect(0, &["restored 1300 entries"]);
    farleaf(&url, &["--tree", "deep", "put", "k", "v", "--ttl", "1h"]).expect(0, &[]);
    farleaf(&url, &["--tree", "deep", "del", "k"]).expect(0, &[]);
    farleaf(&url, &["drain", "1"]).expect(0, &["retired"]);
    servers[1].terminate();
    assert!(contents(&client) == released);
}

/// docs/failures.md, "A lost node".
#[test]
fn recovering_from_a_lost_node() {
    let mut servers = vec![ServerProcess::start(&[])];
    load(&patient_client(&servers[0].url()), "whole", 100);
    servers.extend(["1", "2"].map(|id| ServerProcess::start(&["--id", id])));
    let (url, (directory, _)) = (url_of(&servers), pool_path());
    let dump = directory.path().join("cluster.dump").to_str().unwrap().to_owned();
    let (client, keys) = (patient_client(&url), 6000);
    let tree = load(&client, "spread", keys);
    farleaf(&url, &["dump", "--all", &dump]).expect(0, &[]);
    client.open_tree("whole").unwrap().put("newer than the dump", "").unwrap();

    farleaf(&url, &["forget", "1"]).expect(3, &["still answers"]);
    servers[1].process.kill();
    farleaf(&url, &["drain", "1"]).expect(3, &["farleaf forget"]);
    let planned = json(&url, &["forget", "1", "--dry-run", "--json"]);
    assert_eq!(planned["broken_trees"], serde_json::json!(["spread"]));
    farleaf(&url, &["status"]).expect(3, &[]);
    farleaf(&url, &["forget", "1"]).expect(0, &["spread", "breaks 1 tree"]);
    let error = tree.iter().find_map(Result::err).unwrap();
    assert!(matches!(error, Error::DataLost { node: 1, .. }), "{error}");
    farleaf(&url, &["gc"]).expect(3, &["spread", "must be dropped first"]);

    farleaf(&url, &["restore", "--all", "--only", "spread", "--replace", &dump]).expect(0, &[]);
    farleaf(&url, &["gc"]).expect(0, &["freed"]);
    assert_eq!(json(&url, &["status", "--json"])["nodes"].as_array().unwrap().len(), 2);
    assert_as_loaded(&client.open_tree("spread").unwrap(), keys);
    let sizes = json(&url, &["trees", "--sizes", "--json"]);
    assert_eq!([0, 1].map(|tree| &sizes["sizes"][tree]["keys"]), [keys, 101]);
    assert_eq!(client.gc().unwrap().blocks_freed, 0);
}

/// Every metric that packaging/alerts.yml names is one that a server has.
#[test]
fn the_alert_rules_name_only_real_metrics() {
    let source = include_str!("../../../memory-server/src/daemon/metrics.rs");
    let rules = include_str!("../../../packaging/alerts.yml");
    let (server, mut names) = (ServerProcess::start(&[]), 0);
    let served = server.http_get("/metrics");
    for rest in rules.split("farleaf_").skip(1) {
        let name = rest.split(|c: char| !c.is_ascii_lowercase() && c != '_').next().unwrap();
        let is_of_groups =
            source.split("info.group {").nth(1).unwrap().contains(&format!("(\"{name}\","));
        assert!(served.contains(&format!("\nfarleaf_{name} ")) || is_of_groups, "{name}");
        names += 1;
    }
    assert!(names > 10);
}

#[test]
#[ignore = "it needs promtool"]
fn promtool_passes_the_alert_rules_and_the_metrics() {
    let packaging = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");
    let server = ServerProcess::start(&[]);
    let client = patient_client(&server.url());
    load(&client, "t", 10).get("k").unwrap();
    let served = server.http_get("/metrics");
    let (directory, _) = pool_path();
    let metrics = directory.path().join("metrics");
    fs::write(&metrics, [served.split_once("\r\n\r\n").unwrap().1, &client.metrics()].concat())
        .unwrap();
    let script = "promtool check rules alerts.yml && promtool test rules alerts.test.yml && \
                  promtool check metrics <\"$0\"";
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script]).arg(metrics).current_dir(packaging);
    crate::support::Process::spawn(command).succeed();
}
