//! Damage to a record costs its own key and no other, and whatever is left of a tree can be saved.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use farleaf::{Client, Error, Loss, Refusal, Salvaged, Tree, TreeOptions};
use tempfile::TempDir;

use crate::pool_file::pool_path;
use crate::support::{
    RawSession, ServerProcess, eventually, farleaf, patient_client, scaled, url_of,
};

type Entries = BTreeMap<String, String>;

const KEYS: usize = 300;
const RECORD_HEADER_BYTES: isize = 16;
const KEY_BYTES: isize = 133;

/// Long enough that every entry is wholly in a record, and every fence too.
fn key(n: usize) -> String {
    format!("a key with a long prefix/{n:04}/end{}", "-".repeat(100))
}

/// The fence of a leaf that starts with the `n`th key.
fn fence(n: usize) -> String {
    key(n)[..29].trim_end_matches('0').to_owned()
}

/// That fence as its record has it, with no value after it.
fn stored_fence(n: usize) -> String {
    format!("{:\0<32}", fence(n))
}

fn entries(value_bytes: usize) -> Entries {
    (0..KEYS).map(|n| (key(n), format!("<{n:0value_bytes$}>"))).collect()
}

/// A server on a pool file, with the tree `default`.
struct Site {
    server: ServerProcess,
    path: String,
    folder: TempDir,
    /// What the tree was given.
    model: Entries,
}

impl Site {
    fn new(model: Entries) -> Self {
        let (folder, path) = pool_path();
        let server = ServerProcess::start(&["--pool", &path, "--size", "8MiB"]);
        patient_client(&server.url()).bulk_load("default", TreeOptions::new(), &model).unwrap();
        Self { server, path, folder, model }
    }

    /// Inverts these bytes of the pool file, counted from each place that holds one of `texts`.
    fn damage(&mut self, texts: &[String], bytes: Range<isize>) {
        self.server.terminate();
        let pool = fs::read(&self.path).unwrap();
        let file = fs::File::options().write(true).open(&self.path).unwrap();
        // Slots, and the keys and values of records, start on 4-byte boundaries.
        let is_wanted = |&at: &usize| {
            pool[at] != 0 && texts.iter().any(|text| pool[at..].starts_with(text.as_bytes()))
        };
        let places = Vec::from_iter((0..pool.len()).step_by(4).filter(is_wanted));
        assert_eq!(places.len(), texts.len());
        for at in places.iter().flat_map(|at| bytes.clone().map(|by| at.wrapping_add_signed(by))) {
            file.write_all_at(&[!pool[at]], at as u64).unwrap();
        }
        self.server.restart();
    }

    /// The number of each leaf's first key, from the second leaf on.
    fn leaf_starts(&self) -> Vec<usize> {
        let pool = fs::read(&self.path).unwrap();
        let texts = pool.windows(32).step_by(16).filter(|text| text.starts_with(b"a key"));
        let texts = Vec::from_iter(texts);
        Vec::from_iter((1..KEYS).filter(|&n| texts.contains(&stored_fence(n).as_bytes())))
    }

    fn open(&self) -> (Client, Tree) {
        let client = patient_client(&self.server.url());
        let tree = client.open_tree("default").unwrap();
        (client, tree)
    }

    #[track_caller]
    fn run(&self, args: &[&str], status: i32, words: &[&str]) -> String {
        farleaf(&self.server.url(), args).expect(status, words).stdout
    }

    /// Asserts that gc finds one leaked block, and then that the trees hold all that is lent.
    #[track_caller]
    fn assert_gc_works(&self, client: &Client) {
        RawSession::open(&self.server.url()).allocate(64);
        let report = client.gc().unwrap();
        assert!(report.blocks_freed >= 1, "{report:?}");
        assert_eq!(report.bytes_used, self.server.metric("pool_used_bytes"));
    }

    /// Asserts that just the keys `lost` cannot be read, and returns what salvage says of them.
    #[track_caller]
    fn assert_lost(&self, tree: &Tree, lost: &[String]) -> Vec<Loss> {
        let mut rest = self.model.clone();
        for key in lost {
            assert!(matches!(tree.get(key), Err(Error::Corrupt { .. })), "{:?}", tree.get(key));
            rest.remove(key);
        }
        rest.iter().for_each(|(key, value)| assert_eq!(tree.get(key).unwrap().unwrap(), *value));
        let (saved, losses) = salvage(tree);
        assert!(saved == rest, "{} of {} were saved: {losses:?}", saved.len(), rest.len());
        let report = tree.check().unwrap();
        assert_eq!((report.keys as usize, &report.damaged), (self.model.len(), &losses));
        assert_eq!(losses.len(), lost.len(), "{losses:?}");
        assert!(lost.iter().all(|key| losses.iter().any(|loss| covers(loss, key))), "{losses:?}");
        losses
    }
}

fn salvage(tree: &Tree) -> (Entries, Vec<Loss>) {
    let (mut saved, mut losses) = (Entries::new(), Vec::new());
    for item in tree.salvage() {
        match item.unwrap() {
            Salvaged::Entry(key, value) => {
                let [key, value] = [key, value].map(|it| String::from_utf8(it.into_vec()).unwrap());
                assert!(saved.last_key_value().is_none_or(|(last, _)| *last < key));
                saved.insert(key, value);
            }
            Salvaged::Lost(loss) => losses.push(loss),
        }
    }
    (saved, losses)
}

fn covers(loss: &Loss, wanted: &str) -> bool {
    let wanted = wanted.as_bytes();
    match loss {
        Loss::Entry { key, .. } => **key == *wanted,
        Loss::Unnamed { key_len, .. } if *key_len != wanted.len() => false,
        Loss::Unnamed { low, high, .. } | Loss::Range { low, high, .. } => {
            **low <= *wanted && high.as_ref().is_none_or(|high| *wanted < **high)
        }
        _ => false,
    }
}

#[test]
fn a_damaged_record_costs_only_its_key_through_splits_and_merges() {
    let (victim, key_bytes) = (key(130), KEY_BYTES);
    // Which bytes are hurt, the length of the values, and whether the key can still be named.
    let cases = [
        (-RECORD_HEADER_BYTES..0, 20, true),
        (-8..-7, 20, true),
        (-4..-3, 20, true),
        (27..28, 20, true),
        (key_bytes..key_bytes + 5, 20, true),
        (key_bytes + 1500..key_bytes + 1501, 2000, true),
        (20..30, 20, false),
        (-RECORD_HEADER_BYTES..key_bytes + 20, 20, false),
    ];
    for (round, (bytes, value_bytes, is_named)) in cases.into_iter().enumerate() {
        println!("bytes {bytes:?}");
        let mut site = Site::new(entries(value_bytes));
        site.damage(std::slice::from_ref(&victim), bytes);
        let (client, tree) = site.open();
        let assert_only_it_is_lost = |site: &Site| {
            let losses = site.assert_lost(&tree, std::slice::from_ref(&victim));
            assert_eq!(matches!(losses[0], Loss::Entry { .. }), is_named, "{losses:?}");
            assert_eq!(tree.count().ok(), is_named.then_some(site.model.len() as u64));
            site.assert_gc_works(&client);
        };
        assert_only_it_is_lost(&site);
        let scanned = Vec::from_iter(tree.iter());
        assert!(matches!(scanned.last(), Some(Err(Error::Corrupt { .. }))));
        if is_named {
            assert_eq!(scanned.len(), 131, "the scan fails at the key, and no sooner");
            assert_eq!(tree.range(key(131).as_bytes()..).map(Result::unwrap).count(), KEYS - 131);
            assert!(tree.iter().keys().map(Result::unwrap).eq(site.model.keys()));
        }

        // Its leaf splits on both sides of it, by single puts and by a batch.
        let leaves = tree.check().unwrap().leaves;
        let near =
            |n| Vec::from_iter((0..150).map(|m| (format!("{}+{m}", key(n)), "new".to_owned())));
        near(129).iter().for_each(|(key, value)| tree.put(key, value).unwrap());
        tree.put_many(&near(130)).unwrap();
        site.model.extend(near(129).into_iter().chain(near(130)));
        assert!(tree.check().unwrap().leaves >= leaves + 5);
        assert_only_it_is_lost(&site);
        if round % 2 == 1 {
            for (key, _) in site.model.extract_if(.., |key, _| *key != victim) {
                assert!(tree.delete(key).unwrap());
            }
            assert_eq!(tree.check().unwrap().leaves, 1);
            assert_only_it_is_lost(&site);
        }

        assert!(matches!(tree.compare_and_swap(&victim, None, None), Err(Error::Corrupt { .. })));
        match round % 3 {
            0 => tree.put(&victim, "mended").unwrap(),
            1 => assert!(tree.delete(&victim).unwrap()),
            _ => tree
                .put_many(&Vec::from_iter(
                    near(130).into_iter().take(9).chain([(victim.clone(), "mended".into())]),
                ))
                .unwrap(),
        }
        site.model.remove(&victim);
        site.model.extend((round % 3 != 1).then(|| (victim.clone(), "mended".into())));
        site.model.extend(near(130).into_iter().take(if round % 3 == 2 { 9 } else { 0 }));
        site.assert_lost(&tree, &[]);
        assert!(tree.check().unwrap().ok() && tree.iter().all(|entry| entry.is_ok()));
        site.assert_gc_works(&client);
    }
}

#[test]
fn a_damaged_value_costs_only_its_key_which_is_always_named() {
    let (victim, value) = ("k130".to_owned(), |n| format!("<{n:0200}>"));
    for (round, bytes) in [-12..-11, -4..0, 100..101, -12..202].into_iter().enumerate() {
        let mut site = Site::new((0..KEYS).map(|n| (format!("k{n:03}"), value(n))).collect());
        site.damage(&[value(130)], bytes);
        let (client, tree) = site.open();
        for new in (0..150).map(|m| format!("k130+{m}")) {
            tree.put(&new, "new").unwrap();
            site.model.insert(new, "new".into());
        }
        let losses = site.assert_lost(&tree, std::slice::from_ref(&victim));
        assert!(matches!(losses[0], Loss::Entry { .. }), "{losses:?}");
        assert_eq!(tree.iter().count(), KEYS + 150, "counting reads no value");
        assert_eq!(tree.iter().take_while(Result::is_ok).count(), 130);
        site.assert_gc_works(&client);

        assert!(matches!(tree.compare_and_swap(&victim, None, None), Err(Error::Corrupt { .. })));
        if round % 2 == 0 {
            // The second put takes the damaged block.
            (0..2).for_each(|_| tree.put(&victim, value(130)).unwrap());
        } else {
            assert!(tree.delete(&victim).unwrap() && site.model.remove(&victim).is_some());
        }
        site.assert_lost(&tree, &[]);
        site.assert_gc_works(&client);
    }
}

#[test]
fn writers_in_the_same_leaf_add_no_loss() {
    let mut site = Site::new(entries(20));
    site.damage(&[key(130)], 0..10);
    let ((_, tree), (_, other)) = (site.open(), site.open());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for n in (120..140).filter(|&n| n != 130).cycle().take(scaled(20_000)) {
                other.put(key(n), &site.model[&key(n)]).unwrap();
            }
        });
        loop {
            site.assert_lost(&tree, &[key(130)]);
            if writer.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn more_damaged_records_than_a_check_lists_as_problems_hide_no_block() {
    let mut site = Site::new(entries(20));
    let lost = Vec::from_iter((0..KEYS).step_by(2).map(key));
    site.damage(&lost, KEY_BYTES + 7..KEY_BYTES + 8);
    let (client, tree) = site.open();
    site.assert_gc_works(&client);
    site.assert_lost(&tree, &lost);
    assert_eq!(tree.check().unwrap().problems.len(), 100);
}

#[test]
fn a_damaged_fence_costs_no_key() {
    for bytes in [-RECORD_HEADER_BYTES..0, 3..4, 0..27] {
        println!("bytes {bytes:?}");
        let mut site = Site::new(entries(20));
        let [second, third, ..] = site.leaf_starts()[..] else { panic!("too few leaves") };
        site.damage(&[stored_fence(third)], bytes);
        let ((client, tree), (_, stale)) = (site.open(), site.open());
        let assert_whole = |site: &Site, tree: &Tree| {
            site.assert_lost(tree, &[]);
            let problems = tree.check().unwrap().problems;
            assert!(problems.len() == 1 && problems[0].contains("fence"), "{problems:?}");
        };
        assert_whole(&site, &stale);
        for n in [third - 1, third] {
            for new in (0..100).map(|m| format!("{}+{m}", key(n))) {
                tree.put(&new, "new").unwrap();
                site.model.insert(new, "new".into());
            }
        }
        assert_whole(&site, &stale);
        // The leaf before the fence takes in those that were split from it, and its end changes.
        let is_left = |it: &String, _: &mut String| (key(second + 1)..key(third)).contains(it);
        for (key, _) in site.model.extract_if(.., is_left) {
            assert!(tree.delete(key).unwrap());
        }
        site.assert_lost(&stale, &[]);
        drop(stale);
        site.assert_gc_works(&client);
        std::mem::take(&mut site.model).keys().for_each(|key| assert!(tree.delete(key).unwrap()));
        assert!(tree.check().unwrap().ok());
    }
}

#[test]
fn the_commands_name_the_damage_save_the_rest_and_mend_it() {
    let mut site = Site::new(entries(20));
    let dump = site.folder.path().join("dump").to_str().unwrap().to_owned();
    site.run(&["dump", "--salvage", &dump], 0, &["dumped 300 entries"]);
    let [_, from, to, ..] = site.leaf_starts()[..] else { panic!("too few leaves") };
    let (named, unnamed) = (key(10), key(from + 1));
    site.damage(std::slice::from_ref(&named), KEY_BYTES + 7..KEY_BYTES + 11);
    assert_eq!(site.run(&["count"], 0, &[]), "300");
    site.run(&["scan", "--keys-only"], 0, &[&named]);
    site.run(&["scan"], 3, &[&key(9), &named, "damaged"]);
    site.damage(std::slice::from_ref(&unnamed), 0..10);

    site.run(&["check"], 1, &[&named, "133 bytes", &fence(from), &fence(to), "--salvage"]);
    let report = site.run(&["check", "--json"], 1, &[]);
    let expected = serde_json::json!([
        { "key": named, "key_bytes": 133 },
        { "key_bytes": 133, "from": fence(from), "to": fence(to) },
    ]);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&report).unwrap()["damaged"], expected);
    site.run(&["gc"], 0, &["freed 0 blocks"]);
    site.run(&["dump", &dump], 3, &["--salvage", "was not changed"]);
    let listed = format!("left out the key $'{named}'");
    site.run(
        &["dump", "--salvage", &dump],
        1,
        &[&listed, "key of 133 bytes", "298 entries", "2 losses"],
    );
    site.run(&["--tree", "rest", "restore", &dump], 0, &["298 entries"]);

    site.run(&["del", &named], 0, &[]);
    site.run(&["put", &unnamed, "mended"], 0, &[]);
    site.run(&["check"], 0, &["is ok"]);
    site.run(&["del", &unnamed], 0, &[]);
    assert_eq!(site.run(&["scan"], 0, &[]), site.run(&["--tree", "rest", "scan"], 0, &[]));
}

/// Asserts that all that a salvage saves is right, and that its losses cover the rest.
#[track_caller]
fn assert_accounted_for(tree: &Tree, model: &Entries) -> (usize, Vec<Loss>) {
    let (saved, losses) = salvage(tree);
    assert!(saved.iter().all(|(key, value)| model[key] == *value));
    for key in model.keys().filter(|&key| !saved.contains_key(key)) {
        assert!(losses.iter().any(|loss| covers(loss, key)), "{key} went missing unsaid");
        assert!(tree.get(key).is_err(), "{key} could have been saved");
    }
    (model.len() - saved.len(), losses)
}

#[test]
fn a_damaged_slot_costs_a_salvage_only_its_bucket() {
    let mut site = Site::new((0..KEYS).map(|n| (format!("k{n:04}"), format!("v{n}"))).collect());
    site.damage(&["k0130v130".into()], 6..7);
    let (client, tree) = site.open();
    let (missing, losses) = assert_accounted_for(&tree, &site.model);
    assert!(missing == 13 && matches!(losses[..], [Loss::Range { .. }]), "{missing} {losses:?}");
    assert_eq!(client.gc().unwrap_err().refusal(), Some(Refusal::DamagedTree));
}

#[test]
fn a_salvage_stops_for_a_server_that_is_away_and_goes_on_past_one_that_is_lost() {
    let mut servers = ["0", "1"].map(|id| ServerProcess::start(&["--id", id]));
    let url = url_of(&servers);
    let model: Entries = (0..2000).map(|n| (format!("{n:04}"), "v".repeat(n % 20))).collect();
    // The anchor and the root go to either server, and without them nothing can be found.
    patient_client(&servers[0].url())
        .bulk_load("t", TreeOptions::new(), model.iter().step_by(10))
        .unwrap();
    let tree = patient_client(&url).open_tree("t").unwrap();
    // Writers take what blocks are at hand, so they may be done before node 1 has lent any.
    eventually("the tree has a part on node 1", || {
        tree.delete_prefix("1").unwrap();
        model.iter().for_each(|(key, value)| tree.put(key, value).unwrap());
        tree.check().unwrap().bytes_by_node.contains_key(&1)
    });
    drop(tree);
    servers[1].process.kill();
    let args = ["--tree", "t", "--timeout", "1s", "dump", "--salvage", "/dev/null"];
    farleaf(&url, &args).expect(3, &["unavailable"]);

    servers[1].restart();
    let tree = patient_client(&url).open_tree("t").unwrap();
    eventually("the loss shows", || matches!(tree.count(), Err(Error::DataLost { .. })));
    let (missing, _) = assert_accounted_for(&tree, &model);
    assert!((1..model.len()).contains(&missing), "{missing}");
}
