//! Pinning threads to CPUs.

#[derive(Debug, thiserror::Error)]
#[error("CPU {cpu} is not available to this process, which may use {allowed:?}")]
pub struct PinError {
    cpu: usize,
    allowed: Vec<usize>,
}

/// The CPUs that the calling thread may run on.
pub fn allowed() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect()
}

pub fn pin_this_thread(cpu: usize) -> Result<(), PinError> {
    let allowed = allowed();
    // Checked first, because core_affinity panics on a large number.
    if allowed.contains(&cpu) && core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
        Ok(())
    } else {
        Err(PinError { cpu, allowed })
    }
}
