//! How servers are found: memcached's entries, memcached.conf and cluster URLs.
#![no_main]

use farleaf_common::conf;
use farleaf_common::rendezvous::{MAX_LISTED_NODES, decode_entry, decode_index};
use farleaf_common::url::ClusterUrl;

/// An address goes into logs and URLs, so it must be plain, and mean the same when read again.
fn check_address(address: &str) {
    assert!(address.bytes().all(|byte| byte.is_ascii_graphic()), "{address:?}");
    assert_eq!(decode_entry(address.as_bytes()).as_deref(), Some(address));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(decode_index(bytes).len() <= MAX_LISTED_NODES);
    if let Some(address) = decode_entry(bytes) {
        check_address(&address);
    }
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Ok(Some(address)) = conf::parse(text) {
        check_address(&address);
    }
    for scheme in ["", "farleaf://", "memcached://"] {
        if let Ok(url) = format!("{scheme}{text}").parse::<ClusterUrl>() {
            assert_eq!(url.to_string().parse::<ClusterUrl>().ok(), Some(url));
        }
    }
});
