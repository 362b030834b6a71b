//! The store contract that the engine relies on, checked against Redis and the simulated store.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;

use super::simulated_store::{SimulatedConnection, SimulatedServer};
#[cfg(feature = "redis")]
use crate::remote::quota::{QuotaReport, SHARE_TTL};
use crate::{
    model::{
        purge_index::{LogPosition, LogSegment},
        tag::Purge,
    },
    remote::store::*,
};

const KEY: [u8; 32] = [1; 32];
const MINUTE: Duration = Duration::from_secs(60);

async fn check_leases(store: &dyn RemoteStore) {
    let (session, mut notifications) = store.connect().await.unwrap();
    session.check_subscription().await.unwrap();
    let record = Bytes::from_static(b"a record that is longer than its head");
    let (none, head) = (Bytes::new, || record.slice(..RECORD_PREFIX_BYTES));
    let write = || RecordWrite::Set(record.clone(), MINUTE);

    assert_eq!(session.acquire_lease(KEY, 1, none()).await, Ok(AcquireReply::Granted));
    assert_eq!(session.acquire_lease(KEY, 2, none()).await, Ok(AcquireReply::Held));
    assert_eq!((session.renew_lease(KEY, 1).await, session.renew_lease(KEY, 2).await), (Ok(true), Ok(false)));
    session.release_lease(KEY, 2, write(), LeaseOutcome::Failed).await.unwrap();
    assert_eq!(session.get_record(KEY).await, Ok(None), "only the holder may write");
    session.release_lease(KEY, 1, write(), LeaseOutcome::Released).await.unwrap();
    assert_eq!(notifications.next().await, Some(Notification::LeaseReleased(KEY, LeaseOutcome::Released)));
    session.release_lease(KEY, 1, RecordWrite::Delete, LeaseOutcome::Failed).await.unwrap();
    assert_eq!(
        session.acquire_lease(KEY, 3, none()).await,
        Ok(AcquireReply::RecordChanged(record.clone())),
        "finish must be idempotent"
    );

    assert_eq!(session.acquire_lease(KEY, 3, head()).await, Ok(AcquireReply::Granted));
    session.release_lease(KEY, 3, RecordWrite::Keep, LeaseOutcome::Failed).await.unwrap();
    assert_eq!(session.get_record(KEY).await, Ok(Some(record.clone())));
    assert_eq!(session.acquire_lease(KEY, 4, head()).await, Ok(AcquireReply::Granted));
    session
        .release_lease(KEY, 4, RecordWrite::SetIfAwaited(record.clone(), MINUTE), LeaseOutcome::Released)
        .await
        .unwrap();
    assert_eq!(session.get_record(KEY).await, Ok(None));

    assert_eq!(session.acquire_lease(KEY, 5, none()).await, Ok(AcquireReply::Granted));
    tokio::time::sleep(LEASE_TTL + Duration::from_millis(20)).await;
    assert_eq!(
        (session.renew_lease(KEY, 5).await, session.acquire_lease(KEY, 6, none()).await),
        (Ok(false), Ok(AcquireReply::Granted))
    );
    assert_eq!(session.acquire_lease(KEY, 7, none()).await, Ok(AcquireReply::Held));
    session
        .release_lease(KEY, 6, RecordWrite::SetIfAwaited(record.clone(), MINUTE), LeaseOutcome::Uncacheable)
        .await
        .unwrap();
    assert_eq!(session.get_record(KEY).await, Ok(Some(record)));
    assert_eq!(
        notifications.next().await,
        Some(Notification::LeaseReleased(KEY, LeaseOutcome::Uncacheable)),
        "only awaited leases are announced"
    );
}

async fn check_log(store: &dyn RemoteStore) {
    let (session, mut notifications) = store.connect().await.unwrap();
    session.check_subscription().await.unwrap();
    let position = |epoch, index| LogPosition { epoch, index };
    let sync = async |known, purges: &[u64], fallback_epoch| {
        let reply = session.sync_log(known, purges.iter().copied().map(Purge).collect(), fallback_epoch).await.unwrap();
        assert!(reply.is_complete && reply.store_time.as_secs() >= 1 << 30);
        reply.segment
    };
    let segment = |end, purges: &[(u64, u64)]| LogSegment {
        end,
        floor: 0,
        purges: purges.iter().map(|&(purge, index)| (Purge(purge), index)).collect(),
    };

    assert_eq!(sync(position(0, 0), &[10, u64::MAX], u64::MAX).await, segment(position(u64::MAX, 0), &[]));
    assert_eq!(notifications.next().await, Some(Notification::SyncRequired));
    assert_eq!(
        notifications.next().await,
        Some(Notification::Purged(position(u64::MAX, 0), vec![Purge(10), Purge(u64::MAX)]))
    );
    assert_eq!(sync(position(u64::MAX, 1), &[10], 8).await, segment(position(u64::MAX, 2), &[(u64::MAX, 2)]));
    assert_eq!(
        sync(position(5, 99), &[], 8).await,
        segment(position(u64::MAX, 3), &[(u64::MAX, 2), (10, 3)]),
        "a different epoch must read the whole log"
    );
    assert_eq!(
        sync(position(u64::MAX, 4), &[], 8).await,
        segment(position(8, 0), &[]),
        "a position past the log's end must start a new epoch"
    );
}

#[tokio::test(start_paused = true)]
async fn simulated_store_satisfies_contract() {
    let store = SimulatedConnection(SimulatedServer::new(1), 0);
    check_leases(&store).await;
    check_log(&store).await;
}

/// Sends a heartbeat at `now` for a node that holds its previous `share`, and updates `share`.
#[cfg(feature = "redis")]
async fn update_share(session: &dyn Session, node_id: u64, demand: usize, share: &mut usize, now: Duration) {
    let report = QuotaReport { node_id, total: 8, demand, held: *share, now: Duration::from_secs(1 << 30) + now };
    *share = session.update_quota(report).await.unwrap();
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_divides_quota_by_demand_and_gives_each_node_a_share() {
    let server = stampede_tests::Redis::start();
    let (session, _notifications) =
        crate::redis::store::RedisStore::new(&server.url(), "contract").unwrap().connect().await.unwrap();
    let mut shares = [0; 4];
    for (demands, expected) in [
        (&[1][..], [8, 0, 0, 0]),
        (&[1000, 1], [7, 1, 0, 0]),
        (&[1000, 1, 1], [6, 1, 1, 0]),
        (&[1000, 1, 1, 1], [5, 1, 1, 1]),
        (&[1, 1, 1000, 1000], [1, 1, 3, 3]),
        (&[1, 1, 1, 1], [2, 2, 2, 2]),
        (&[5, 5, 0, 0], [4, 4, 0, 0]),
    ] {
        for _ in 0..3 {
            for (node, &demand) in demands.iter().enumerate() {
                update_share(&*session, node as u64, demand, &mut shares[node], Duration::ZERO).await;
                assert!(shares.iter().sum::<usize>() <= 8, "{shares:?}");
            }
        }
        assert_eq!(shares, expected, "{demands:?}");
    }
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_gives_share_of_stopped_node_to_its_successor() {
    let server = stampede_tests::Redis::start();
    let (session, _notifications) =
        crate::redis::store::RedisStore::new(&server.url(), "contract").unwrap().connect().await.unwrap();
    update_share(&*session, 1, 100, &mut 0, Duration::ZERO).await;
    let mut share = 0;
    for (now, expected) in [(Duration::ZERO, 0), (SHARE_TTL / 4, 1), (SHARE_TTL, 8)] {
        update_share(&*session, 2, 100, &mut share, now).await;
        assert_eq!(share, expected, "after {now:?}");
    }
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_satisfies_contract() {
    let server = stampede_tests::Redis::start();
    let store = crate::redis::store::RedisStore::new(&server.url(), "contract").unwrap();
    check_leases(&store).await;
    check_log(&store).await;
}
