//! Dumps of every tree, and the commands that show who holds what.

use std::fs;

use serde_json::json;

use crate::support::{Site, entries_of};

#[test]
fn every_tree_is_dumped_and_restored_or_none_is() {
    let (site, other) = (Site::new(), Site::new());
    site.run("dump --all all.dump").fails(2, "there are no trees");
    site.run("--tree a put k one").ok();
    site.run("--tree b put k two --ttl 1h").ok();
    site.client().open_tree("empty").unwrap();
    let counts = json!([
        { "tree": "a", "entries": 1 }, { "tree": "b", "entries": 1 }, { "tree": "empty", "entries": 0 },
    ]);
    assert_eq!(site.json("dump --all all.dump --json")["trees"], counts);
    let dump = fs::read(site.path("all.dump")).unwrap();
    site.run("dump --all --format 1 all.dump").fails(2, "format 1 holds one tree");
    site.run("dump --all --json -").fails(2, "must go to a file");

    for bad in [&dump[..dump.len() - 1], &[&dump[..], b"x"].concat()] {
        other.feed("restore --all -", bad).fails(2, "no tree was changed");
    }
    other.feed("restore -", &dump).fails(2, "restore it with --all");
    other.feed("restore --all --only a --only c -", &dump).fails(2, "has no tree");
    other.feed("restore --all -", site.run("--tree a dump -").bytes()).fails(2, "--tree");
    assert_eq!(other.run("trees").ok(), "");

    other.run("--tree b put mine kept").ok();
    other.feed("restore --all -", &dump).fails(2, "--replace");
    assert_eq!(other.run("trees").ok(), "b\n");
    other.feed("restore --all --replace -", &dump).ok();
    for tree in ["a", "b", "empty"] {
        assert_eq!(entries_of(&other.client(), tree), entries_of(&site.client(), tree));
    }
    assert_ne!(other.run("--tree b ttl k").ok(), "forever\n");
    assert_eq!(other.json("gc --json")["blocks_freed"], 0);
}

#[test]
fn sessions_and_sizes_say_who_holds_what() {
    let site = Site::new();
    assert_eq!(site.json("sessions --json"), json!({ "sessions": [] }));
    let client = site.client();
    let tree = client.open_tree("t").unwrap();
    (0..100_u8).for_each(|n| tree.put([n], [n; 300]).unwrap());

    let session = site.json("sessions --json")["sessions"][0].take();
    assert_eq!((&session["pid"], &session["fabric"]), (&json!(std::process::id()), &json!("shm")));
    assert!(session["host"].is_string() && session["age_seconds"].is_f64(), "{session}");
    assert!(site.run("sessions").ok().contains(&std::process::id().to_string()));

    let (size, check) = (site.json("trees --sizes --json"), site.json("--tree t check --json"));
    for member in ["tree", "keys", "bytes_used", "bytes_by_node"] {
        assert_eq!(size["sizes"][0][member], check[member]);
    }
    site.run("gc --rate 1").fails(2, "64 KiB");
    site.run("drain 0").fails(3, "node 0 holds the catalog");
}
