//! Key names, notifications and script replies. `docs/redis.md` specifies the formats.

use std::time::Duration;

use fred::types::Value;

use crate::{
    model::{
        purge_index::{LogPosition, LogSegment},
        tag::Purge,
    },
    remote::store::{KeyDigest, LeaseOutcome, Notification, SyncReply},
};

const NUMBER_DIGITS: usize = 16;

/// The largest integer that a sorted set score represents exactly.
const MAX_INDEX: u64 = 1 << 53;

/// The names of a namespace's keys and channel.
pub(super) struct KeyNames {
    namespace: String,
    pub log: String,
    pub channel: String,
    pub quota: String,
}

impl KeyNames {
    /// Channels are shared by all databases of a server, so the channel name includes `database`.
    pub fn new(namespace: &str, database: u8) -> Self {
        Self {
            namespace: namespace.to_owned(),
            log: format!("{namespace}:purges"),
            channel: format!("{namespace}:notices:{database}"),
            quota: format!("{namespace}:quota"),
        }
    }

    /// The braces put a record and its lease in one cluster slot, and spread records over all.
    pub fn format_record_key(&self, key: KeyDigest) -> String {
        [&self.namespace, ":{", &encode_hex(key), "}"].concat()
    }

    pub fn format_lease_key(&self, key: KeyDigest) -> String {
        self.format_record_key(key) + ":lease"
    }
}

fn encode_hex(key: KeyDigest) -> impl std::ops::Deref<Target = str> + std::fmt::Display {
    blake3::Hash::from_bytes(key).to_hex()
}

pub(super) fn format_number(number: u64) -> String {
    format!("{number:016x}")
}

fn parse_number(digits: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(digits).ok().filter(|digits| digits.len() == NUMBER_DIGITS)?;
    u64::from_str_radix(digits, 16).ok()
}

pub(super) fn format_lease_notification(key: KeyDigest, outcome: LeaseOutcome) -> String {
    let letter = match outcome {
        LeaseOutcome::Released => 'L',
        LeaseOutcome::Uncacheable => 'N',
        LeaseOutcome::Failed => 'F',
    };
    format!("{letter}{}", encode_hex(key))
}

/// A malformed message may have been a purge, so it requires a sync.
pub(crate) fn parse_notification(message: &[u8]) -> Notification {
    try_parse_notification(message).unwrap_or(Notification::SyncRequired)
}

fn try_parse_notification(message: &[u8]) -> Option<Notification> {
    let (letter, rest) = message.split_first()?;
    let outcome = match letter {
        b'L' => LeaseOutcome::Released,
        b'N' => LeaseOutcome::Uncacheable,
        b'F' => LeaseOutcome::Failed,
        b'P' => {
            let mut numbers = rest.chunks(NUMBER_DIGITS).map(parse_number);
            let previous = LogPosition { epoch: numbers.next()??, index: numbers.next()?? };
            let purges = numbers.map(|number| number.map(Purge)).collect::<Option<_>>()?;
            return Some(Notification::Purged(previous, purges));
        }
        _ => return None,
    };
    Some(Notification::LeaseReleased(blake3::Hash::from_hex(rest).ok()?.into(), outcome))
}

/// Parses the reply of `sync_log.lua`.
pub(crate) fn parse_sync_reply(reply: Value) -> Option<SyncReply> {
    let [epoch, floor, reached, is_complete, seconds, micros, Value::Array(read)] = &reply.into_array()[..] else {
        return None;
    };
    let index = reached.as_u64().filter(|&index| index <= MAX_INDEX)?;
    let end = LogPosition { epoch: parse_number(epoch.as_bytes()?)?, index };
    // A malformed member could be any purge.
    let parse_purge = |[member, index]: &[Value; 2]| {
        let purge = member.as_bytes().and_then(parse_number).map_or(Purge::ALL, Purge);
        (purge, index.as_u64().unwrap_or(end.index))
    };
    let purges = read.as_chunks().0.iter().map(parse_purge).collect();
    Some(SyncReply {
        segment: LogSegment { end, floor: floor.as_u64()?, purges },
        is_complete: is_complete.as_u64()? == 1,
        store_time: Duration::from_micros(seconds.as_u64()?.checked_mul(1_000_000)?.checked_add(micros.as_u64()?)?),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn key_names_and_notifications_match_version_1() {
        let hex = "07".repeat(32);
        let names = KeyNames::new("shop", 2);
        assert_eq!(names.format_record_key([7; 32]), format!("shop:{{{hex}}}"));
        assert_eq!(names.format_lease_key([7; 32]), format!("shop:{{{hex}}}:lease"));
        assert_eq!((&*names.log, &*names.channel), ("shop:purges", "shop:notices:2"));
        for (letter, outcome) in
            [('L', LeaseOutcome::Released), ('N', LeaseOutcome::Uncacheable), ('F', LeaseOutcome::Failed)]
        {
            let text = format!("{letter}{hex}");
            assert_eq!(format_lease_notification([7; 32], outcome), text);
            assert_eq!(parse_notification(text.as_bytes()), Notification::LeaseReleased([7; 32], outcome));
        }
        assert_eq!(
            parse_notification(b"P00000000000000aa000000000000001000000000000000fe"),
            Notification::Purged(LogPosition { epoch: 0xaa, index: 16 }, vec![Purge(0xfe)])
        );
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config(512))]

        #[test]
        fn truncated_message_requires_a_sync(text in "[PLNF][0-9a-fé+]{0,70}") {
            prop_assume!((text.len() - 1) % NUMBER_DIGITS != 0);
            prop_assert_eq!(parse_notification(text.as_bytes()), Notification::SyncRequired);
        }
    }
}
