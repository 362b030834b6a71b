//! SQLite access through a bounded connection pool.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, bail};
use deadpool_sqlite::{
    Config, Pool, Runtime,
    rusqlite::{self, Connection, Params, TransactionBehavior, types::ValueRef},
};
use serde_json::Value;

use super::Error;

/// `PRAGMA user_version` of the schema in `schema.sql`.
const SCHEMA_VERSION: u32 = 1;
const POOL_SIZE: usize = 4;
const POOL_TIMEOUT: Duration = Duration::from_secs(30);

pub type Row = serde_json::Map<String, Value>;

#[derive(Clone)]
pub struct Db {
    pool: Pool,
    id: Arc<str>,
    stats: Arc<QueryStats>,
}

#[derive(Default)]
struct QueryStats {
    query_count: AtomicU64,
    cpu_nanos: AtomicU64,
}

/// A connection that records the count and CPU time of its queries.
pub struct Session<'a> {
    connection: &'a Connection,
    stats: &'a QueryStats,
}

impl Db {
    pub async fn open(path: &Path) -> anyhow::Result<Self> {
        // SQLite treats some relative paths, such as `:memory:`, specially.
        let path = std::path::absolute(path)?;
        let owned_path = path.clone();
        let id = tokio::task::spawn_blocking(move || initialize_database(&owned_path)).await??;
        let pool = Config::new(path).builder(Runtime::Tokio1)?.max_size(POOL_SIZE).wait_timeout(Some(POOL_TIMEOUT));
        Ok(Self { pool: pool.build()?, id: id.into(), stats: Arc::default() })
    }

    /// The database's unique ID, generated when it is seeded.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn query_count(&self) -> u64 {
        self.stats.query_count.load(Ordering::Relaxed)
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_nanos(self.stats.cpu_nanos.load(Ordering::Relaxed))
    }

    pub async fn query(&self, sql: &'static str, params: impl Params + Send + 'static) -> Result<Vec<Row>, Error> {
        self.run_transaction(TransactionBehavior::Deferred, move |session| session.query(sql, params)).await
    }

    /// Runs `operation` in an immediate transaction, which excludes all other writers in any process.
    pub async fn write<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Session) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_transaction(TransactionBehavior::Immediate, operation).await
    }

    async fn run_transaction<T: Send + 'static>(
        &self,
        behavior: TransactionBehavior,
        operation: impl FnOnce(&Session) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let stats = Arc::clone(&self.stats);
        let transact = move |connection: &mut Connection| {
            let transaction = connection.transaction_with_behavior(behavior)?;
            let result = operation(&Session { connection: &transaction, stats: &stats })?;
            transaction.commit()?;
            Ok(result)
        };
        self.pool.get().await.map_err(Error::unavailable)?.interact(transact).await.map_err(Error::unavailable)?
    }
}

impl Session<'_> {
    pub fn query(&self, sql: &str, params: impl Params) -> Result<Vec<Row>, Error> {
        self.stats.query_count.fetch_add(1, Ordering::Relaxed);
        let started_at = cpu_time::ThreadTime::now();
        let rows = self.connection.prepare(sql)?.query_map(params, row_to_json)?.collect::<Result<_, _>>();
        self.stats.cpu_nanos.fetch_add(started_at.elapsed().as_nanos() as u64, Ordering::Relaxed);
        Ok(rows?)
    }
}

fn row_to_json(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let convert_column = |(index, name): (usize, &str)| {
        let value = match row.get_ref(index)? {
            ValueRef::Integer(number) => number.into(),
            ValueRef::Real(number) => number.into(),
            ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
            ValueRef::Null | ValueRef::Blob(_) => Value::Null,
        };
        Ok((name.to_owned(), value))
    };
    row.as_ref().column_names().enumerate().map(convert_column).collect()
}

/// Seeds the database if it is empty, and returns its ID. If processes start concurrently, only one seeds it.
fn initialize_database(path: &Path) -> anyhow::Result<String> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_mins(1))?;
    // Changing the journal mode ignores `busy_timeout` under contention, so a file lock serializes initialization.
    let lock = std::fs::File::create(path.with_added_extension("lock"))
        .context("cannot create a lock file in the database directory")?;
    lock.lock()?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let query_u32 = |sql| transaction.query_row(sql, [], |row| row.get::<_, u32>(0));
    match (query_u32("PRAGMA user_version")?, query_u32("SELECT count(*) FROM sqlite_schema")?) {
        (0, 0) => {
            transaction.execute_batch(concat!(include_str!("schema.sql"), include_str!("seed.sql")))?;
            transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
        }
        (0, _) => bail!("the database is not empty and has `user_version` 0, so it belongs to another application"),
        (SCHEMA_VERSION, _) => {}
        (version, _) => bail!("unsupported schema version: expected {SCHEMA_VERSION}, found {version}"),
    }
    let id = transaction.query_row("SELECT id FROM shop", [], |row| row.get(0))?;
    transaction.commit()?;
    connection.pragma_update(None, "journal_mode", "wal")?;
    Ok(id)
}
