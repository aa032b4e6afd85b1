//! A program's own buffers, registered once for many transfers.
//!
//! A registration owns its buffer, and each key keeps its registration, so no key outlives the memory that it
//! reaches. References to the bytes are sound on the same terms as those to a [`Buffer`](crate::Buffer).
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use rocewell_engine::Span;
use rocewell_fabric::{Access, Region};

use crate::Error;
use crate::fabric::Domain;
use crate::fork::ProcessBound;
use crate::lock::lock;

/// The bytes of one transfer: a put only reads them.
pub(super) enum Bytes<'a> {
    Source(&'a [u8]),
    Target(&'a mut [u8]),
}

impl Bytes<'_> {
    /// Only for a key that has this access, and that the server cannot use once the bytes' borrow has ended.
    pub fn span(&mut self) -> (Span, Access) {
        match self {
            // SAFETY: the bytes are borrowed for as long as the span is used, and the access lets nothing write them.
            Self::Source(bytes) => (unsafe { crate::memory::read_only_span(bytes) }, Access::REMOTE_READ),
            // SAFETY: the bytes are borrowed for as long as the span is used, and nothing else reaches them meanwhile.
            Self::Target(bytes) => (unsafe { Span::borrowed(bytes) }, Access::REMOTE_WRITE),
        }
    }
}

/// One bucket's registrations, by their addresses and then their own.
#[derive(Default)]
pub(super) struct Registry(Mutex<BTreeMap<(u64, usize), Arc<Registration>>>);

pub(super) struct Registration {
    span: Span,
    access: Access,
    /// With the name of the channel that it is for. It goes before the owner.
    region: Mutex<Option<(u128, Arc<dyn Region>)>>,
    _owner: Mutex<Box<dyn Send>>,
}

/// A remote key, which works until this is dropped.
pub(super) struct Key {
    pub region: Arc<dyn Region>,
    _registration: Arc<Registration>,
}

impl Registry {
    pub fn find(&self, span: Span, access: Access) -> Option<Arc<Registration>> {
        let serves = |each: &&Arc<Registration>| {
            each.span.contains(span) && (each.access.remote_write || !access.remote_write)
        };
        lock(&self.0).range(..=(span.address(), usize::MAX)).rev().map(|(_, each)| each).find(serves).cloned()
    }

    pub fn add_writable<T: AsMut<[u8]> + Send + 'static>(self: &Arc<Self>, owner: T) -> Registered {
        // Unlike a box, a vector makes no claim on its content when it is moved.
        let mut owner = vec![owner];
        let (span, _) = Bytes::Target(owner[0].as_mut()).span();
        self.add(span, Access::REMOTE, Box::new(owner))
    }

    pub fn add_read_only<T: AsRef<[u8]> + Send + 'static>(
        self: &Arc<Self>,
        owner: T,
    ) -> Registered<ReadOnly> {
        let owner = vec![owner];
        let (span, access) = Bytes::Source(owner[0].as_ref()).span();
        self.add(span, access, Box::new(owner))
    }

    fn add<Use>(self: &Arc<Self>, span: Span, access: Access, owner: Box<dyn Send>) -> Registered<Use> {
        let registration = Arc::new(Registration { span, access, region: None.into(), _owner: owner.into() });
        lock(&self.0).insert(registration.place(), registration.clone());
        Registered(ProcessBound::new(Listed { registry: self.clone(), registration }), PhantomData)
    }
}

impl Registration {
    fn place(self: &Arc<Self>) -> (u64, usize) {
        (self.span.address(), Arc::as_ptr(self).addr())
    }

    /// A channel that has replaced another needs a new one.
    pub fn key(self: Arc<Self>, channel: u128, domain: &dyn Domain) -> Result<Key, Error> {
        let mut kept = lock(&self.region);
        kept.take_if(|(name, _)| *name != channel);
        let region = match &*kept {
            Some((_, region)) => region.clone(),
            None => kept.insert((channel, domain.new_region(self.span, self.access)?.into())).1.clone(),
        };
        drop(kept);
        Ok(Key { region, _registration: self })
    }
}

struct Listed {
    registry: Arc<Registry>,
    registration: Arc<Registration>,
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.registry.0).remove(&self.registration.place());
    }
}

/// Marks a [`Registered`] buffer for gets and puts.
#[derive(Debug)]
pub enum Writable {}

/// Marks a [`Registered`] buffer for puts, which the server cannot write to.
#[derive(Debug)]
pub enum ReadOnly {}

/// A buffer that is [registered](super::Bucket::register) with a bucket. It is a slice of the buffer's bytes.
/// Dropping it ends the registration, and then drops the buffer.
pub struct Registered<Use = Writable>(ProcessBound<Listed>, PhantomData<Use>);

impl<Use> Registered<Use> {
    pub(super) fn registration(&self) -> Arc<Registration> {
        self.0.registration.clone()
    }
}

impl<Use> Deref for Registered<Use> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let span = self.0.registration.span;
        // SAFETY: the span was a slice of the owner's, which has stayed where it is, untouched.
        unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len()) }
    }
}

impl DerefMut for Registered {
    fn deref_mut(&mut self) -> &mut [u8] {
        let span = self.0.registration.span;
        // SAFETY: as for `deref`. That slice was mutable, and only this makes references from it.
        unsafe { std::slice::from_raw_parts_mut(span.as_ptr(), span.len()) }
    }
}

impl<Use> AsRef<[u8]> for Registered<Use> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Registered {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<Use> fmt::Debug for Registered<Use> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Registered({} bytes)", self.len())
    }
}
