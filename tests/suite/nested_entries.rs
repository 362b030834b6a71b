//! Entries that are built from other entries inherit their tags and remaining lifetime.

use std::sync::Arc;

use axum::extract::State;
use futures_util::{FutureExt, future::BoxFuture};
use tower_stampede::{CacheError, Loaded, in_current_fill};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum PageInterface {
    Layer,
    Attribute,
    BorrowedLoader,
    OwnedLoader,
}

const INTERFACES: [PageInterface; 4] =
    [PageInterface::Layer, PageInterface::Attribute, PageInterface::BorrowedLoader, PageInterface::OwnedLoader];

/// Reads the parts of a page and returns its content.
type Render = Arc<dyn Fn() -> BoxFuture<'static, usize> + Send + Sync>;

#[cached(policy = policy)]
async fn annotated_page(State((policy, render)): State<(Policy, Render)>) -> String {
    render().await.to_string()
}

/// The outer entry.
struct Page {
    interface: PageInterface,
    app: TestApp,
    values: Numbers,
    render: Render,
}

impl Page {
    fn new(interface: PageInterface, cache: &Cache, policy: Policy, render: Render) -> Self {
        let (layer, state) = (StampedeLayer::new(cache), (policy.clone(), Arc::clone(&render)));
        let router = if matches!(interface, PageInterface::Attribute) {
            Router::new().route("/", get(annotated_page)).layer(layer)
        } else {
            let handler = async |State((_, render)): State<(Policy, Render)>| render().await.to_string();
            Router::new().route("/", get(handler)).layer(layer.policy(policy.clone()))
        };
        Self { interface, app: TestApp::serve(router.with_state(state)), values: cache.values("pages", policy), render }
    }

    async fn get(&self) -> usize {
        let render = Arc::clone(&self.render);
        let load = move || render().map(Ok::<_, CacheError>);
        match self.interface {
            PageInterface::Layer | PageInterface::Attribute => self.app.get("/").await.text().parse().unwrap(),
            PageInterface::BorrowedLoader => *self.values.get_or_load(&0, async || load().await).await.unwrap(),
            PageInterface::OwnedLoader => *self.values.get_or_load_owned(&0, load).await.unwrap(),
        }
    }
}

fn create_render<F: Future<Output = usize> + Send + 'static>(
    parts: &Numbers,
    calls: &Counter,
    render: impl Fn(Numbers, Counter) -> F + Send + Sync + 'static,
) -> Render {
    let (parts, calls) = (parts.clone(), calls.clone());
    Arc::new(move || render(parts.clone(), calls.clone()).boxed())
}

async fn read_part(parts: Numbers, calls: Counter) -> usize {
    load_number(&parts, 1, &calls).await
}

#[tokio::test(start_paused = true)]
async fn purge_of_part_refreshes_page() {
    for interface in INTERFACES {
        let (cache, calls) = (Cache::new(), Counter::default());
        let parts = create_numbers(&cache).tag_with(|id| [format!("product:{id}")]);
        let page = Page::new(interface, &cache, create_minute_policy(), create_render(&parts, &calls, read_part));
        assert_eq!([page.get().await, page.get().await], [1, 1]);
        assert_eq!(cache.stats().values["numbers"].memory_hits, 0, "{interface:?}: the page was not stored");
        cache.invalidate_tag("product:1").await.unwrap();
        assert_eq!(page.get().await, 2, "{interface:?}");
        parts.insert(&1, 100).await.unwrap();
        assert_eq!(page.get().await, 100, "{interface:?}");
        parts.invalidate(&1).await.unwrap();
        assert_eq!(page.get().await, 3, "{interface:?}");
    }
}

#[tokio::test]
async fn purge_of_part_refreshes_page_on_both_tiers() {
    for interface in INTERFACES {
        let (redis, calls) = (Redis::start(), Counter::default());
        let create_page = |cache: &Cache| {
            let parts = create_numbers(cache).tag_with(|id| [format!("product:{id}")]);
            Page::new(interface, cache, create_minute_policy(), create_render(&parts, &calls, read_part))
        };
        let caches = connect_nodes(&redis).await;
        let pages = caches.each_ref().map(create_page);
        assert_eq!(pages[0].get().await, 1);
        wait_for_records(&redis, 2).await;
        assert_eq!((pages[1].get().await, caches[1].stats().redis_hits), (1, 1), "{interface:?}");
        caches[1].invalidate_tag("product:1").await.unwrap();
        assert_eq!(pages[1].get().await, 2, "{interface:?}");
        wait_until("the other node has the new page", async || pages[0].get().await == 2).await;
        wait_for_records(&redis, 2).await;
        create_numbers(&caches[0]).insert(&1, 100).await.unwrap();
        let new_node = connect(build_with_long_timeout(&redis)).await;
        assert_eq!(create_page(&new_node).get().await, 100, "{interface:?}");
    }
}

async fn assert_stale_part_does_not_make_fresh_page(interface: PageInterface, cache: &Cache, is_part_owned: bool) {
    let (policy, calls) = (create_minute_policy().tag("product").stale_while_revalidate(ms(500)), Counter::default());
    let render = create_render(&cache.values("numbers", policy.clone()), &calls, move |parts, calls| async move {
        if !is_part_owned {
            return read_part(parts, calls).await;
        }
        *parts.get_or_load_owned(&1, move || async move { count_call(&calls).await }).await.unwrap()
    });
    let page = Page::new(interface, cache, policy, render);
    assert_eq!(page.get().await, 1);
    cache.expire_tag("product").await.unwrap();
    page.get().await;
    sleep(ms(600)).await;
    assert_eq!(page.get().await, 2, "{interface:?}, is_part_owned = {is_part_owned}");
}

#[tokio::test(start_paused = true)]
async fn stale_part_does_not_make_fresh_page() {
    for interface in INTERFACES {
        for is_part_owned in [false, true] {
            assert_stale_part_does_not_make_fresh_page(interface, &Cache::new(), is_part_owned).await;
        }
    }
}

#[tokio::test]
async fn stale_part_does_not_make_fresh_page_with_redis() {
    for interface in INTERFACES {
        let redis = Redis::start();
        let cache = connect(build_with_long_timeout(&redis)).await;
        assert_stale_part_does_not_make_fresh_page(interface, &cache, true).await;
    }
}

#[tokio::test(start_paused = true)]
async fn page_expires_with_its_part() {
    for interface in INTERFACES {
        let (cache, calls) = (Cache::new(), Counter::default());
        let parts = create_numbers(&cache);
        load_number(&parts, 1, &calls).await;
        sleep(secs(50)).await;
        let page = Page::new(interface, &cache, create_minute_policy(), create_render(&parts, &calls, read_part));
        for (delay, expected) in [(0, 1), (9, 1), (2, 2)] {
            sleep(secs(delay)).await;
            assert_eq!(page.get().await, expected, "{interface:?}");
        }
        assert_eq!(cache.stats().values["numbers"].memory_hits, 1, "{interface:?}: the page was not stored");
    }
}

#[tokio::test]
async fn page_expires_with_part_from_redis() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let caches = connect_nodes(&redis).await;
    let parts: [Numbers; 2] = caches.each_ref().map(|cache| cache.values("numbers", create_exact_policy(secs(1))));
    parts[0].insert(&1, 100).await.unwrap();
    let render = create_render(&parts[1], &calls, read_part);
    let page = Page::new(PageInterface::Layer, &caches[1], create_minute_policy(), render);
    page.get().await;
    sleep(ms(1100)).await;
    let loaded_count = calls.get();
    assert_eq!(page.get().await, loaded_count + 1);
}

#[tokio::test(start_paused = true)]
async fn no_store_part_prevents_storage_of_page() {
    for interface in INTERFACES {
        let cache = Cache::new();
        let render = create_render(&create_numbers(&cache), &Counter::default(), |parts, calls| async move {
            let load = async || Ok::<_, CacheError>(Loaded::new(count_call(&calls).await?).no_store());
            *parts.get_or_load_with(&1, load).await.unwrap()
        });
        let page = Page::new(interface, &cache, create_minute_policy(), render);
        assert_eq!([page.get().await, page.get().await], [1, 2], "{interface:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn page_with_more_than_4096_inherited_tags_is_not_stored() {
    for interface in INTERFACES {
        for (part_count, expected) in [(4096_u64, [1, 1]), (4097, [1, 2])] {
            let cache = Cache::new();
            let render = create_render(&create_numbers(&cache), &Counter::default(), move |parts, calls| async move {
                let load = async |ids: Vec<u64>| Ok::<_, CacheError>(ids.into_iter().zip(0..).collect::<Vec<_>>());
                parts.get_or_load_many(0..part_count, load).await.unwrap();
                calls.increment()
            });
            let page = Page::new(interface, &cache, create_minute_policy(), render);
            assert_eq!([page.get().await, page.get().await], expected, "{interface:?}, part_count = {part_count}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn in_current_fill_shares_parts_and_permit_with_spawned_task() {
    for interface in INTERFACES {
        let cache = Cache::builder().origin_concurrency(1).build().unwrap();
        let parts = create_numbers(&cache);
        let render = create_render(&parts, &Counter::default(), |parts, calls| async move {
            tokio::spawn(in_current_fill(read_part(parts, calls))).await.unwrap()
        });
        let page = Page::new(interface, &cache, create_minute_policy(), render);
        assert_eq!(page.get().await, 1);
        parts.invalidate(&1).await.unwrap();
        assert_eq!(page.get().await, 2, "{interface:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn page_inherits_through_intermediate_entry() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let parts = create_numbers(&cache);
    let render = create_render(&parts, &calls, |parts, calls| async move {
        *parts.get_or_load(&2, async || Ok::<_, CacheError>(load_number(&parts, 1, &calls).await)).await.unwrap()
    });
    let page = Page::new(PageInterface::Layer, &cache, create_minute_policy(), render);
    assert_eq!(page.get().await, 1);
    parts.invalidate(&1).await.unwrap();
    assert_eq!(page.get().await, 2);
}

#[tokio::test(start_paused = true)]
async fn page_that_found_no_part_is_purged_by_insert() {
    for interface in INTERFACES {
        let cache = Cache::new();
        let parts = create_numbers(&cache);
        let render = create_render(&parts, &Counter::default(), |parts, _| async move {
            parts.get(&1).await.map_or(0, |number| *number)
        });
        let page = Page::new(interface, &cache, create_minute_policy(), render);
        assert_eq!(page.get().await, 0);
        parts.insert(&1, 100).await.unwrap();
        assert_eq!(page.get().await, 100, "{interface:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn purge_of_part_during_fill_prevents_storage_of_page() {
    for interface in INTERFACES {
        let cache = Cache::new();
        let parts = create_numbers(&cache);
        let render = create_render(&parts, &Counter::default(), |parts, calls| async move {
            let number = read_part(parts, calls).await;
            sleep(secs(2)).await;
            number
        });
        let page = Page::new(interface, &cache, create_minute_policy(), render);
        tokio::join!(page.get(), sleep(secs(1)).then(|()| parts.invalidate(&1))).1.unwrap();
        assert_eq!(page.get().await, 2, "{interface:?}");
    }
}
