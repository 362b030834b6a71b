//! Reads a [`Policy`] from configuration.

use std::{fmt, marker::PhantomData, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, MapAccess, Unexpected, Visitor},
};

use super::Policy;
use crate::error::ConfigError;

/// Reads a map with the settings of `#[cached]`. The result has passed [`Policy::validate`].
///
/// | Field | Value |
/// |---|---|
/// | `ttl`, `forever` or `from_headers` | A duration for `ttl`, else `true`. Exactly one is required. |
/// | `stale_while_revalidate`, `stale_if_error`, `soft_timeout`, `not_found_ttl` | A duration, such as `"500ms"` or `"1h 30m"` |
/// | `jitter` | Two numbers, such as `[0.8, 1.2]` |
/// | `early_refresh` | A number |
/// | `tags` | A list of strings |
/// | `public`, `per_user`, `compress`, `heuristic_freshness`, `request_directives` | A boolean |
///
/// An unknown field or an invalid value is an error that names the field. A null counts as absent.
///
/// ```
/// use tower_stampede::Policy;
///
/// let policy: Policy = toml::from_str("ttl = '10m'\ntags = ['catalog']")?;
/// let error = toml::from_str::<Policy>("ttl = 600").unwrap_err();
/// assert!(error.to_string().contains("invalid `ttl`"));
/// # Ok::<(), toml::de::Error>(())
/// ```
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("Policy", FIELD_NAMES, PolicyVisitor)
    }
}

/// serde's derive would not put the field's name in the error for an invalid value.
macro_rules! fields {
    ($($name:ident: $type:ty,)*) => {
        const FIELD_NAMES: &[&str] = &[$(stringify!($name)),*];

        #[derive(Default)]
        struct Fields {
            $($name: Option<$type>,)*
        }

        impl Fields {
            fn read_value<'de, A: MapAccess<'de>>(&mut self, name: &'static str, map: &mut A) -> Result<(), A::Error> {
                match name {
                    $(stringify!($name) => self.$name = map.next_value_seed(FieldValue(name, PhantomData))?,)*
                    _ => return Err(Error::unknown_field(name, FIELD_NAMES)),
                }
                Ok(())
            }
        }
    };
}

fields! {
    ttl: DurationText,
    forever: bool,
    from_headers: bool,
    stale_while_revalidate: DurationText,
    stale_if_error: DurationText,
    soft_timeout: DurationText,
    not_found_ttl: DurationText,
    jitter: Vec<f64>,
    early_refresh: f64,
    tags: Vec<String>,
    public: bool,
    per_user: bool,
    compress: bool,
    heuristic_freshness: bool,
    request_directives: bool,
}

impl Fields {
    fn build_policy(self) -> Result<Policy, ConfigError> {
        let mut policy = match (self.ttl, self.forever == Some(true), self.from_headers == Some(true)) {
            (Some(ttl), false, false) => Policy::ttl(ttl.0),
            (None, true, false) => Policy::forever(),
            (None, false, true) => Policy::from_headers(),
            _ => return Err(ConfigError::new("ttl", "set exactly one of `ttl`, `forever` and `from_headers`")),
        };
        if self.public == Some(true) && self.per_user == Some(true) {
            return Err(ConfigError::new("per_user", "`public` and `per_user` contradict each other"));
        }
        policy = match self.jitter.as_deref() {
            Some(&[start, end]) => policy.jitter(start..=end),
            Some(_) => return Err(ConfigError::new("jitter", "expected two numbers, such as [0.8, 1.2]")),
            None => policy,
        };
        if let Some(beta) = self.early_refresh {
            policy = policy.early_refresh(beta);
        }
        for (duration, set_duration) in [
            (self.stale_while_revalidate, Policy::stale_while_revalidate as fn(_, _) -> _),
            (self.stale_if_error, Policy::stale_if_error),
            (self.soft_timeout, Policy::soft_timeout),
            (self.not_found_ttl, Policy::not_found_ttl),
        ] {
            if let Some(DurationText(duration)) = duration {
                policy = set_duration(policy, duration);
            }
        }
        for (flag, set_flag) in [
            (self.public, Policy::public as fn(_) -> _),
            (self.per_user, Policy::per_user),
            (self.compress, enable_compression),
            (self.heuristic_freshness, Policy::heuristic_freshness),
            (self.request_directives, Policy::request_directives),
        ] {
            if flag == Some(true) {
                policy = set_flag(policy);
            }
        }
        policy = self.tags.into_iter().flatten().fold(policy, Policy::tag);
        policy.validate().map(|()| policy)
    }
}

fn enable_compression(policy: Policy) -> Policy {
    cfg_select! {
        any(feature = "gzip", feature = "brotli", feature = "zstd") => policy.compress(),
        _ => policy.reject("compress", "it needs the Cargo feature `gzip`, `brotli` or `zstd`".to_owned()),
    }
}

struct PolicyVisitor;

impl<'de> Visitor<'de> for PolicyVisitor {
    type Value = Policy;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of policy settings with `ttl`, `forever` or `from_headers`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Policy, A::Error> {
        let (mut fields, mut seen_names) = (Fields::default(), Vec::new());
        while let Some(FieldName(name)) = map.next_key()? {
            if seen_names.contains(&name) {
                return Err(Error::duplicate_field(name));
            }
            seen_names.push(name);
            fields.read_value(name, &mut map)?;
        }
        fields.build_policy().map_err(Error::custom)
    }
}

/// One of [`FIELD_NAMES`].
struct FieldName(&'static str);

impl<'de> Deserialize<'de> for FieldName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_identifier(FieldNameVisitor)
    }
}

struct FieldNameVisitor;

impl Visitor<'_> for FieldNameVisitor {
    type Value = FieldName;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the name of a policy setting")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<FieldName, E> {
        let known_name = FIELD_NAMES.iter().copied().find(|&known| known == name);
        known_name.map(FieldName).ok_or_else(|| E::unknown_field(name, FIELD_NAMES))
    }
}

/// Adds the field's name to an error. It is a seed, so that the format can still add the value's position.
struct FieldValue<T>(&'static str, PhantomData<T>);

impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for FieldValue<T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        T::deserialize(deserializer)
            .map_err(|error| Error::custom(ConfigError::new(self.0, error.to_string().trim_end())))
    }
}

/// A duration in the syntax of `#[cached]`.
struct DurationText(Duration);

impl<'de> Deserialize<'de> for DurationText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(DurationVisitor)
    }
}

struct DurationVisitor;

impl Visitor<'_> for DurationVisitor {
    type Value = DurationText;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a duration like \"500ms\", \"30s\" or \"1h 30m\"")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<DurationText, E> {
        let duration = humantime::parse_duration(text.trim());
        duration.map(DurationText).map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}
