//! What goes in through `load` comes out through `scan`, and the other way round.

use std::fs;
use std::process::Command;

use crate::support::{Site, awkward_entries, entries_of};

#[test]
fn every_path_under_usr_comes_back_in_byte_order() {
    let site = Site::new();
    // A name with a control character is not one line of plain text; the next test has those.
    let find = ["/usr", "-name", "*[[:cntrl:]]*", "-prune", "-o", "-printf", r"%p\t%s\n"];
    let listing = Command::new("find").args(find).output().unwrap().stdout;
    let mut expected: Vec<(Vec<u8>, Vec<u8>)> = (listing.split(|byte| *byte == b'\n'))
        .filter_map(|line| Some(line.split_at(line.iter().position(|byte| *byte == b'\t')?)))
        .map(|(path, size)| (path.to_vec(), size[1..].to_vec()))
        .collect();
    assert!(expected.len() > 100);
    fs::write(site.path("usr.tsv"), &listing).unwrap();
    site.run("load usr.tsv").fails(0, &format!("loaded {} rows", expected.len()));

    expected.sort();
    assert!(entries_of(&site.client(), "default") == expected);
    let scanned = site.run("scan").ok();
    assert_eq!(scanned.lines().count(), expected.len());
    for (line, (path, size)) in
        scanned.lines().zip(&expected).filter(|(_, (path, _))| path.is_ascii())
    {
        assert_eq!(line.as_bytes(), [path, &b"\t"[..], size].concat());
    }
    assert_eq!(site.json("check --json")["keys"], expected.len());
}

#[test]
fn scan_then_load_gives_back_any_bytes() {
    let site = Site::new();
    let (client, entries) = (site.client(), awkward_entries());
    client.open_tree("default").unwrap().put_many(&entries).unwrap();
    for (scan, load) in
        [("scan", ""), ("scan --reverse", ""), ("scan --json", ""), ("scan --hex", " --hex")]
    {
        site.feed(&format!("--tree copy load -{load}"), site.run(scan).ok()).ok();
        assert!(entries_of(&client, "copy") == entries, "{scan}");
        site.run("drop copy").ok();
    }
}

#[test]
fn a_later_row_wins_within_a_batch_and_across_batches() {
    let site = Site::new();
    site.feed("load -", (0..10_000).map(|n| format!("{}\t{n}\n", n % 3)).collect::<String>()).ok();
    assert_eq!(site.run("scan").ok(), "0\t9999\n1\t9997\n2\t9998\n");
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_what_was_loaded() {
    let site = Site::new();
    let good: String = (0..5000).map(|n| format!("{n},x\n")).collect();
    fs::write(site.path("rows.csv"), format!("id,name\n\n{good}broken\n9999,x\n")).unwrap();
    site.run("load rows.csv")
        .fails(2, "rows.csv: line 5003: `broken`")
        .fails(2, "loaded 5000 rows");
    assert_eq!(site.run("count").ok(), "5000\n");
}

#[test]
fn an_empty_input_loads_nothing_and_says_so() {
    Site::new().run("load -").fails(0, "loaded 0 rows");
}
