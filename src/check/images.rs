//! Whether the RBD images can be served.

use std::thread;

use rocewell_config::{Config, Key, Size, Volume};
use rocewell_volume::RbdError;

use super::Findings;

/// Each takes seconds if its cluster is down.
const AT_ONCE: usize = 16;

pub fn examine(config: &Config, is_expected: impl Fn(&Volume) -> bool, findings: &mut Findings) {
    let volumes =
        config.volumes.iter().enumerate().filter(|(_, volume)| volume.image.is_some() && is_expected(volume));
    for batch in Vec::from_iter(volumes).chunks(AT_ONCE) {
        thread::scope(|scope| {
            let probes = Vec::from_iter(batch.iter().map(|(_, volume)| scope.spawn(|| probe(volume))));
            for (&(index, volume), probe) in batch.iter().zip(probes) {
                let key = Key::new("volume").index(index);
                match probe.join().expect("a probe does not panic") {
                    Ok(size) if Size(size) < volume.block_size => {
                        findings.problem(key.field("image"), "the image is smaller than one block")
                    }
                    Ok(size) => findings.fact("image", format_args!("{}: {}", volume.name, Size(size))),
                    Err(error) => findings.problem(key.field(field_at_fault(&error)), error),
                }
            }
        });
    }
}

fn probe(volume: &Volume) -> Result<u64, RbdError> {
    rocewell_control::rbd_image(volume).examine(volume.read_only)
}

fn field_at_fault(error: &RbdError) -> &'static str {
    match error {
        RbdError::Library(_) => "backend",
        RbdError::Config { .. } | RbdError::NoMonitor(_) | RbdError::Silent => "ceph_config",
        RbdError::NoKey { .. } | RbdError::WrongKey { .. } => "ceph_user",
        RbdError::NoPool(_) => "pool",
        _ => "image",
    }
}
