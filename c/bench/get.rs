//! Times gets, as get.c does from C. scripts/compare-bindings runs the two in turns.
//!
//! Its arguments are a URL, a tree and the number of keys. For each line `get N` or `into N` of
//! its input, it gets N keys and prints the nanoseconds taken.

use std::error::Error;
use std::time::Instant;

const VALUE_BYTES: usize = 100;

/// SplitMix64's finalizer, by which all the contenders derive their keys.
fn mix(number: u64) -> u64 {
    let number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, url, name, keys] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: rust_get URL TREE KEYS".into());
    };
    let tree = farleaf::Client::connect(url)?.open_tree(name)?;
    let (keys, mut drawn, mut buffer) = (keys.parse::<u64>()?, 0, Vec::new());
    for line in std::io::stdin().lines() {
        let line = line?;
        let (call, count) = line.split_once(' ').ok_or("a line is a call and a count")?;
        let (is_into, count, began) = (call == "into", count.parse::<u64>()?, Instant::now());
        for _ in 0..count {
            drawn += 1;
            let words = [mix(mix(drawn) % keys).to_le_bytes(); 3];
            let key = words.as_flattened();
            let is_right = |value: &[u8]| value.len() == VALUE_BYTES && value[..8] == words[0];
            let is_right = match is_into {
                true => tree.get_into(key, &mut buffer)? && is_right(&buffer),
                false => tree.get(key)?.is_some_and(|value| is_right(&value)),
            };
            if !is_right {
                return Err("a get gave the wrong value".into());
            }
        }
        println!("{}", began.elapsed().as_nanos());
    }
    Ok(())
}
