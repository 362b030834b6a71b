//! The chain of fills that the current task runs inside. A request for a key on that chain would
//! wait for itself, and an entry that the task reads becomes a part of the innermost fill's result.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::parts::Parts;
use crate::model::{key::Key, purge_index::PurgeIndex};

pub(super) struct FillContext {
    /// Identifies the cache, by the address of its purge index.
    cache_address: usize,
    /// More than one for a batch.
    keys: SmallVec<Key, 1>,
    pub parts: Mutex<Parts>,
    pub parent: Option<Arc<FillContext>>,
}

tokio::task_local! {
    static CURRENT: Arc<FillContext>;
}

impl FillContext {
    /// The context of a fill of `keys` that the current task starts.
    pub fn new(purges: &PurgeIndex, keys: impl IntoIterator<Item = Key>) -> Arc<Self> {
        let (cache_address, parent) = (std::ptr::from_ref(purges).addr(), CURRENT.try_with(Arc::clone).ok());
        Arc::new(Self { cache_address, keys: keys.into_iter().collect(), parts: Mutex::default(), parent })
    }

    /// Whether the current task runs inside a fill of the cache that has `purges`, and of `key` if that is given.
    pub fn is_filling(purges: &PurgeIndex, key: Option<&Key>) -> bool {
        let is_same = |fill: &Self| {
            fill.cache_address == std::ptr::from_ref(purges).addr() && key.is_none_or(|key| fill.keys.contains(key))
        };
        let search =
            |current: &Arc<Self>| std::iter::successors(Some(&**current), |fill| fill.parent.as_deref()).any(is_same);
        CURRENT.try_with(search).unwrap_or(false)
    }

    /// Applies `update` to the parts of the fill that the current task runs inside, if there is one.
    #[inline]
    pub fn update_current_parts(update: impl FnOnce(&mut Parts)) {
        let _ = CURRENT.try_with(|current| update(&mut current.parts.lock()));
    }

    #[inline(always)]
    pub fn is_active() -> bool {
        CURRENT.try_with(|_| ()).is_ok()
    }

    pub fn scope<F: Future>(self: Arc<Self>, future: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, future)
    }
}

/// Makes `future` a part of the handler or loader that calls this, in whichever task it then runs.
///
/// The entry that is being built inherits the tags and lifetime of the entries that `future` reads,
/// and their loads run on its permit. Outside a fill this has no effect.
///
/// ```
/// # async fn load_sidebar() {}
/// # #[tokio::main] async fn main() {
/// let sidebar = tokio::spawn(tower_stampede::in_current_fill(load_sidebar()));
/// # sidebar.await.unwrap() }
/// ```
pub fn in_current_fill<F: Future>(future: F) -> impl Future<Output = F::Output> {
    match CURRENT.try_with(Arc::clone) {
        Ok(context) => futures_util::future::Either::Left(context.scope(future)),
        Err(_) => futures_util::future::Either::Right(future),
    }
}
