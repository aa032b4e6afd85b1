//! The paths that a config file names, a line each, for the package's systemd generator.

use std::io::{self, Write};
use std::path::Path;

use rocewell_config::Source;

use crate::CommandError;

/// One that ends in `/` stands for all that is beneath it too. The saved state is not read: its disk may not be
/// mounted yet.
pub fn print(config: Option<&Path>) -> Result<(), CommandError> {
    let config = Source::read(config)?.parse()?;
    let volumes =
        config.volumes.iter().flat_map(|volume| [&volume.path, &volume.preload, &volume.ceph_config]);
    let pools = config.pools.iter().flat_map(|pool| [&pool.path, &pool.ceph_config]);
    let hosts = config
        .hosts
        .iter()
        .flat_map(|host| [&host.secret_file, &host.controller_secret_file, &host.tls_key_file]);
    let listeners = config.listeners.iter().flat_map(|it| [&it.tls_cert_file, &it.tls_key_file]);
    let keys = config.access_keys.iter().map(|key| &key.secret_file);
    let files = volumes
        .chain(pools)
        .chain(hosts)
        .chain(keys)
        .chain(listeners)
        .chain([&config.admin.tls_cert_file, &config.admin.tls_key_file]);
    let paths =
        files.flatten().chain(config.buckets.iter().map(|bucket| &bucket.path)).chain([&config.state_dir]);
    for path in paths.cloned().chain(config.data_dirs.iter().map(|directory| directory.join(""))) {
        writeln!(io::stdout(), "{}", path.display())?;
    }
    Ok(())
}
