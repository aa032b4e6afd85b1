//! Decides when a body's file is deleted: once the index does not name it, and nobody holds it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use tokio::runtime::Handle;

use super::bodies::Bodies;
use super::records::BodyId;

pub struct Leases {
    pub bodies: Arc<Bodies>,
    /// Never held while the disk is used.
    leased: Mutex<HashMap<BodyId, Lease>>,
    naming: RwLock<()>,
}

#[derive(Default)]
struct Lease {
    holders: usize,
    is_unnamed: bool,
}

impl Leases {
    pub fn new(bodies: Arc<Bodies>) -> Arc<Self> {
        Arc::new(Self { bodies, leased: Mutex::default(), naming: RwLock::default() })
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<BodyId, Lease>> {
        self.leased.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// While this lasts, a body that is found in the index is not deleted, so that it can still be held.
    pub fn looking_up(&self) -> RwLockReadGuard<'_, ()> {
        self.naming.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the look-ups that may have seen an earlier commit.
    pub fn settling(&self) -> RwLockWriteGuard<'_, ()> {
        self.naming.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Of bodies that are being looked up, or are held already.
    pub fn hold(self: &Arc<Self>, ids: impl IntoIterator<Item = BodyId>) -> Hold {
        let ids = Vec::from_iter(ids);
        if !ids.is_empty() {
            let mut leased = self.lock();
            ids.iter().for_each(|id| leased.entry(*id).or_default().holders += 1);
        }
        Hold { leases: self.clone(), ids }
    }

    pub fn hold_if_held(self: &Arc<Self>, id: BodyId) -> Option<Hold> {
        self.lock().get_mut(&id)?.holders += 1;
        Some(Hold { leases: self.clone(), ids: vec![id] })
    }

    pub fn is_held(&self, id: BodyId) -> bool {
        self.lock().contains_key(&id)
    }

    /// For a body that has gained its first name, or may have.
    pub fn keep(&self, id: BodyId) {
        if let Some(lease) = self.lock().get_mut(&id) {
            lease.is_unnamed = false;
        }
    }
}

/// Keeps bodies on disk. Dropping it on a runtime leaves their deletion to the runtime's pool.
pub struct Hold {
    pub leases: Arc<Leases>,
    ids: Vec<BodyId>,
}

impl Hold {
    /// Of a body that is new, or has just lost its last name. Its last holder deletes it.
    pub fn add_unnamed(&mut self, id: BodyId) {
        let mut leased = self.leases.lock();
        let lease = leased.entry(id).or_default();
        (lease.holders, lease.is_unnamed) = (lease.holders + 1, true);
        self.ids.push(id);
    }

    /// Gives the work of deleting, which blocks, if there is any.
    pub fn release(&mut self) -> Option<impl FnOnce() + Send + use<>> {
        if self.ids.is_empty() {
            return None;
        }
        let (mut unwanted, mut leased) = (std::mem::take(&mut self.ids), self.leases.lock());
        unwanted.retain(|id| {
            let lease = leased.get_mut(id).expect("it was held");
            lease.holders -= 1;
            lease.holders == 0 && leased.remove(id).is_some_and(|lease| lease.is_unnamed)
        });
        let bodies = (!unwanted.is_empty()).then(|| self.leases.bodies.clone())?;
        Some(move || unwanted.into_iter().for_each(|id| bodies.delete(id)))
    }

    /// Can block.
    pub fn release_now(&mut self) {
        if let Some(delete) = self.release() {
            delete();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(delete) = self.release() {
            match Handle::try_current() {
                Ok(runtime) => drop(runtime.spawn_blocking(delete)),
                Err(_) => delete(),
            }
        }
    }
}
