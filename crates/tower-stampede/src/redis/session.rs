//! `Session` as Redis commands and Lua scripts.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use fred::{
    prelude::{ClientLike, KeysInterface, LuaInterface},
    types::Value,
};
use futures_util::{FutureExt, TryFutureExt};

use super::{
    connection::Connection,
    protocol::{self, KeyNames},
};
use crate::{
    model::{purge_index::LogPosition, tag::Purge},
    remote::quota::{QuotaReport, SHARE_TTL},
    remote::store::{
        AcquireReply, KeyDigest, LEASE_TTL, LeaseOutcome, RECORD_PREFIX_BYTES, RecordWrite, Session, StoreError,
        StoreFuture, SyncReply,
    },
};

/// Maximum number of tags in the log. Entries older than the last trimmed purge are misses.
const LOG_CAPACITY: i64 = 100_000;
/// Maximum number of purges that one script reads, which bounds how long it blocks the server.
const LOG_PAGE_SIZE: i64 = 2_000;
/// The log of a namespace that no node uses any more expires after 30 days.
const LOG_TTL_MS: i64 = 30 * 24 * 3600 * 1000;
const LEASE_TTL_MS: i64 = LEASE_TTL.as_millis() as i64;

struct Script {
    source: &'static str,
    sha1: String,
}

macro_rules! script {
    ($name:ident, $file:literal) => {
        static $name: LazyLock<Script> = LazyLock::new(|| {
            let source = include_str!($file);
            Script { source, sha1: sha1_smol::Sha1::from(source).hexdigest() }
        });
    };
}

script!(ACQUIRE_LEASE, "scripts/acquire_lease.lua");
script!(RENEW_LEASE, "scripts/renew_lease.lua");
script!(RELEASE_LEASE, "scripts/release_lease.lua");
script!(SYNC_LOG, "scripts/sync_log.lua");
script!(UPDATE_QUOTA, "scripts/update_quota.lua");

pub(super) struct RedisSession {
    pub commands: Connection,
    pub subscriber: Connection,
    pub names: Arc<KeyNames>,
}

impl RedisSession {
    fn run_script(
        &self,
        script: &'static Script,
        keys: Vec<String>,
        args: Vec<Value>,
    ) -> impl Future<Output = Result<Value, StoreError>> + use<> {
        let client = self.commands.client.clone();
        // fred's own fallback uses `SCRIPT LOAD`, which would need one more permission.
        async move {
            match client.evalsha(&script.sha1, keys.clone(), args.clone()).await {
                Err(error) if error.details().starts_with("NOSCRIPT") => {
                    Ok(client.eval(script.source, keys, args).await?)
                }
                result => Ok(result?),
            }
        }
    }

    fn build_script_keys(&self, key: KeyDigest) -> Vec<String> {
        vec![self.names.format_record_key(key), self.names.format_lease_key(key)]
    }
}

impl Session for RedisSession {
    fn get_record(&self, key: KeyDigest) -> StoreFuture<Option<Bytes>> {
        let (client, name) = (self.commands.client.clone(), self.names.format_record_key(key));
        async move {
            match client.get::<Value, _>(name).await {
                Err(error) if error.details().starts_with("WRONGTYPE") => Ok(None),
                result => Ok(result?.into_bytes()),
            }
        }
        .boxed()
    }

    fn acquire_lease(&self, key: KeyDigest, token: u64, known_prefix: Bytes) -> StoreFuture<AcquireReply> {
        let args = vec![
            protocol::format_number(token).into(),
            LEASE_TTL_MS.into(),
            known_prefix.into(),
            (RECORD_PREFIX_BYTES as i64).into(),
        ];
        let parse_reply = |reply| match reply {
            Value::Integer(1) => AcquireReply::Granted,
            Value::Integer(_) => AcquireReply::Held,
            record => AcquireReply::RecordChanged(record.into_bytes().unwrap_or_default()),
        };
        self.run_script(&ACQUIRE_LEASE, self.build_script_keys(key), args).map_ok(parse_reply).boxed()
    }

    fn renew_lease(&self, key: KeyDigest, token: u64) -> StoreFuture<bool> {
        let args = vec![protocol::format_number(token).into(), LEASE_TTL_MS.into()];
        self.run_script(&RENEW_LEASE, vec![self.names.format_lease_key(key)], args)
            .map_ok(|reply| reply == Value::Integer(1))
            .boxed()
    }

    fn release_lease(&self, key: KeyDigest, token: u64, write: RecordWrite, outcome: LeaseOutcome) -> StoreFuture<()> {
        let (action, (record, ttl)) = match write {
            RecordWrite::Keep => ("keep", Default::default()),
            RecordWrite::Delete => ("delete", Default::default()),
            RecordWrite::Set(record, ttl) => ("set", (record, ttl)),
            RecordWrite::Overwrite(record, ttl) => ("overwrite", (record, ttl)),
            RecordWrite::SetIfAwaited(record, ttl) => ("set-if-awaited", (record, ttl)),
        };
        let args = vec![
            protocol::format_number(token).into(),
            self.names.channel.as_str().into(),
            protocol::format_lease_notification(key, outcome).into(),
            action.into(),
            record.into(),
            (ttl.as_millis() as i64).into(),
        ];
        self.run_script(&RELEASE_LEASE, self.build_script_keys(key), args).map_ok(drop).boxed()
    }

    fn sync_log(&self, known: LogPosition, purges: Vec<Purge>, new_epoch: u64) -> StoreFuture<SyncReply> {
        let args = vec![
            protocol::format_number(known.epoch).into(),
            known.index.to_string().into(),
            protocol::format_number(new_epoch).into(),
            self.names.channel.as_str().into(),
            purges.iter().map(|purge| protocol::format_number(purge.0)).collect::<String>().into(),
            LOG_PAGE_SIZE.into(),
            LOG_CAPACITY.into(),
            LOG_TTL_MS.into(),
        ];
        let unreadable = || StoreError::Refused("the purge log is unreadable".into());
        let reply = self.run_script(&SYNC_LOG, vec![self.names.log.clone()], args);
        async move { protocol::parse_sync_reply(reply.await?).ok_or_else(unreadable) }.boxed()
    }

    fn update_quota(&self, report: QuotaReport) -> StoreFuture<usize> {
        let counts = [report.total, report.demand, report.held].map(|count| count as i64);
        let numbers = counts.into_iter().chain([report.now, SHARE_TTL].map(|time| time.as_millis() as i64));
        let args =
            [protocol::format_number(report.node_id).into()].into_iter().chain(numbers.map(Value::from)).collect();
        self.run_script(&UPDATE_QUOTA, vec![self.names.quota.clone()], args)
            .map_ok(|share| share.as_usize().unwrap_or(1))
            .boxed()
    }

    fn check_subscription(&self) -> StoreFuture<()> {
        let (client, channel) = (self.subscriber.client.clone(), self.names.channel.clone());
        async move {
            // A connection in subscriber mode replies with an array, and any other with a simple string.
            let ping = fred::types::CustomCommand::new_static("PING", client.id(), false);
            match client.custom::<Value, Value>(ping, Vec::new()).await? {
                Value::Array(_) => Ok(()),
                _ => Err(StoreError::Refused(format!("the subscription to {channel} is not active"))),
            }
        }
        .boxed()
    }
}
