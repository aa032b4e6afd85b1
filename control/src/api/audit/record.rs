//! Follows one change from its request to its end.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use uuid::Uuid;

use super::Audit;
use super::entry::{Difference, Entry, Event, without_secrets};
use crate::api::ApiError;
use crate::api::extract::Fields;
use crate::api::subject::Subject;
use crate::model::Appliance;

/// The default one writes nothing. It is for the steps that control takes by itself.
#[derive(Clone, Default)]
pub struct Record(Option<(Audit, Arc<Mutex<Progress>>)>);

struct Progress {
    entry: Entry,
    /// The latest event that has been written.
    written: Option<Event>,
    /// Each with its facts from before the change.
    watched: Vec<(Subject, Option<Fields>)>,
    /// Of what is not in the model.
    noted: Vec<Difference>,
    is_repeat: bool,
}

impl Record {
    pub(super) fn new(audit: Audit, entry: Entry) -> Self {
        let progress =
            Progress { entry, written: None, watched: Vec::new(), noted: Vec::new(), is_repeat: false };
        Self(Some((audit, Arc::new(Mutex::new(progress)))))
    }

    fn progress(&self) -> Option<MutexGuard<'_, Progress>> {
        self.0.as_ref().map(|(_, progress)| progress.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set_body(&self, body: &Fields) {
        if let Some(mut progress) = self.progress() {
            progress.entry.body = Some(without_secrets(body.clone()));
        }
    }

    /// The request asks for what is so already. Repeats would otherwise push the changes out of the record.
    pub fn forget(&self) {
        if let Some(mut progress) = self.progress() {
            progress.is_repeat = true;
        }
    }

    /// Before it changes.
    pub fn watch(&self, appliance: &Appliance, subject: Subject) {
        if let Some(mut progress) = self.progress() {
            let facts = subject.facts(appliance);
            progress.watched.push((subject, facts));
        }
    }

    pub fn note(&self, difference: Option<Difference>) {
        if let Some(mut progress) = self.progress() {
            progress.noted.extend(difference);
        }
    }

    /// Takes the new values of all that is watched.
    pub fn observe(&self, appliance: &Appliance) {
        if let Some(Progress { entry, watched, noted, .. }) = self.progress().as_deref_mut() {
            let differences =
                watched.iter().filter_map(|(it, old)| Difference::of(it, old.clone(), it.facts(appliance)));
            entry.changes = Some(differences.chain(noted.iter().cloned()).collect());
        }
    }

    /// The id of its entries, and the subjects that have changed.
    pub fn summary(&self) -> Option<(Uuid, Vec<String>)> {
        let entry = &self.progress()?.entry;
        Some((entry.id, entry.changes.iter().flatten().map(Difference::subject).collect()))
    }

    /// So that a crash in the middle of the change leaves a trace.
    pub async fn begin(&self) {
        self.write(Event::Begun, |progress| progress.written.is_none()).await
    }

    pub async fn answer(&self, status: StatusCode, error: Option<&ApiError>) {
        let fill = |Progress { entry, written, is_repeat, .. }: &mut Progress| {
            entry.set_error(error);
            entry.status = Some(status.as_u16());
            // A field that is not known may be a secret's, misspelt.
            entry.body.take_if(|_| status == StatusCode::BAD_REQUEST && written.is_none());
            written.is_some() || !(*is_repeat && status.is_success())
        };
        self.write(Event::Answered, fill).await
    }

    /// It writes nothing unless the work has outlasted its request.
    pub async fn finish(&self, error: Option<&ApiError>) {
        let fill = |Progress { entry, written, .. }: &mut Progress| {
            entry.set_error(error);
            entry.status = None;
            *written == Some(Event::Answered)
        };
        self.write(Event::Finished, fill).await
    }

    /// `fill` says whether the entry is due.
    async fn write(&self, event: Event, fill: impl FnOnce(&mut Progress) -> bool) {
        let entry = self.progress().and_then(|mut progress| {
            fill(&mut progress).then(|| {
                (progress.entry.event, progress.written) = (event, Some(event));
                progress.entry.clone()
            })
        });
        if let Some(((audit, _), entry)) = self.0.as_ref().zip(entry) {
            audit.write_change(entry).await;
        }
    }
}
