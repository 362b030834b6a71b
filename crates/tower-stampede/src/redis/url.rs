//! Parsing of the Redis URL.

use fred::prelude::Config;

/// No error message contains the URL, which may contain a password.
pub(super) fn parse_url(url: &str) -> Result<Config, String> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let transport = scheme.strip_suffix("-cluster").or(scheme.strip_suffix("-sentinel")).unwrap_or(&scheme);
    let remove_quoted_input = |message: &str| message.split(": ").next().unwrap_or_default().to_owned();
    let parse_without_tls = || {
        Config::from_url(&format!("redis{}://{rest}", &scheme[transport.len()..]))
            .map_err(|error| remove_quoted_input(error.details()))
    };
    let config = match transport {
        "redis" | "valkey" => parse_without_tls()?,
        "rediss" | "valkeys" => enable_tls(parse_without_tls()?)?,
        _ => return Err("it must start with redis://, rediss://, redis-cluster:// or redis-sentinel://".into()),
    };
    if config.server.hosts().iter().any(|server| server.host.is_empty()) {
        return Err("it names no host".into());
    }
    Ok(config)
}

/// fred's own TLS setup panics in a program that links two providers for rustls and installs neither.
#[cfg(feature = "tls")]
fn enable_tls(config: Config) -> Result<Config, String> {
    use fred::rustls::{ClientConfig, RootCertStore, crypto};

    let provider = crypto::CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| crypto::aws_lc_rs::default_provider().into());
    let (native_certs, mut roots) = (fred::rustls_native_certs::load_native_certs(), RootCertStore::empty());
    roots.add_parsable_certificates(native_certs.certs);
    if let Some(error) = native_certs.errors.first().filter(|_| roots.is_empty()) {
        return Err(format!("no root certificate could be read: {error}"));
    }
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let client = builder.map_err(|error| error.to_string())?.with_root_certificates(roots).with_no_client_auth();
    Ok(Config { tls: Some(client.into()), ..config })
}

#[cfg(not(feature = "tls"))]
fn enable_tls(_: Config) -> Result<Config, String> {
    Err("TLS needs the `tls` feature of tower-stampede".into())
}

#[cfg(all(test, feature = "tls"))]
#[test]
fn tls_does_not_install_a_default_provider() {
    assert!(parse_url("rediss-cluster://127.0.0.1:1").unwrap().uses_tls());
    assert!(fred::rustls::crypto::CryptoProvider::get_default().is_none());
}
