//! The store of views in etcd, through its JSON gateway.
//!
//! Each request goes to every endpoint at once and the first answer counts, so a member of etcd
//! that is lost along with a primary does not slow the failover.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use farleaf_common::control::group::View;
use farleaf_common::ids::NodeId;
use farleaf_common::url::parse_address;
use farleaf_fabric::BoxFuture;
use farleaf_fabric::sync::Mutex;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use miniserde::{Deserialize, json};
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::stored_view;
use crate::builder::EtcdSettings;
use crate::replica::ViewStore;

const DEFAULT_PORT: u16 = 2379;
const MAX_ENDPOINTS: usize = 16;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// A request that etcd gets during an election is dropped, and is better sent again than waited for.
const RESEND_AFTER: Duration = Duration::from_millis(100);
const MAX_RESENDS: u32 = 6;
/// etcd hashes a password slowly on purpose.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_PATH: &str = "auth/authenticate";
const MAX_ANSWER_BYTES: u64 = 16 << 20;
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(super) struct Etcd(Arc<Gateway>);

struct Gateway {
    agent: Agent,
    endpoints: Vec<Endpoint>,
    /// What the keys of this cluster's views start with.
    prefix: String,
    /// The request that logs in.
    login: Option<String>,
}

struct Endpoint {
    url: String,
    token: Mutex<Option<String>>,
}

impl Etcd {
    /// Checks the settings and reads the files that they name. It connects to nothing.
    pub fn new(settings: &EtcdSettings, cluster: &str) -> Result<Self, String> {
        let EtcdSettings { urls, ca_file, identity_files, user_file } = settings;
        if !(1..=MAX_ENDPOINTS).contains(&urls.len()) {
            return Err(format!("--etcd takes 1 to {MAX_ENDPOINTS} URLs"));
        }
        let scheme = if ca_file.is_some() || identity_files.is_some() { "https" } else { "http" };
        let endpoints =
            urls.iter().map(|url| Endpoint::new(url, scheme)).collect::<Result<_, _>>()?;
        let provider = Arc::new(cryptography());
        let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        if let Some(path) = ca_file {
            tls = tls.root_certs(RootCerts::new_with_certs(&certificates("--etcd-ca", path)?));
        }
        if let Some((chain, key)) = identity_files {
            let chain = certificates("--etcd-cert", chain)?;
            let private = PrivateKey::from_pem(&read("--etcd-key", key)?).map_err(|_| {
                format!("cannot use --etcd-key {key:?}: it holds no private key in PEM form")
            })?;
            check_identity(&chain, key)?;
            tls = tls.client_cert(Some(ClientCert::new_with_certs(&chain, private)));
        }
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .tls_config(tls.build());
        Ok(Self(Arc::new(Gateway {
            agent: config.build().into(),
            endpoints,
            prefix: format!("farleaf/{cluster}/views/"),
            login: user_file.as_deref().map(login).transpose()?,
        })))
    }

    fn key(&self, node: NodeId) -> String {
        BASE64_STANDARD.encode(format!("{}{}", self.0.prefix, node.0))
    }

    /// The first answer that any endpoint gives.
    async fn request(&self, path: &'static str, body: String) -> Result<Answer, String> {
        let ask = |index| {
            let (gateway, body) = (self.0.clone(), body.clone());
            tokio::task::spawn_blocking(move || (index, gateway.request(index, path, &body)))
        };
        let mut asking: FuturesUnordered<_> = (0..self.0.endpoints.len()).map(ask).collect();
        let (mut failures, mut resends) = (BTreeMap::new(), 0);
        loop {
            match tokio::time::timeout(RESEND_AFTER, asking.next()).await {
                Ok(Some(ended)) => match ended.map_err(|error| error.to_string())? {
                    (_, Ok(answer)) => return Ok(answer),
                    (index, Err(why)) => _ = failures.entry(index).or_insert(why),
                },
                Ok(None) => break,
                Err(_) if resends < MAX_RESENDS => {
                    resends += 1;
                    let is_due = |&index: &usize| {
                        !failures.contains_key(&index) && !self.0.must_log_in(index)
                    };
                    asking.extend((0..self.0.endpoints.len()).filter(is_due).map(ask));
                }
                Err(_) => {}
            }
        }
        Err(format!("cannot use etcd {}", Vec::from_iter(failures.into_values()).join("; ")))
    }

    /// A node's view, and the revision at which it was written or else 0.
    async fn get(&self, node: NodeId) -> Result<(Option<View>, u64), String> {
        let range = format!(r#"{{"key":"{}"}}"#, self.key(node));
        self.first_of(node, self.request("kv/range", range).await?.kvs)
    }

    fn first_of(
        &self,
        node: NodeId,
        entries: Option<Vec<Entry>>,
    ) -> Result<(Option<View>, u64), String> {
        let Some(entry) = entries.into_iter().flatten().next() else { return Ok((None, 0)) };
        let (view, revision) =
            entry.view().zip(entry.mod_revision.parse().ok()).ok_or_else(|| {
                let key = format!("{}{}", self.0.prefix, node.0);
                format!("etcd's key {key} holds no view that this release can read")
            })?;
        Ok((Some(view), revision))
    }
}

impl ViewStore for Etcd {
    fn read(&self, node: NodeId) -> BoxFuture<Result<Option<View>, String>> {
        let etcd = self.clone();
        Box::pin(async move { Ok(etcd.get(node).await?.0) })
    }

    fn swap(
        &self,
        node: NodeId,
        old: Option<View>,
        new: Option<View>,
    ) -> BoxFuture<Result<Option<View>, String>> {
        let (etcd, key) = (self.clone(), format!(r#""key":"{}""#, self.key(node)));
        Box::pin(async move {
            let (stored, revision) = etcd.get(node).await?;
            if stored != old {
                return Ok(stored);
            }
            let write =
                match new.as_ref().map(|view| BASE64_STANDARD.encode(stored_view::encode(view))) {
                    Some(value) => format!(r#""request_put":{{{key},"value":"{value}"}}"#),
                    None => format!(r#""request_delete_range":{{{key}}}"#),
                };
            let swap = format!(
                r#"{{"compare":[{{{key},"target":"MOD","result":"EQUAL","mod_revision":"{revision}"}}],
                    "success":[{{{write}}}],"failure":[{{"request_range":{{{key}}}}}]}}"#
            );
            let answer = etcd.request("kv/txn", swap).await?;
            if answer.succeeded == Some(true) {
                return Ok(new);
            }
            let range = answer.responses.into_iter().flatten().find_map(|it| it.response_range);
            Ok(etcd.first_of(node, range.ok_or("etcd's answer makes no sense")?.kvs)?.0)
        })
    }

    fn others(&self, node: NodeId) -> BoxFuture<Result<Vec<View>, String>> {
        let (etcd, own) = (self.clone(), self.key(node));
        // The ids are decimal, and the colon comes after the digits.
        let [from, to] =
            ["0", ":"].map(|end| BASE64_STANDARD.encode(format!("{}{end}", self.0.prefix)));
        Box::pin(async move {
            let range = format!(r#"{{"key":"{from}","range_end":"{to}","serializable":true}}"#);
            let entries = etcd.request("kv/range", range).await?.kvs.unwrap_or_default();
            Ok(entries.iter().filter(|entry| entry.key != own).filter_map(Entry::view).collect())
        })
    }
}

/// The parts of any answer that are read. The gateway leaves out whatever is empty or false.
#[derive(Default, Deserialize)]
struct Answer {
    header: Option<json::Object>,
    message: Option<String>,
    token: Option<String>,
    kvs: Option<Vec<Entry>>,
    succeeded: Option<bool>,
    responses: Option<Vec<Response>>,
}

#[derive(Deserialize)]
struct Response {
    response_range: Option<Range>,
}

#[derive(Deserialize)]
struct Range {
    kvs: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    key: String,
    value: Option<String>,
    mod_revision: String,
}

impl Entry {
    fn view(&self) -> Option<View> {
        stored_view::decode(
            str::from_utf8(&BASE64_STANDARD.decode(self.value.as_ref()?).ok()?).ok()?,
        )
    }
}

impl Endpoint {
    fn new(url: &str, usual_scheme: &str) -> Result<Self, String> {
        let bad = |why| {
            format!(
                "bad --etcd {url:?}: {why}; write it like {usual_scheme}://192.0.2.1:{DEFAULT_PORT}"
            )
        };
        let (scheme, address) = url.trim().split_once("://").unwrap_or((usual_scheme, url.trim()));
        if !["http", "https"].contains(&scheme) {
            return Err(bad("its scheme is neither http nor https".into()));
        } else if scheme != usual_scheme && scheme == "http" {
            return Err(bad("--etcd-ca and --etcd-cert are for https".into()));
        }
        let address = parse_address(address.trim_end_matches('/'), DEFAULT_PORT).map_err(bad)?;
        Ok(Self { url: format!("{scheme}://{address}"), token: Mutex::default() })
    }
}

impl Gateway {
    fn must_log_in(&self, index: usize) -> bool {
        self.login.is_some() && self.endpoints[index].token.lock().is_none()
    }

    fn request(&self, index: usize, path: &str, body: &str) -> Result<Answer, String> {
        let Endpoint { url, token } = &self.endpoints[index];
        let attempt = || {
            let mut known = token.lock().clone();
            if let (Some(login), None) = (&self.login, &known) {
                known = self.post(url, LOGIN_PATH, login, None)?.token;
            }
            let answer = self.post(url, path, body, known.as_deref());
            *token.lock() = known.filter(|_| answer.is_ok());
            answer
        };
        // A token expires, and a connection that was kept may have been closed.
        let began = Instant::now();
        let again = |why| if began.elapsed() < REQUEST_TIMEOUT / 2 { attempt() } else { Err(why) };
        attempt().or_else(again).map_err(|why| format!("at {url}: {why}"))
    }

    fn post(
        &self,
        url: &str,
        path: &str,
        body: &str,
        token: Option<&str>,
    ) -> Result<Answer, String> {
        let timeout = if path == LOGIN_PATH { LOGIN_TIMEOUT } else { REQUEST_TIMEOUT };
        let request = self.agent.post(format!("{url}/v3/{path}"));
        let request = request.config().timeout_global(Some(timeout)).build();
        let request =
            token.into_iter().fold(request, |request, it| request.header("Authorization", it));
        let failed = |error| format!("{error}; check that it runs there, and whether it wants TLS");
        let mut response = request.send(body).map_err(failed)?;
        let (status, body) = (response.status(), response.body_mut().with_config());
        let text = body.limit(MAX_ANSWER_BYTES).read_to_string().map_err(failed)?;
        let answer: Answer = json::from_str(&text).unwrap_or_default();
        match &answer.message {
            Some(why) if why.contains("user name is empty") => {
                Err("it wants a user; give --etcd-user-file".into())
            }
            Some(why) => Err(why.chars().filter(|c| !c.is_control()).take(200).collect()),
            None if status.is_success() && answer.header.is_some() => Ok(answer),
            None => Err(format!("its answer ({status}) is not that of etcd 3.4 or later")),
        }
    }
}

/// Ring, which builds in seconds with a C compiler alone.
#[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| format!("cannot read {flag} {path:?}: {error}"))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn certificates(flag: &str, path: &Path) -> Result<Vec<Certificate<'static>>, String> {
    let bytes = read(flag, path)?;
    let found =
        Vec::from_iter(parse_pem(&bytes).map_while(Result::ok).filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate.to_owned()),
            _ => None,
        }));
    let none = || format!("cannot use {flag} {path:?}: it holds no certificate in PEM form");
    Some(found).filter(|found| !found.is_empty()).ok_or_else(none)
}

/// Refuses now a key that does not go with its certificate, at which the HTTP client would panic.
fn check_identity(chain: &[Certificate<'_>], key: &Path) -> Result<(), String> {
    use rustls::pki_types::pem::PemObject;
    let refused = |why: &dyn std::fmt::Display| {
        format!("cannot use --etcd-key {key:?} with --etcd-cert: {why}")
    };
    let private = rustls::pki_types::PrivateKeyDer::from_pem_slice(&read("--etcd-key", key)?);
    let chain = chain.iter().map(|certificate| certificate.der().to_vec().into()).collect();
    let provider = cryptography();
    let checked = rustls::sign::CertifiedKey::from_der(
        chain,
        private.map_err(|why| refused(&why))?,
        &provider,
    );
    checked.map(drop).map_err(|why| refused(&why))
}

fn login(path: &Path) -> Result<String, String> {
    let text = String::from_utf8(read("--etcd-user-file", path)?).unwrap_or_default();
    let pair =
        text.lines().find(|line| !line.trim().is_empty()).and_then(|line| line.split_once(':'));
    let bad = || {
        format!(
            "cannot use --etcd-user-file {path:?}: it must hold one line of UTF-8, USER:PASSWORD"
        )
    };
    let [name, password] = <[_; 2]>::from(pair.ok_or_else(bad)?);
    let [name, password] = [name.trim(), password].map(|text| json::to_string(&text));
    Ok(format!(r#"{{"name":{name},"password":{password}}}"#))
}
