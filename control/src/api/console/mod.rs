//! The console. Its files hold nothing about the appliance, so they need no token; what they fetch does.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
    X_FRAME_OPTIONS,
};
use axum::http::{HeaderName, StatusCode};
use axum::routing::get;

use super::ApiError;

/// With Trusted Types and no policy for them, the browser refuses to turn any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$((concat!("/console/", $name), include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = &files![
    "icon.svg",
    "style.css",
    "api.js",
    "changes.js",
    "dialog.js",
    "dom.js",
    "events.js",
    "fields.js",
    "figures.js",
    "main.js",
    "parts.js",
    "plot.js",
    "resource.js",
    "store.js",
    "table.js",
    "traffic.js",
    "views/access-keys.js",
    "views/appliance.js",
    "views/audit.js",
    "views/buckets.js",
    "views/connections.js",
    "views/events.js",
    "views/exports.js",
    "views/gateway.js",
    "views/hosts.js",
    "views/listeners.js",
    "views/overview.js",
    "views/pools.js",
    "views/snapshots.js",
    "views/volumes.js",
];

fn media_type(path: &str) -> &'static str {
    match path.rsplit_once('.') {
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}

pub fn routes() -> Router {
    let files = FILES.iter().copied().chain([("/", include_str!("index.html"))]);
    files.fold(Router::new(), |router, (path, content)| {
        let headers = [
            (CONTENT_TYPE, media_type(path)),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (X_FRAME_OPTIONS, "DENY"),
            // A site that opens the console keeps no handle by which to steer its window.
            (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        let refuse =
            async || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the console's files are read-only");
        router.route(path, get(async move || (headers, content)).fallback(refuse))
    })
}
