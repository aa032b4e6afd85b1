//! Which crate may depend on which. A crate goes by its directory, and what only its tests use does not count.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

/// A crate uses only those on the lines above its own.
pub const LAYERS: &[&[&str]] = &[
    &["dataplane/wire", "dataplane/auth", "dataplane/digest"],
    &["dataplane/engine"],
    &["dataplane/pdu", "dataplane/tls", "dataplane/fabric/verbs-sys"],
    &["dataplane/fabric"],
    &["dataplane/volume"],
    &["dataplane/core"],
    &["dataplane/block", "dataplane/messaging"],
    &["dataplane/transfer"],
    &["dataplane/boundary"],
    &["dataplane/process"],
    &["config"],
    &["control/decoder", "control/objects", "control/pools"],
    &["control"],
    &["src/client"],
    &["."],
    &["src/python"],
    &["tests/support", "tests/fuzz", "tests/layers"],
];

/// Where the order of the layers alone would allow too much.
fn is_forbidden(user: &str, used: &str) -> bool {
    match used {
        // The binding has only the public API.
        _ if user == "src/python" => used != ".",
        "dataplane/fabric/verbs-sys" => user != "dataplane/fabric",
        "dataplane/pdu" => !matches!(user, "dataplane/block" | "src/client" | "tests/fuzz"),
        "dataplane/block" => user == "dataplane/transfer",
        _ => false,
    }
}

/// All of our crates that an application gets with the library.
const LIBRARY: &[&str] = &[
    ".",
    "src/client",
    "dataplane/wire",
    "dataplane/auth",
    "dataplane/digest",
    "dataplane/engine",
    "dataplane/pdu",
    "dataplane/tls",
    "dataplane/fabric",
    "dataplane/fabric/verbs-sys",
    "dataplane/messaging",
];
pub const NOT_IN_THE_LIBRARY: &[&str] = &["axum", "io-uring", "tokio"];

// The `cargo_metadata` crate would turn on a feature of serde_json, and so give the tests' appliance other
// dependencies than an installed one, which CI would have to build twice.
#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
pub struct Crate {
    name: String,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
    pub targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    kind: Option<String>,
}

#[derive(Deserialize)]
pub struct Target {
    kind: Vec<String>,
    pub src_path: PathBuf,
}

impl Target {
    pub fn is_lib_or_bin(&self) -> bool {
        self.kind.iter().any(|kind| kind.ends_with("lib") || kind == "bin")
    }
}

fn cargo(root: &Path, arguments: &[&str]) -> String {
    let output =
        Command::new(env!("CARGO")).args(arguments).arg("--offline").current_dir(root).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn read(root: &Path) -> Vec<Crate> {
    let metadata = cargo(root, &["metadata", "--no-deps", "--format-version=1"]);
    serde_json::from_str::<Metadata>(&metadata).unwrap().packages
}

pub fn check(root: &Path, crates: &[Crate]) -> Vec<String> {
    let directory = |name: &str| {
        let manifest = &crates.iter().find(|each| each.name == name)?.manifest_path;
        let path = manifest.parent()?.strip_prefix(root).ok()?.to_str()?;
        Some(if path.is_empty() { "." } else { path })
    };
    let layer = |directory| LAYERS.iter().position(|line| line.contains(&directory));
    let mut found = Vec::new();
    for each in crates {
        let user = directory(&each.name).unwrap();
        if layer(user).is_none() {
            found.push(format!("{user} is in no layer"));
            continue;
        }
        let dependencies = each.dependencies.iter().filter(|it| it.kind.as_deref() != Some("dev"));
        for used in dependencies.filter_map(|it| directory(&it.name)) {
            if layer(used) >= layer(user) || is_forbidden(user, used) {
                found.push(format!("{user} may not use {used}"));
            }
        }
    }
    // `cargo metadata` would add the features that the rest of the workspace asks for.
    for (package, features) in [("rocewell-client", "--all-features"), ("rocewell", "--no-default-features")]
    {
        let tree = cargo(root, &["tree", "--package", package, features, "--edges=no-dev", "--prefix=none"]);
        for name in BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(' ').next())) {
            if directory(name).map_or(NOT_IN_THE_LIBRARY.contains(&name), |ours| !LIBRARY.contains(&ours)) {
                found.push(format!("{package} {features} reaches {name}"));
            }
        }
    }
    found
}
