//! What transactions cost: transfers against Redis's, and plain work in a tree that has had them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use farleaf::{AsyncClient, AsyncTree, Bytes, Tree};
use farleaf_bench::workload::Op;
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;
use memory_server::FabricKind;

use crate::data::Entries;
use crate::loaded::Loaded;
use crate::pipeline::Pipeline;
use crate::redis::{REDIS, Redis};
use crate::row::{Row, Table, Target, count_text};
use crate::turns::{Contender, InFlight, TURN, WARM_UP, race, take_turns};
use crate::{Result, Settings};

const AT_ONCE: usize = 64;
/// One entry in so many is rewritten by a transaction, and as many are given an expiry time.
const NOTED_ONE_IN: usize = 10;
const DAY: Duration = Duration::from_secs(86_400);

type Account = [u8; 8];

fn account(number: u64) -> Account {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()
}

fn two_accounts(rng: &mut fastrand::Rng, count: u64) -> [Account; 2] {
    let from = rng.u64(..count);
    [from, (from + rng.u64(1..count)) % count].map(account)
}

fn balance(value: Option<&[u8]>) -> i64 {
    i64::from_le_bytes(value.and_then(|it| it.try_into().ok()).expect("an account has a balance"))
}

trait Bank {
    /// Makes transfers for about `length`, and says how many committed.
    fn transfer(&self, accounts: u64, length: Duration, seed: u64) -> Result<u64>;

    /// The sum of all balances.
    fn total(&self, accounts: u64) -> Result<i64>;

    fn rate(&self, accounts: u64, seed: u64) -> Result<f64> {
        self.transfer(accounts, WARM_UP, !seed)?;
        let start = Instant::now();
        Ok(self.transfer(accounts, TURN, seed)? as f64 / start.elapsed().as_secs_f64())
    }
}

struct OnFarleaf(AsyncClient, AsyncTree);

impl Bank for OnFarleaf {
    fn transfer(&self, accounts: u64, length: Duration, seed: u64) -> Result<u64> {
        let (Self(client, tree), end, done) = (self, Instant::now() + length, Cell::new(0));
        let teller = async |mut rng: fastrand::Rng| {
            while Instant::now() < end {
                let [from, to] = two_accounts(&mut rng, accounts);
                let transfer = client.transact(|tx| async move {
                    let (had, has) = try_join(tx.get(tree, from), tx.get(tree, to)).await?;
                    tx.put(tree, from, (balance(had.as_deref()) - 1).to_le_bytes())?;
                    tx.put(tree, to, (balance(has.as_deref()) + 1).to_le_bytes())
                });
                transfer.await?;
                done.set(done.get() + 1);
            }
            Ok::<_, farleaf::Error>(())
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        let tellers = FuturesUnordered::from_iter((0..AT_ONCE).map(|_| teller(rng.fork())));
        farleaf::block_on(tellers.try_collect::<()>())?;
        Ok(done.get())
    }

    fn total(&self, _: u64) -> Result<i64> {
        let add = async |sum, (_, value): (Bytes, Bytes)| Ok(sum + balance(Some(&value)));
        Ok(farleaf::block_on(self.1.iter().try_fold(0, add))?)
    }
}

/// A `WATCH` belongs to its connection, so each transfer in flight has one.
struct OnRedis(Vec<Pipeline>);

impl OnRedis {
    fn watch(line: &Pipeline, [from, to]: &[Account; 2]) -> Result<()> {
        line.post([&[b"WATCH", &from[..], to][..], &[b"GET", from], &[b"GET", to]]).map(drop)
    }

    fn commit(line: &Pipeline, [from, to]: &[Account; 2]) -> Result<()> {
        let mut new = [[0; 8]; 2];
        line.receive(1, |_, _| {})?;
        line.receive(2, |n, value| new[n] = (balance(value) + [-1, 1][n]).to_le_bytes())?;
        let set = [&b"MSET"[..], from, &new[0], to, &new[1]];
        line.post([&[&b"MULTI"[..]][..], &set, &[b"EXEC"]]).map(drop)
    }

    fn has_committed(line: &Pipeline) -> Result<bool> {
        let mut is_done = false;
        line.receive(3, |_, reply| is_done = reply.is_some())?;
        line.receive(is_done.into(), |_, _| {}).map(|()| is_done)
    }
}

impl Bank for OnRedis {
    fn transfer(&self, accounts: u64, length: Duration, seed: u64) -> Result<u64> {
        let (mut rng, end, mut done) = (fastrand::Rng::with_seed(seed), Instant::now() + length, 0);
        let mut pairs = Vec::from_iter(self.0.iter().map(|_| two_accounts(&mut rng, accounts)));
        self.0.iter().zip(&pairs).try_for_each(|(line, pair)| Self::watch(line, pair))?;
        loop {
            self.0.iter().zip(&pairs).try_for_each(|(line, pair)| Self::commit(line, pair))?;
            let goes_on = Instant::now() < end;
            for (line, pair) in self.0.iter().zip(&mut pairs) {
                if Self::has_committed(line)? {
                    (done, *pair) = (done + 1, two_accounts(&mut rng, accounts));
                }
                if goes_on {
                    Self::watch(line, pair)?;
                }
            }
            if !goes_on {
                return Ok(done);
            }
        }
    }

    fn total(&self, accounts: u64) -> Result<i64> {
        let mut sum = 0;
        for keys in Vec::from_iter((0..accounts).map(account)).chunks(1024) {
            let gets = keys.iter().map(|key| [b"GET", &key[..]]);
            self.0[0].send(gets, |_, value| sum += balance(value))?;
        }
        Ok(sum)
    }
}

pub fn transfers(settings: &Settings) -> Result<Table> {
    let (accounts, rounds) = (settings.keys, settings.short_rounds());
    let loaded = Loaded::empty(Entries::Sized(24, 100).data(accounts)?)?;
    let server = Redis::start(REDIS)?;
    for keys in Vec::from_iter((0..accounts).map(account)).chunks(1024) {
        keys.iter().try_for_each(|key| loaded.tree.put(key, [0; 8]))?;
        server.client.send(keys.iter().map(|key| [b"SET", &key[..], &[0; 8]]), |_, _| {})?;
    }
    let (client, tree) = loaded.connect(FabricKind::Tcp)?;
    let lines = (0..AT_ONCE).map(|_| Pipeline::connect(server.port)).collect::<Result<_>>()?;
    let banks: [&dyn Bank; 2] = [&OnFarleaf(client.as_async(), tree.as_async()), &OnRedis(lines)];
    let rates = take_turns(rounds, banks.len(), |n, round| banks[n].rate(accounts, round))?;
    for bank in banks {
        if bank.total(accounts)? != 0 {
            return Err("a bank's total has changed".into());
        }
    }
    let method =
        format!("{} accounts, {rounds} rounds, {}.", count_text(accounts), Redis::version(REDIS)?);
    let name = format!("transfer, {AT_ONCE} at once");
    let rows = vec![Row { name, rates, target: Target::AheadOf(1) }];
    let contenders = ["Farleaf", "Redis"].map(String::from).into();
    Ok(Table { contenders, rows, method, ..Table::default() })
}

/// Has transactions rewrite some of the entries, and gives others an expiry time.
fn note_entries(loaded: &Loaded) -> Result<()> {
    let (client, tree) = loaded.connect(FabricKind::Shm)?;
    let keys = tree.iter().keys().step_by(NOTED_ONE_IN / 2).collect::<farleaf::Result<Vec<_>>>()?;
    for keys in keys.chunks_exact(4) {
        client.transact(|tx| {
            keys[..2].iter().try_for_each(|key| {
                let value = tx.get(&tree, key)?;
                tx.put(&tree, key, value.unwrap_or_default())
            })
        })?;
        keys[2..].iter().try_for_each(|key| tree.expire(key, DAY).map(drop))?;
    }
    Ok(())
}

pub fn beside_notes(settings: &Settings) -> Result<Table> {
    let (rounds, entries) = (2 * settings.short_rounds(), Entries::Sized(24, 100));
    let both =
        [Loaded::new(entries.data(settings.keys)?)?, Loaded::new(entries.data(settings.keys)?)?];
    let on_tcp = |loaded: &Loaded| -> Result<_> {
        Ok(InFlight(loaded.connect(FabricKind::Tcp)?.1.as_async(), AT_ONCE))
    };
    let (shm, tcp): ([&Tree; 2], _) =
        (both.each_ref().map(|it| &it.tree), [on_tcp(&both[0])?, on_tcp(&both[1])?]);
    let fabrics: [(_, [&dyn Contender; 2]); 2] =
        [("shm", [shm[0], shm[1]]), ("tcp at depth 64", [&tcp[0], &tcp[1]])];
    let mut rows = Vec::new();
    for (fabric, contenders) in fabrics {
        // Updates clear expiry times.
        note_entries(&both[0])?;
        for (verb, op) in [("get", Op::Read), ("update", Op::Update)] {
            let rates = race(rounds, &contenders, || both[0].data.uniform(op))?;
            rows.push(Row {
                name: format!("{verb}, {fabric}"),
                rates,
                target: Target::Times(0.95),
            });
        }
    }
    let method =
        format!("{} keys of {}, {rounds} rounds.", count_text(settings.keys), entries.name());
    let contenders = ["with them", "without"].map(String::from).into();
    Ok(Table { contenders, rows, method, ..Table::default() })
}
