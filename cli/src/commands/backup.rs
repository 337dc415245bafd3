//! `dump` and `restore`: each changes its target only when it has the whole of its source.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use clap::Args;
use farleaf::{BulkLoader, Bytes, Client, Error, Salvaged, Tree};
use indicatif::ProgressBar;
use serde_json::json;

use crate::args::Report;
use crate::connection::{Connection, NewTree};
use crate::dump::Version;
use crate::escape::show;
use crate::failure::{Failure, NEGATIVE, Outcome};
use crate::input::{Input, is_standard};
use crate::terminal::{self, counted};
use crate::{dump, interrupt, loss};

/// How many entries pass between two updates of a progress bar's count.
const PROGRESS_ENTRIES: u64 = 4096;

/// The arguments of `dump`.
#[derive(Args, Debug)]
pub struct Dump {
    /// The file to write, or - for standard output
    file: PathBuf,
    /// Go on past damage, list what is left out, and exit with 1 if anything is
    #[arg(long)]
    salvage: bool,
    /// The format's version [default: 2 if any entry has an expiry time, else 1]
    #[arg(long, value_enum, value_name = "VERSION")]
    format: Option<Version>,
    /// Dump every tree, one after another, in format 2
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    report: Report,
}

/// What a dump has written.
#[derive(Default)]
struct Written {
    entries: u64,
    losses: u64,
    /// The expiry times that version 1 left out.
    times_dropped: u64,
    /// How many entries each tree has.
    by_tree: Vec<u64>,
}

/// An entry or a loss, and when the entry expires.
type Item = (Salvaged, Option<SystemTime>);

impl Dump {
    /// Writes the backup.
    pub fn run(self, connection: &Connection) -> Outcome {
        let path = &self.file;
        if is_standard(path) && io::stdout().is_terminal() {
            return Err(Failure::input("a dump is binary; send it to a file or a pipe"));
        }
        if self.report.json && is_standard(path) {
            return Err(Failure::input(
                "--json needs standard output, so the dump must go to a file",
            ));
        } else if self.all && self.format == Some(Version::One) {
            return Err(Failure::input("format 1 holds one tree; dump each by itself"));
        }
        let client = connection.client()?;
        let names = if self.all { client.list_trees()? } else { vec![connection.tree.clone()] };
        let trees = names.iter().filter_map(|name| client.find_tree(name).transpose());
        let trees = trees.collect::<farleaf::Result<Vec<_>>>()?;
        // An empty dump of a mistyped tree, or of the wrong cluster, would replace a good backup.
        if trees.is_empty() {
            let none =
                if self.all { "there are no trees".into() } else { connection.no_such_tree() };
            return Err(Failure::input(none));
        }
        let failure = |error| Failure::input(format!("cannot write {}: {error}", path.display()));
        let Written { entries, losses, times_dropped, by_tree } = if is_standard(path) {
            self.stream(&trees, io::stdout().lock(), Failure::output)?
        } else if path.metadata().is_ok_and(|data| !data.is_file()) {
            // A pipe or a device cannot be replaced, only written to.
            let file = File::options().write(true).open(path).map_err(failure)?;
            if file.is_terminal() {
                return Err(Failure::input("a dump is binary; send it to a file or a pipe"));
            }
            self.stream(&trees, file, failure)?
        } else {
            interrupt::defer();
            replace_file(path, failure, |file| self.fill(&trees, file, failure))?
        };
        if times_dropped > 0 {
            let entries = counted(times_dropped, "entry", "entries");
            terminal::say(format!(
                "format 1 has no expiry times, so {entries} will never expire once restored"
            ));
        }
        let entries = counted(entries, "entry", "entries");
        let source = match &trees[..] {
            [tree] => show(tree.name()).to_string(),
            trees => format!("{} trees", trees.len()),
        };
        let summary = format!("dumped {entries} from {source}");
        if self.report.json {
            let dumped = trees
                .iter()
                .zip(by_tree)
                .map(|(tree, n)| json!({ "tree": tree.name(), "entries": n }));
            terminal::print_json(&json!({ "trees": Vec::from_iter(dumped), "losses": losses }))?;
        }
        if losses > 0 {
            let losses = counted(losses, "loss", "losses");
            return Err(Failure::new(NEGATIVE, format!("{summary}, with {losses}")));
        }
        terminal::say(summary);
        Ok(())
    }

    /// Writes to a file, which is begun again if it turns out to need version 2.
    fn fill(
        &self,
        trees: &[Tree],
        mut file: &File,
        failure: impl Fn(io::Error) -> Failure,
    ) -> Outcome<Written> {
        // A salvage looks first, so that it lists each loss once.
        let mut version = if self.salvage || self.all {
            self.version_for(trees)?
        } else {
            self.format.unwrap_or(Version::One)
        };
        loop {
            if let Some(written) = self.write(trees, version, file, &failure)? {
                return Ok(written);
            }
            file.set_len(0).and_then(|()| file.rewind()).map_err(&failure)?;
            version = Version::Two;
        }
    }

    /// Writes to what cannot be begun again.
    fn stream(
        &self,
        trees: &[Tree],
        out: impl Write,
        failure: impl Fn(io::Error) -> Failure,
    ) -> Outcome<Written> {
        self.write(trees, self.version_for(trees)?, out, failure)?.ok_or_else(|| {
            Failure::input(
                "a key was given an expiry time after the dump had begun in format 1; run it \
                 again with --format 2",
            )
        })
    }

    /// The version that was asked for, or else the least that the tree needs now.
    fn version_for(&self, trees: &[Tree]) -> Outcome<Version> {
        if let Some(version) = self.format.or(self.all.then_some(Version::Two)) {
            return Ok(version);
        }
        for item in trees.iter().flat_map(|tree| self.items(tree, false)) {
            interrupt::check().map_err(Failure::input)?;
            if let (_, Some(_)) = item? {
                return Ok(Version::Two);
            }
        }
        Ok(Version::One)
    }

    fn items(&self, tree: &Tree, needs_values: bool) -> impl Iterator<Item = Outcome<Item>> {
        let mut next: Box<dyn FnMut() -> farleaf::Result<Option<Item>>> = if self.salvage {
            let mut salvage = tree.salvage();
            Box::new(move || Ok(salvage.next().transpose()?.map(|item| (item, salvage.expiry()))))
        } else if needs_values {
            let (mut scan, item) =
                (tree.iter(), |(key, value, at)| (Salvaged::Entry(key, value), at));
            Box::new(move || Ok(scan.next_with_expiry()?.map(item)))
        } else {
            let (mut keys, item) =
                (tree.iter().keys(), |(key, at)| (Salvaged::Entry(key, Bytes::default()), at));
            Box::new(move || Ok(keys.next_with_expiry()?.map(item)))
        };
        let explain = |error| match error {
            Error::Corrupt { .. } | Error::DataLost { .. } => {
                Failure::from(error).and("`dump --salvage` saves all that can be read")
            }
            error => error.into(),
        };
        std::iter::from_fn(move || next().map_err(explain).transpose())
    }

    /// Gives `None` at an expiry time that `version` cannot keep, unless the user chose it.
    fn write(
        &self,
        trees: &[Tree],
        version: Version,
        out: impl Write,
        failure: impl Fn(io::Error) -> Failure,
    ) -> Outcome<Option<Written>> {
        let progress = terminal::progress(None);
        let out = progress.wrap_write(out);
        let writer = match trees {
            [tree] if !self.all => dump::Writer::new(out, version, tree.name(), tree.slot_bytes()),
            _ => dump::Writer::of_trees(out, trees.len()),
        };
        let (mut writer, mut written) = (writer.map_err(&failure)?, Written::default());
        for tree in trees {
            if self.all {
                writer.begin_tree(tree.name(), tree.slot_bytes()).map_err(&failure)?;
            }
            for (count, item) in (0..).zip(self.items(tree, true)) {
                interrupt::check().map_err(&failure)?;
                match item? {
                    (Salvaged::Entry(key, value), expiry) => {
                        if expiry.is_some() && version == Version::One {
                            if self.format.is_none() {
                                return Ok(None);
                            }
                            written.times_dropped += 1;
                        }
                        writer.push((&key, &value, expiry)).map_err(&failure)?;
                    }
                    (Salvaged::Lost(lost), _) => {
                        let of = if self.all {
                            format!("{}: ", show(tree.name()))
                        } else {
                            String::new()
                        };
                        progress.suspend(|| {
                            terminal::say(format!("{of}left out {}", loss::describe(&lost)))
                        });
                        written.losses += 1;
                    }
                }
                if count % PROGRESS_ENTRIES == 0 {
                    progress.set_message(counted(count, "entry", "entries"));
                }
            }
            written.by_tree.push(writer.finish().map_err(&failure)?);
        }
        Ok(Some(Written { entries: written.by_tree.iter().sum(), ..written }))
    }
}

/// Has `write` fill a temporary file beside `path`, which then takes its place, durably.
fn replace_file<T>(
    path: &Path,
    failure: impl Fn(io::Error) -> Failure,
    write: impl FnOnce(&File) -> Outcome<T>,
) -> Outcome<T> {
    // A symbolic link keeps pointing at the backup.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(&failure)?;
    let folder = path.parent().unwrap_or(&path);
    let folder_file = File::open(folder).map_err(&failure)?;
    let mode = path.metadata().map_or(0o666, |old| old.permissions().mode() & 0o777);
    let temporary = tempfile::Builder::new()
        .prefix(".farleaf-dump-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)
        .map_err(&failure)?;
    let unchanged = |failure: Failure| failure.and(format!("{} was not changed", path.display()));
    let written = write(temporary.as_file()).map_err(unchanged)?;
    temporary.as_file().sync_all().map_err(&failure).map_err(unchanged)?;
    temporary.persist(&path).map_err(|error| failure(error.error))?;
    folder_file.sync_all().map_err(failure)?;
    Ok(written)
}

/// The arguments of `restore`.
#[derive(Args, Debug)]
pub struct Restore {
    /// The dump, or - for standard input
    file: PathBuf,
    /// Replace the tree even if it has keys
    #[arg(long, alias = "force")]
    replace: bool,
    /// Restore every tree of the dump, each under its own name
    #[arg(long)]
    all: bool,
    /// With --all, restore just this tree. It may be given more than once
    #[arg(long, value_name = "NAME", requires = "all")]
    only: Vec<String>,
    #[command(flatten)]
    new_tree: NewTree,
    #[command(flatten)]
    report: Report,
}

/// A tree that has been built, and has no name yet.
struct Built {
    name: String,
    loader: BulkLoader,
    entries: u64,
    expired: u64,
}

impl Restore {
    /// Builds the trees out of sight, and names them once the dump has proved whole.
    pub fn run(self, connection: &Connection) -> Outcome {
        let input = Input::open(&self.file)?;
        let (source, progress) = (input.name.clone(), input.progress.clone());
        let blame = |error| Failure::input(format!("cannot restore {source}: {error}"));
        let open = if self.all { dump::Reader::of_trees } else { dump::Reader::new };
        let (mut reader, mut built) = (open(input).map_err(blame)?, Vec::<Built>::new());
        let client = connection.client()?;
        let build =
            |name: &str, reader: &mut _| self.build(&client, name, reader, &progress, blame);
        if self.all {
            let unchanged = |failure: Failure| failure.and("no tree was changed");
            while let Some(name) = reader.next_tree().map_err(blame).map_err(unchanged)? {
                if self.only.is_empty() || self.only.contains(&name) {
                    self.must_replace(&client, &name).map_err(unchanged)?;
                    built.push(build(&name, &mut reader).map_err(unchanged)?);
                } else {
                    while reader.next().map_err(blame).map_err(unchanged)?.is_some() {}
                }
            }
            let is_missing = |name: &&String| built.iter().all(|built| built.name != **name);
            if let Some(name) = self.only.iter().find(is_missing) {
                return Err(unchanged(Failure::input(format!(
                    "{source} has no tree {}",
                    show(name)
                ))));
            }
        } else {
            let name = &connection.tree;
            let unchanged =
                |failure: Failure| failure.and(format!("the tree {} was not changed", show(name)));
            self.must_replace(&client, name)?;
            built.push(build(name, &mut reader).map_err(unchanged)?);
        }
        // A tree may have gained keys while the dump was read.
        let replacing = built.iter().map(|built| self.must_replace(&client, &built.name));
        let (replacing, mut restored) = (replacing.collect::<Outcome<Vec<_>>>()?, Vec::new());
        progress.finish_and_clear();
        for (Built { name, loader, entries, expired }, replace) in built.into_iter().zip(replacing)
        {
            if replace { loader.replace() } else { loader.finish() }?;
            if expired > 0 {
                let expired = counted(expired, "entry", "entries");
                terminal::say(format!("left out {expired} that had expired"));
            }
            terminal::say(format!(
                "restored {} into {}",
                counted(entries, "entry", "entries"),
                show(&name)
            ));
            restored.push(json!({ "tree": name, "entries": entries, "expired": expired }));
        }
        if self.report.json { terminal::print_json(&json!({ "trees": restored })) } else { Ok(()) }
    }

    /// Reads one tree of the dump.
    fn build(
        &self,
        client: &Client,
        name: &str,
        reader: &mut dump::Reader<Input>,
        progress: &ProgressBar,
        blame: impl Fn(io::Error) -> Failure,
    ) -> Outcome<Built> {
        let mut loader =
            client.bulk_loader(name, self.new_tree.options(Some(reader.slot_bytes())))?;
        let (mut entries, mut expired) = (0, 0);
        while let Some((key, value, expiry)) = reader.next().map_err(&blame)? {
            match expiry {
                None => loader.push(key, value)?,
                Some(time) if time > SystemTime::now() => loader.push_expiring(key, value, time)?,
                Some(_) => {
                    expired += 1;
                    continue;
                }
            }
            if entries % PROGRESS_ENTRIES == 0 {
                progress.set_message(counted(entries, "entry", "entries"));
            }
            entries += 1;
        }
        Ok(Built { name: name.to_owned(), loader, entries, expired })
    }

    /// Whether there may be a tree to replace. Fails if that would lose keys without leave.
    fn must_replace(&self, client: &Client, name: &str) -> Outcome<bool> {
        if self.replace {
            return Ok(true);
        }
        let Some(tree) = client.find_tree(name)? else { return Ok(false) };
        let advice = "pass --replace to restore over it, or --tree to restore beside it";
        match tree.iter().limit(1).keys().next() {
            None => Ok(true),
            Some(Ok(_)) => {
                Err(Failure::input(format!("the tree {} has keys; {advice}", show(name))))
            }
            Some(Err(error)) => {
                Err(Failure::from(error).and(format!("if the tree is lost, {advice}")))
            }
        }
    }
}
