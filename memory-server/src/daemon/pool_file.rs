//! A pool that outlives its server, in a file.
//!
//! The server holds a lock on the file's byte 0, and each shm session one on the byte with its
//! number. Nothing is written to an existing file until every check has passed.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farleaf_common::control::FabricKind;
use farleaf_common::control::handshake::random_bytes;
use farleaf_common::units::format_size;
use farleaf_fabric::fork;
use farleaf_fabric::memory::Memory;
use farleaf_fabric::shm::os::{is_locked, try_lock};

use super::fabrics::Plan;
use super::{os, storage};
use crate::error::cannot;
use crate::pool::{BOOT_AT, Header, Lineage, Pool, PoolError, SUPERBLOCK_BYTES};
use crate::{Error, ServerBuilder};

const SERVER_BYTE: u64 = 0;
/// How long a server that was just killed may take to let go of the file.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// In place of a boot: the pool is whole in its file, and nobody has it open.
const CLOSED: u64 = 0;
const REBUILD: &str =
    "to save its trees, start the server once with --rebuild and run `farleaf gc`";

pub(super) struct PoolFile {
    path: PathBuf,
    file: Arc<File>,
}

impl PoolFile {
    /// Opens the pool at `path`, or makes one if there is no such file.
    pub fn open(path: &Path, settings: &ServerBuilder, plan: &Plan) -> Result<(Pool, Self), Error> {
        let boot = os::this_boot().map_err(cannot("read this host's boot id"))?;
        let (pool, file) = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create(path, settings, plan, boot)?
            }
            Err(error) => return Err(refusal(path, error)),
            Ok(found) if !found.is_file() => return Err(refusal(path, "it is not a regular file")),
            Ok(_) => reopen(path, settings, plan, boot).map_err(|why| refusal(path, why))?,
        };
        Ok((pool, Self { path: path.into(), file: file.into() }))
    }

    pub fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    /// Writes the pool out, and then marks it as safe to open after a reboot.
    pub fn close(&self, pool: &Pool) -> Result<(), Error> {
        let close = || {
            let has_clients = has_clients(&self.file)?;
            if !has_clients {
                pool.seal_tables();
            }
            pool.memory().sync()?;
            if has_clients {
                tracing::warn!(
                    "an shm client still maps the pool, so it is left open: it outlives a restart \
                     of the server, but not a reboot"
                );
                return Ok(());
            }
            set_boot(pool.memory(), CLOSED)
        };
        close().map_err(cannot(format!("write out the pool file {:?}", self.path)))
    }
}

fn refusal(path: &Path, why: impl Display) -> Error {
    Error::PoolFile(format!("cannot use the pool file {path:?}: {why}"))
}

/// Builds the pool under another name, so that no half-made pool is ever found at `path`.
fn create(
    path: &Path,
    settings: &ServerBuilder,
    plan: &Plan,
    boot: u64,
) -> Result<(Pool, File), Error> {
    let failed =
        |error: io::Error| Error::PoolFile(format!("cannot make the pool file {path:?}: {error}"));
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".new-{:08x}", u32::from_le_bytes(random_bytes().map_err(failed)?)));
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    let file = fork::withheld(|| options.open(&draft)).map_err(failed)?;
    let build = || {
        let memory = reserve(&file, storage::pool_bytes(settings, plan)).map_err(failed)?;
        // A disk may fail a store to a mapped page long after it was first written.
        if os::is_on_disk(path) {
            set_aside(&file, 0..memory.len()).map_err(failed)?;
        }
        let pool = storage::format(memory, settings, plan)?;
        set_boot(pool.memory(), boot).and_then(|()| fs::hard_link(&draft, path)).map_err(failed)?;
        Ok(pool)
    };
    let built = build();
    let _ = fs::remove_file(&draft);
    if built.is_ok() {
        // Makes the new name as durable as the contents, on file systems that can.
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let _ =
            File::open(directory.unwrap_or(Path::new("."))).and_then(|parent| parent.sync_all());
    }
    Ok((built?, file))
}

fn reserve(file: &File, bytes: u64) -> io::Result<Memory> {
    try_lock(file, SERVER_BYTE)?;
    let bytes = file_bytes(file, bytes)?;
    if let Some(space) = os::available_bytes(file).filter(|space| *space < bytes) {
        let [bytes, space] = [bytes, space].map(format_size);
        return Err(io::Error::other(format!(
            "it needs {bytes} and its file system has {space} free; lower --size"
        )));
    }
    file.set_len(bytes)?;
    Memory::map(file, bytes).map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory => io::Error::other(format!(
            "{} cannot be mapped; lower --size, or on hugetlbfs raise vm.nr_hugepages",
            format_size(bytes)
        )),
        _ => error,
    })
}

/// A load from a hole in a file would be a SIGBUS if its file system had no room by then.
fn set_aside(file: &File, bytes: Range<u64>) -> io::Result<()> {
    os::set_aside(file, bytes).map_err(|error| {
        io::Error::other(format!("its file system has no room for all of it ({error}); make room"))
    })
}

/// On hugetlbfs a file is a whole number of hugepages, which is its block size.
fn file_bytes(file: &File, bytes: u64) -> io::Result<u64> {
    Ok(bytes.next_multiple_of(file.metadata()?.blksize().max(1)))
}

fn reopen(
    path: &Path,
    settings: &ServerBuilder,
    plan: &Plan,
    boot: u64,
) -> Result<(Pool, File), Box<dyn std::error::Error>> {
    let file = fork::withheld(|| File::options().read(true).write(true).open(path))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    while !try_lock(&file, SERVER_BYTE)? {
        if Instant::now() > deadline {
            return Err(
                "it is in use by another server; stop that one, or choose another file".into()
            );
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let metadata = file.metadata()?;
    if metadata.len() == 0 {
        return Err("it is empty, as if truncated; remove it to have a new pool made".into());
    }
    let mut superblock = Vec::new();
    (&file).take(SUPERBLOCK_BYTES as u64).read_to_end(&mut superblock)?;
    let header = Header::decode(&superblock, metadata.len())?;
    check_settings(&file, &header, settings, plan)?;
    let lineage = Lineage::of(&superblock);
    if settings.rebuild && (settings.is_replicated() || has_clients(&file)?) {
        return Err(
            "--rebuild needs a server with no --etcd, and no shm client that still maps the pool"
                .into(),
        );
    } else if lineage != Lineage::Single && !settings.is_replicated() && !settings.rebuild {
        return Err(
            "it is one copy of a replicated node, and may be out of date; start the server \
                    with its --etcd, and with --copies 1 if it is to be the only copy"
                .into(),
        );
    }

    let last_boot = superblock.get(BOOT_AT as usize..).and_then(<[u8]>::first_chunk);
    let last_boot = last_boot.map(|word| u64::from_le_bytes(*word));
    let is_torn = last_boot != Some(CLOSED) && last_boot != Some(boot);
    // The other copies will fill it again.
    let is_void = lineage == Lineage::Partial
        || is_torn
            && plan.spec.is_some_and(|it| it.id == header.identity.pool)
            && lineage != Lineage::Single;
    if is_torn && !is_void {
        let why = "it was not closed cleanly before a reboot, or was copied from another host while \
                   open, so any part of it may be missing; remove it, and restore its trees from a dump";
        return Err(why.into());
    }
    if (plan.kinds.contains(&FabricKind::Rdma) || settings.is_replicated()) && has_clients(&file)? {
        let other = if settings.is_replicated() { "a replicated node" } else { "rdma" };
        return Err(format!(
            "shm clients still have it mapped, which {other} cannot share; stop them first"
        )
        .into());
    }
    set_aside(
        &file,
        0..if os::is_on_disk(path) { header.pool_bytes } else { header.tables_bytes()? },
    )?;
    let memory = Memory::map(&file, header.pool_bytes)?.into();
    let pool = if is_void {
        tracing::warn!("the pool file does not hold a whole copy, and starts empty");
        Pool::erased(memory, &header, storage::new_pool_id()?)?
    } else if settings.rebuild {
        Pool::reopen_to_rebuild(memory, u64::from_le_bytes(random_bytes()?))?
    } else {
        let is_closed = last_boot == Some(CLOSED);
        let verify =
            |pool: Pool| if is_closed { pool.verify_tables().map(|()| pool) } else { Ok(pool) };
        Pool::reopen(memory).and_then(verify).map_err(|error| match error {
            PoolError::Damaged(_) if lineage == Lineage::Single => format!("{error}; {REBUILD}"),
            PoolError::Damaged(_) => format!("{error}; if another copy is whole, remove this one"),
            error => error.to_string(),
        })?
    };
    pool.touched().into_iter().try_for_each(|bytes| set_aside(&file, bytes))?;
    if pool.is_rebuilding() {
        tracing::warn!("the pool lends nothing until `farleaf gc` has rebuilt its tables");
    }
    pool.unseal_tables();
    if last_boot != Some(boot) {
        set_boot(pool.memory(), boot)?;
    }
    if metadata.mode() & 0o077 != 0 {
        let closed = file.set_permissions(Permissions::from_mode(0o600));
        tracing::warn!(now_private = closed.is_ok(), "the pool file was open to other users");
    }
    Ok((pool, file))
}

fn check_settings(
    file: &File,
    header: &Header,
    settings: &ServerBuilder,
    plan: &Plan,
) -> Result<(), String> {
    let (node, cluster) = (header.identity.node, &header.identity.cluster);
    if (node, cluster) != (settings.node, &settings.cluster) {
        return Err(format!(
            "it belongs to {node} of the cluster {cluster:?}; start the server with --id {} \
             --cluster {cluster}, or choose another file",
            node.0
        ));
    }
    let asked = storage::pool_bytes(settings, plan);
    if settings.size.is_some()
        && plan.spec.is_none()
        && asked != header.pool_bytes
        && file_bytes(file, asked).ok() != Some(header.pool_bytes)
    {
        let [has, asked] = [header.pool_bytes, asked].map(format_size);
        return Err(format!(
            "it holds a pool of {has}, which cannot become {asked}; leave --size out"
        ));
    }
    let sessions = header.geometry.max_sessions;
    if settings.max_sessions.is_some_and(|asked| asked > sessions) {
        return Err(format!("it was made for {sessions} sessions; leave --max-sessions out"));
    }
    Ok(())
}

fn has_clients(file: &File) -> io::Result<bool> {
    is_locked(file, SERVER_BYTE + 1..i64::MAX as u64)
}

/// Returns once the word is in storage, so that no later change can get there before it.
fn set_boot(memory: &Memory, boot: u64) -> io::Result<()> {
    memory.write(BOOT_AT, &boot.to_le_bytes()).map_err(io::Error::other)?;
    memory.sync()
}
