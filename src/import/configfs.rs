//! nvmet's own directory, read into the form that nvmetcli saves. Many machines are set up without that tool, and
//! it leaves out `buffered_io`, and until lately the hosts' keys.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::error::ImportError;

/// An attribute such as `addr_traddr` is saved as `traddr` in the object `addr`.
const GROUPS: [&str; 8] = ["addr", "ana", "attr", "device", "dhchap", "discovery", "param", "resv"];

pub fn read(root: &Path) -> Result<Value, ImportError> {
    if !root.join("subsystems").is_dir() {
        return Err(ImportError::Unrecognised);
    }
    let hosts = each(&root.join("hosts"), "nqn", |path| {
        let mut host = attributes(path)?;
        // A kernel without authentication has no such attributes, which here means that there is no key.
        if host["dhchap"].is_null() {
            host["dhchap"] = json!({});
        }
        Ok(host)
    })?;
    let mut saved = attributes(root)?;
    saved["hosts"] = hosts;
    saved["subsystems"] = each(&root.join("subsystems"), "nqn", subsystem)?;
    saved["ports"] = each(&root.join("ports"), "portid", port)?;
    Ok(saved)
}

fn subsystem(path: &Path) -> Result<Value, ImportError> {
    let mut subsystem = attributes(path)?;
    subsystem["allowed_hosts"] = names(&path.join("allowed_hosts"))?;
    subsystem["namespaces"] = each(&path.join("namespaces"), "nsid", attributes)?;
    subsystem["passthru"] = json!([attributes(&path.join("passthru"))?]);
    Ok(subsystem)
}

fn port(path: &Path) -> Result<Value, ImportError> {
    let mut port = attributes(path)?;
    port["subsystems"] = names(&path.join("subsystems"))?;
    port["ana_groups"] = each(&path.join("ana_groups"), "grpid", attributes)?;
    port["referrals"] = each(&path.join("referrals"), "name", attributes)?;
    Ok(port)
}

/// The directories in `parent`, each with its name under `key`.
fn each(
    parent: &Path,
    key: &str,
    read: fn(&Path) -> Result<Value, ImportError>,
) -> Result<Value, ImportError> {
    let item = |(name, path): (String, PathBuf)| {
        let mut item = read(&path)?;
        item[key] = name.into();
        Ok(item)
    };
    entries(parent)?.into_iter().map(item).collect()
}

fn names(parent: &Path) -> Result<Value, ImportError> {
    Ok(entries(parent)?.into_iter().map(|(name, _)| name).collect())
}

fn attributes(directory: &Path) -> Result<Value, ImportError> {
    let mut object = json!({});
    // `revalidate_size` can only be written.
    for (name, path) in
        entries(directory)?.into_iter().filter(|(name, path)| path.is_file() && name != "revalidate_size")
    {
        let text = fs::read_to_string(&path).map_err(|error| ImportError::ReadWithin(path, error))?;
        match name.split_once('_').filter(|(group, _)| GROUPS.contains(group)) {
            Some((group, _)) if object[group].is_string() => return Err(ImportError::Unrecognised),
            Some((group, key)) => object[group][key] = text.into(),
            None => object[name] = text.into(),
        }
    }
    Ok(object)
}

/// By name. A directory that this kernel lacks is empty.
fn entries(directory: &Path) -> Result<Vec<(String, PathBuf)>, ImportError> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let listed = fs::read_dir(directory).and_then(|list| list.map(|entry| entry.map(named)).collect());
    let mut entries: Vec<_> = match listed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|error| ImportError::ReadWithin(directory.to_owned(), error))?,
    };
    entries.sort();
    Ok(entries)
}
