//! Shares of the pool's threads, so that neither a stalled bucket nor one key takes them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use s3s::{S3Error, S3Result, s3_error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use crate::blocking::S3_THREADS_MAX;

/// Of one bucket, and of one key.
const SHARE: usize = S3_THREADS_MAX / 4;
/// Of one key in one bucket. So a stalled bucket leaves its keys threads for others, and a key its buckets.
const PAIR_SHARE: usize = SHARE / 4;
const WAIT_MAX: Duration = Duration::from_secs(30);

/// An access key and a bucket, of which either may be any.
type Owner = (Option<String>, Option<String>);

/// Those that are in use.
static SHARES: Mutex<BTreeMap<Owner, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

fn share(owner: Owner, threads: usize) -> Arc<Semaphore> {
    let mut shares = SHARES.lock().unwrap_or_else(PoisonError::into_inner);
    shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| {
        let share = Arc::new(Semaphore::new(threads));
        shares.retain(|_, share| share.strong_count() > 0);
        shares.insert(owner, Arc::downgrade(&share));
        share
    })
}

/// The right to one thread.
pub struct Turn {
    _permits: Vec<OwnedSemaphorePermit>,
}

impl Turn {
    pub async fn take(key: &str, bucket: &str) -> S3Result<Self> {
        let (key, bucket) = (Some(key.to_owned()), Some(bucket.to_owned()));
        let owners =
            [((key.clone(), bucket.clone()), PAIR_SHARE), ((None, bucket), SHARE), ((key, None), SHARE)];
        let take = async {
            let mut permits = Vec::new();
            for (owner, threads) in owners {
                permits.push(share(owner, threads).acquire_owned().await.map_err(S3Error::internal_error)?);
            }
            Ok(Self { _permits: permits })
        };
        let busy = |_| s3_error!(SlowDown, "this bucket or access key has too many requests under way");
        timeout(WAIT_MAX, take).await.map_err(busy)?
    }

    /// It lasts as long as the work does, even if the client has gone.
    pub fn spawn<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        spawn_blocking(move || {
            let _turn = self;
            work()
        })
    }

    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> S3Result<T> + Send + 'static,
    ) -> S3Result<T> {
        self.spawn(work).await.map_err(S3Error::internal_error)?
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_key_and_a_bucket_each_get_their_share_and_leave_the_rest() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _entered = runtime.enter();
        let take = |key, bucket| Turn::take(key, bucket).now_or_never().map(Result::unwrap);
        let all = |key, bucket| Vec::from_iter(std::iter::from_fn(|| take(key, bucket)));
        let of_key = ["1", "2", "3", "4", "5"].map(|bucket| all("greedy", bucket));
        let of_bucket = ["a", "b", "c", "d", "e"].map(|key| all(key, "stalled"));
        for turns in [&of_key, &of_bucket] {
            assert_eq!(turns.each_ref().map(Vec::len), [PAIR_SHARE, PAIR_SHARE, PAIR_SHARE, PAIR_SHARE, 0]);
        }
        assert!(take("a", "1").is_some());
        drop(of_key);
        assert!(take("greedy", "5").is_some());
    }
}
