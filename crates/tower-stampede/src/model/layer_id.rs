//! Identities that keep the entries of different layers on one cache apart.

use std::{collections::HashMap, panic::Location, sync::Arc};

use parking_lot::Mutex;

use super::key::{KeyBuf, Section};

/// A call site that has created this many layers probably creates one per connection or request.
const LAYER_COUNT_WARNING: u64 = 100;

#[derive(Clone)]
pub(crate) enum LayerId {
    /// The cache's first layer, which adds nothing to its keys.
    First,
    /// A digest of the call site and of the number of layers that it created before. Nodes that run the
    /// same program compute the same digests, even if they create their layers in different orders.
    Derived([u8; 8]),
    Realm(Arc<str>),
}

impl LayerId {
    #[inline]
    pub fn write_to(&self, key: &mut KeyBuf) {
        match self {
            Self::First => {}
            Self::Derived(digest) => {
                key.begin_section(Section::Layer);
                key.push_fixed(*digest);
            }
            Self::Realm(name) => key.push_marked_field(name.as_bytes()),
        }
    }
}

/// The number of layers that each call site has created on one cache.
#[derive(Default)]
pub(crate) struct LayerRegistry(Mutex<HashMap<&'static Location<'static>, u64>>);

impl LayerRegistry {
    #[track_caller]
    pub fn register_layer(&self) -> LayerId {
        let (mut counts, site) = (self.0.lock(), Location::caller());
        let is_first = counts.is_empty();
        let count = counts.entry(site).or_default();
        *count += 1;
        if *count == LAYER_COUNT_WARNING {
            tracing::warn!(%site, "{count} layers were created here, each with its own entries; clone one layer, or set a `realm`");
        }
        let [a, b, c, d, e, f, g, h, ..] = *blake3::hash(format!("{site} {count}").as_bytes()).as_bytes();
        if is_first { LayerId::First } else { LayerId::Derived([a, b, c, d, e, f, g, h]) }
    }
}
