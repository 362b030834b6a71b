//! `Values::get_or_load_many`.

use std::{collections::HashMap, future::pending, sync::Arc};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{join, time::timeout};
use tower_stampede::CacheError;

use crate::support::*;

/// The table has no row with this id.
const ABSENT_ID: u64 = 9999;

/// Records the sorted ids of each query. A row's value is the number of the query that returned it.
#[derive(Default)]
struct Table {
    queries: Mutex<Vec<Vec<u64>>>,
    gauge: ConcurrencyGauge,
}

impl Table {
    async fn query_rows(&self, mut ids: Vec<u64>) -> Result<Vec<(u64, usize)>, CacheError> {
        ids.sort_unstable();
        self.queries.lock().push(ids.clone());
        let query_number = self.queries.lock().len();
        self.gauge.track_call(sleep(LATENCY)).await;
        Ok(ids.into_iter().filter(|&id| id != ABSENT_ID).map(|id| (id, query_number)).collect())
    }

    async fn load_rows(&self, numbers: &Numbers, ids: impl IntoIterator<Item = u64>) -> HashMap<u64, Arc<usize>> {
        numbers.get_or_load_many(ids, async |missing: Vec<u64>| self.query_rows(missing).await).await.unwrap()
    }

    fn list_queries(&self) -> Vec<Vec<u64>> {
        self.queries.lock().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn loader_gets_each_missing_id_once() {
    let (numbers, table) = (create_numbers(&Cache::new()), Table::default());
    numbers.insert(&2, 100).await.unwrap();
    let expected = HashMap::from([(1, 1), (2, 100), (3, 1)].map(|(id, value)| (id, Arc::new(value))));
    for _ in 0..2 {
        assert_eq!(table.load_rows(&numbers, [3, 1, 2, 3, 2, 1]).await, expected);
    }
    assert!(table.load_rows(&numbers, []).await.is_empty());
    assert_eq!(table.list_queries(), [[1, 3]]);
}

#[tokio::test(start_paused = true)]
async fn omitted_id_is_absent_for_not_found_ttl() {
    let numbers = Cache::new().values("numbers", create_minute_policy().not_found_ttl(secs(5)));
    let table = Table::default();
    for (delay, query_count) in [(0, 1), (4, 1), (2, 2)] {
        sleep(secs(delay)).await;
        assert_eq!(table.load_rows(&numbers, [1, ABSENT_ID]).await.len(), 1);
        assert_eq!(table.list_queries().len(), query_count);
    }
    assert_eq!(table.list_queries()[1], [ABSENT_ID]);
    assert_eq!(numbers.get(&ABSENT_ID).await, None);
    assert_eq!(load_number(&numbers, ABSENT_ID, &Counter::default()).await, 1);
}

#[tokio::test]
async fn another_node_reads_rows_and_absence_from_redis() {
    let (redis, table) = (Redis::start(), Table::default());
    for cache in connect_nodes(&redis).await {
        assert_eq!(table.load_rows(&create_numbers(&cache), (0..100).chain([ABSENT_ID])).await.len(), 100);
        wait_for_records(&redis, 101).await;
    }
    assert_eq!(table.list_queries().len(), 1);
}

/// Runs 8 overlapping batches, alternating between the nodes and between ascending and descending ids.
async fn assert_overlapping_batches_load_once(nodes: [&Cache; 2]) -> Table {
    let (nodes, table) = (nodes.map(create_numbers), Table::default());
    let load_batch = async |index: u64| {
        let ids = (0..20).map(|offset| 10 * index + if index.is_multiple_of(2) { offset } else { 19 - offset });
        table.load_rows(&nodes[index as usize % 2], ids).await.len()
    };
    assert_eq!(timeout(secs(8), join_all((0..8).map(load_batch))).await.unwrap(), [20; 8]);
    let mut loaded_ids = table.list_queries().concat();
    loaded_ids.sort_unstable();
    assert_eq!(loaded_ids, Vec::from_iter(0..90_u64));
    table
}

#[tokio::test(start_paused = true)]
async fn overlapping_batches_load_each_id_once() {
    let cache = Cache::new();
    assert_overlapping_batches_load_once([&cache; 2]).await;
}

#[tokio::test]
async fn overlapping_batches_load_each_id_once_across_nodes() {
    let redis = Redis::start();
    assert_overlapping_batches_load_once(connect_nodes(&redis).await.each_ref()).await;
}

#[tokio::test(start_paused = true)]
async fn overlapping_batches_share_one_permit_without_deadlock() {
    let cache = Cache::builder().origin_concurrency(1).build().unwrap();
    let table = assert_overlapping_batches_load_once([&cache; 2]).await;
    assert_eq!((table.gauge.take_peak(), cache.stats().origin.in_flight), (1, 0));
    assert_eq!(cache.stats().values["numbers"].origin_calls, table.list_queries().len() as u64);
}

#[tokio::test]
async fn overlapping_batches_with_one_permit_per_node_do_not_deadlock() {
    let redis = Redis::start();
    let connect_node = || connect(build_with_long_timeout(&redis).origin_concurrency(1));
    assert_overlapping_batches_load_once([&connect_node().await, &connect_node().await]).await;
}

#[tokio::test(start_paused = true)]
async fn batch_inside_a_loader_uses_its_permit() {
    let (numbers, table) = (create_numbers(&Cache::builder().origin_concurrency(1).build().unwrap()), Table::default());
    let count_rows = async || Ok::<_, CacheError>(table.load_rows(&numbers, 0..10).await.len());
    assert_eq!(numbers.get_or_load(&100, count_rows).await, Ok(Arc::new(10)));
}

#[tokio::test(start_paused = true)]
async fn waiting_batch_takes_over_from_cancelled_batch() {
    let (numbers, table) = (create_numbers(&Cache::new()), Table::default());
    let hang = async |_: Vec<u64>| pending::<Result<Vec<(u64, usize)>, CacheError>>().await;
    let cancelled = timeout(ms(50), numbers.get_or_load_many(0..3, hang));
    assert_eq!(join!(cancelled, table.load_rows(&numbers, 0..4)).1.len(), 4);
    assert_eq!(table.list_queries(), [vec![3], vec![0, 1, 2]]);
}

#[tokio::test(start_paused = true)]
async fn loader_gets_at_most_1000_ids_per_call() {
    let (numbers, table) = (create_numbers(&Cache::new()), Table::default());
    assert_eq!(table.load_rows(&numbers, 0..2500).await.len(), 2500);
    assert_eq!(table.list_queries().iter().map(Vec::len).collect::<Vec<_>>(), [1000, 1000, 500]);
}

#[tokio::test(start_paused = true)]
async fn due_ids_are_refreshed_together() {
    let early = (create_minute_policy().early_refresh(1e9), secs(59));
    let stale = (create_minute_policy().stale_while_revalidate(secs(60)), secs(61));
    for (policy, age) in [early, stale] {
        let (numbers, table) = (Cache::new().values("numbers", policy), Table::default());
        table.load_rows(&numbers, 0..5).await;
        sleep(age).await;
        let (refreshed, current) = join!(table.load_rows(&numbers, 0..5), table.load_rows(&numbers, 0..5));
        assert_eq!((*refreshed[&4], *current[&4]), (2, 1), "age = {age:?}");
        assert_eq!(table.list_queries(), [[0, 1, 2, 3, 4]; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn loader_borrows_transaction_in_spawned_task() {
    let numbers = create_numbers(&Cache::new());
    let task = tokio::spawn(async move {
        let transaction = tokio::sync::Mutex::new(Vec::<u64>::new());
        let load = async |missing: Vec<u64>| {
            let mut queried_ids = transaction.lock().await;
            sleep(LATENCY).await;
            queried_ids.extend(&missing);
            Ok::<_, CacheError>(missing.into_iter().map(|id| (id, 1)).collect::<Vec<_>>())
        };
        let row_count = numbers.get_or_load_many([1, 2], load).await.unwrap().len();
        (row_count, transaction.into_inner())
    });
    assert_eq!(task.await.unwrap(), (2, vec![1, 2]));
}
