//! Keyword arguments as the library's options.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rocewell::{Provider, block, object};

/// Applies each argument that was given to the builder's method of that name.
macro_rules! set {
    ($options:ident, $($method:ident = $value:expr),+) => {
        $(if let Some(value) = $value {
            $options = $options.$method(value);
        })+
    };
}

#[pyclass(frozen, module = "rocewell._native")]
pub struct ObjectOptions(pub object::Options);

#[pymethods]
impl ObjectOptions {
    #[new]
    #[pyo3(signature = (
        *, access_key, secret_key, timeout, provider, source, region=None, ca_bundle=None, require_rdma=false, part_size=None
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        access_key: Option<String>,
        secret_key: Option<String>,
        timeout: f64,
        provider: &str,
        source: Option<&str>,
        region: Option<String>,
        ca_bundle: Option<PathBuf>,
        require_rdma: bool,
        part_size: Option<usize>,
    ) -> PyResult<Self> {
        let options = match (access_key, secret_key) {
            (Some(id), Some(secret)) => object::Options::new(id, secret),
            (None, None) => object::Options::from_env().map_err(|error| {
                PyValueError::new_err(format!("{error}; set it, or pass access_key and secret_key"))
            })?,
            _ => return Err(PyValueError::new_err("access_key and secret_key go together")),
        };
        let mut options = options
            .timeout(positive_seconds(timeout)?)
            .provider(provider_named(provider)?)
            .require_rdma(require_rdma);
        let ca_bundle = ca_bundle
            .or_else(|| std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from));
        set!(
            options,
            region = region,
            ca_bundle = ca_bundle,
            part_size = part_size,
            source = parse::<IpAddr>("source", source)?
        );
        Ok(Self(options))
    }
}

#[pyclass(frozen, module = "rocewell._native")]
pub struct BlockOptions(pub block::Options);

#[pymethods]
impl BlockOptions {
    #[new]
    #[pyo3(signature = (*, nsid, host, secret, controller_secret, tls_key, timeout, reconnect, gateways, provider, source))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        nsid: Option<u32>,
        host: Option<String>,
        secret: Option<&str>,
        controller_secret: Option<&str>,
        tls_key: Option<&str>,
        timeout: f64,
        reconnect: f64,
        gateways: Vec<String>,
        provider: &str,
        source: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = block::Options::new()
            .timeout(positive_seconds(timeout)?)
            .reconnect(seconds("reconnect", reconnect)?)
            .provider(provider_named(provider)?);
        set!(
            options,
            nsid = nsid,
            host = host,
            secret = parse("secret", secret)?,
            controller_secret = parse("controller_secret", controller_secret)?,
            tls_key = parse("tls_key", tls_key)?,
            source = parse::<IpAddr>("source", source)?
        );
        for gateway in &gateways {
            set!(options, gateway = parse::<SocketAddr>("gateways", Some(gateway))?);
        }
        Ok(Self(options))
    }
}

/// The error leaves the text out, as it may be a secret.
fn parse<T: FromStr<Err: std::fmt::Display>>(name: &str, text: Option<&str>) -> PyResult<Option<T>> {
    text.map(str::parse).transpose().map_err(|error| PyValueError::new_err(format!("{name}: {error}")))
}

/// A year stands in for anything longer, infinity included.
fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(365.0 * 86400.0))),
        false => Err(PyValueError::new_err(format!("{name}: {seconds} is not a number of seconds"))),
    }
}

fn positive_seconds(timeout: f64) -> PyResult<Duration> {
    Some(seconds("timeout", timeout)?)
        .filter(|it| !it.is_zero())
        .ok_or_else(|| PyValueError::new_err("timeout: it must be above 0"))
}

fn provider_named(name: &str) -> PyResult<Provider> {
    match name {
        "auto" => Ok(Provider::Auto),
        "verbs" => Ok(Provider::Verbs),
        "soft" => Ok(Provider::Soft),
        _ => Err(PyValueError::new_err(format!("provider: {name:?} is not auto, verbs or soft"))),
    }
}
