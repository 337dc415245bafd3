//! The TCP fabric against a Redis sorted set: one client thread and one server thread each.

use crate::benchmark::rate_on;
use crate::in_process::Loaded;
use crate::redis::Redis;
use crate::row::{Row, Table, Target, count_text};
use crate::{Result, Settings, take_turns};

/// The requests with which Redis is first warmed up and its speed guessed.
const TRIAL_REQUESTS: u64 = 8192;

const ZSCORE: &str = "ZSCORE set __rand_int__";
const ZADD: &str = "ZADD set __rand_int__ __rand_int__";
const ZRANGE: &str = "ZRANGEBYSCORE set __rand_int__ +inf LIMIT 0 100";

pub fn table(settings: &Settings, loaded: &Loaded) -> Result<Table> {
    let mut cases = vec![
        ("get, depth 1", "1 100 1", 1, ZSCORE, 1.0),
        ("get, depth 64", "1 100 1", 64, ZSCORE, 3.0),
        ("update, depth 64", "1 0 1", 64, ZADD, 3.0),
        ("scan 100 keys, depth 64", "1 0 1 --scans 100", 64, ZRANGE, 3.0),
    ];
    cases.retain(|case| settings.wants(case.0));
    if cases.is_empty() {
        return Ok(Table::default());
    }
    let redis = Redis::start(loaded.keys)?;
    let mut rows = Vec::new();
    for (name, shape, depth, command, times) in cases {
        // redis-benchmark takes a count, so each turn gets what took a second the turn before.
        let mut last_rate = redis.rate(command, depth, TRIAL_REQUESTS)?;
        let rates = take_turns(settings.rounds, 2, |n| {
            if n == 0 {
                return rate_on(
                    loaded,
                    &format!("{shape} --fabric tcp --connections 1 --depth {depth}"),
                );
            }
            last_rate = redis.rate(command, depth, (last_rate as u64).max(1))?;
            Ok(last_rate)
        })?;
        rows.push(Row { name: name.into(), rates, target: Target::Times(times) });
    }
    let (keys, rounds, version) = (count_text(loaded.keys), settings.rounds, Redis::version()?);
    Ok(Table {
        contenders: vec!["Farleaf".into(), "Redis".into()],
        rows,
        method: format!("{keys} keys, one loopback connection, {rounds} rounds, Redis {version}."),
        ..Table::default()
    })
}
