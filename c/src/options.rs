//! A client's settings.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use farleaf::ClientBuilder;

use crate::memory::{Slice, Text, need, place};
use crate::status::{Failure, Outcome, Status, guard, release};

const MAX_SECRET_BYTES: usize = 4096;

/// The settings for farleaf_connect, which checks them.
pub struct Options(pub(crate) ClientBuilder);

fn set(
    options: Option<&mut Options>,
    change: impl FnOnce(ClientBuilder) -> Outcome<ClientBuilder>,
) -> Status {
    guard(|| {
        let options = need(options, "options")?;
        change(options.0.clone()).map(|changed| options.0 = changed)
    })
}

/// Makes the default settings. Free them with farleaf_options_free, as soon as they are used.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_new(
    options: Option<&mut MaybeUninit<Option<Box<Options>>>>,
) -> Status {
    guard(|| place(options, Some(Box::new(Options(farleaf::Client::builder())))).map(drop))
}

/// Frees the settings. It does nothing for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_free(options: Option<Box<Options>>) {
    release(options);
}

/// How long a call goes on trying, from 1 ms to a day. The default is 5 seconds. Keep it above the
/// servers' lease.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_timeout(options: Option<&mut Options>, ms: u64) -> Status {
    set(options, |to| Ok(to.timeout(Duration::from_millis(ms))))
}

/// The most memory for the index cache. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_cache_bytes(
    options: Option<&mut Options>,
    bytes: usize,
) -> Status {
    set(options, |to| Ok(to.cache_bytes(bytes)))
}

/// How many sockets or queue pairs go to each server, from 1 to 64.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_connections(
    options: Option<&mut Options>,
    count: usize,
) -> Status {
    set(options, |to| Ok(to.connections(count)))
}

/// The cluster's secret, of up to 4,096 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_secret(
    options: Option<&mut Options>,
    secret: Slice,
) -> Status {
    set(options, |to| Ok(to.secret(secret.read("secret", MAX_SECRET_BYTES)?)))
}

/// The file that holds the cluster's secret.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_secret_file(
    options: Option<&mut Options>,
    path: Text,
) -> Status {
    set(options, |to| Ok(to.secret_file(OsStr::from_bytes(need(path.bytes(), "path")?))))
}

/// The RDMA device, its port, and the entry of that port's GID table. NULL or -1 leaves one as it
/// is, which by default is for the client to choose.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_options_set_rdma(
    options: Option<&mut Options>,
    device: Text,
    port: i32,
    gid_index: i32,
) -> Status {
    fn number<T: TryFrom<i32>>(given: i32, what: &str) -> Outcome<Option<T>> {
        let unfit = |_| Failure::invalid(format!("the {what} cannot be {given}"));
        (given != -1).then(|| T::try_from(given).map_err(unfit)).transpose()
    }
    set(options, |to| {
        let device = device.bytes().map(|_| device.read("device")).transpose()?;
        let to = device.into_iter().fold(to, ClientBuilder::device);
        let to = number(port, "port")?.into_iter().fold(to, ClientBuilder::port);
        Ok(number(gid_index, "GID index")?.into_iter().fold(to, ClientBuilder::gid_index))
    })
}
