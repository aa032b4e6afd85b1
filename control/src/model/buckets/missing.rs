//! The buckets whose files are not where they were served from. Nothing here writes or locks.

use rocewell_config::{Bucket, Config, Key, Layout, Problem};
use rocewell_objects::{self as store, INDEX, RESCUED};
use rocewell_volume::Place;

use super::{BucketError, diagnose};
use crate::model::state::State;

pub fn missing_buckets(config: &Config, state: &State) -> Vec<Problem> {
    let problem = |(index, bucket): (usize, &Bucket)| {
        let key = Key::new("bucket").index(index).field("path");
        if bucket.layout == Layout::Files {
            let is_emptied =
                state.filled_trees.contains(&bucket.path) && bucket.path.read_dir().ok()?.next().is_none();
            let fault = is_emptied.then(|| diagnose(&BucketError::Emptied, bucket))?;
            return Some(key.problem(format_args!("bucket \"{}\" would be offline: {fault}", bucket.name)));
        }
        let id = *state.buckets.get(&bucket.path)?;
        let inspect = || -> Result<(), BucketError> {
            Ok(store::Bucket::inspect(&Place::anywhere(&bucket.path)?.directory(false)?, id)?)
        };
        let fault = diagnose(&inspect().err()?, bucket);
        let mut cause = format!("bucket \"{}\" would be offline: {fault}", bucket.name);
        if [INDEX, RESCUED].iter().all(|name| !bucket.path.join(name).exists()) {
            cause += "; an appliance that runs may have the only copy of its index, so first see `rocewell status`";
        }
        Some(key.problem(cause))
    };
    config.buckets.iter().enumerate().filter_map(problem).collect()
}
