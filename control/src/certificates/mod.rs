//! The certificates of the admin API and of the `s3` listeners. A connection keeps the one that it began with, so
//! replacing one cuts nothing.

mod dates;
mod pair;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use rocewell_boundary::Diagnosis;
use rocewell_config::{Config, Key, Name, Problem};
use rustls::ServerConfig;

pub use self::dates::directory;
pub use self::pair::{Certificate, CertificateError};

/// What presents a certificate.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Admin,
    Listener(Name),
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admin => write!(formatter, "admin"),
            Self::Listener(name) => write!(formatter, "listener {name}"),
        }
    }
}

/// A certificate that a config names.
pub struct Declared<'a> {
    pub subject: Subject,
    /// The table that names it.
    key: Key,
    chain_file: &'a Path,
    key_file: &'a Path,
}

impl Declared<'_> {
    pub fn all(config: &Config) -> impl Iterator<Item = Declared<'_>> {
        let admin = config.admin.tls_cert_file.as_deref().zip(config.admin.tls_key_file.as_deref());
        let admin = admin.map(|files| (Subject::Admin, Key::new("admin"), files));
        let listeners = config.listeners.iter().enumerate().filter_map(|(index, listener)| {
            let files = listener.tls_files()?;
            Some((Subject::Listener(listener.name()), Key::new("listener").index(index), files))
        });
        let declared =
            |(subject, key, (chain_file, key_file))| Declared { subject, key, chain_file, key_file };
        admin.into_iter().chain(listeners).map(declared)
    }

    pub fn read(&self) -> Result<Certificate, Problem> {
        Certificate::read(self.chain_file, self.key_file)
            .map_err(|error| self.key.field(error.field()).problem(error))
    }

    /// Why a restart is refused: as a reload would be, for a certificate's dates.
    pub fn restart_refusals(config: &Config) -> Vec<Problem> {
        let now = SystemTime::now();
        let replaces_valid = |it: &Declared<'_>| dates::are_valid(&dates::path(config, &it.subject), now);
        let refusal = |it: Declared<'_>| it.date_problem(&it.read().ok()?, now);
        Declared::all(config).filter(replaces_valid).filter_map(refusal).collect()
    }

    fn date_problem(&self, new: &Certificate, now: SystemTime) -> Option<Problem> {
        let lapse = new.lapse(now).filter(|_| !new.is_valid(now))?;
        let cause = format!("the certificate in {} {lapse}", self.chain_file.display());
        Some(self.key.field("tls_cert_file").problem(format!("{cause}; {}", lapse.cure())))
    }
}

#[derive(Clone, Default)]
pub struct Certificates(Arc<Mutex<BTreeMap<Subject, Entry>>>);

#[derive(Default)]
struct Entry {
    files: (PathBuf, PathBuf),
    dates_file: PathBuf,
    served: Option<(Certificate, Arc<ServerConfig>)>,
    /// Why the files could not be used when they were last read.
    fault: Option<String>,
}

impl Entry {
    /// What is in service stays if the files are bad.
    fn take(&mut self, read: Result<Certificate, CertificateError>) {
        self.fault = self.fault_of(&read);
        if let (Ok(certificate), None) = (read, &self.fault) {
            if let Err(error) = dates::save(&self.dates_file, &certificate) {
                log::warn!("cannot write {}: {error}", self.dates_file.display());
            }
            let config = Arc::new(certificate.server_config());
            self.served = Some((certificate, config));
        }
    }

    /// One that is out of date does not replace one that is not.
    fn fault_of(&self, read: &Result<Certificate, CertificateError>) -> Option<String> {
        let (now, new) = match read {
            Ok(new) => (SystemTime::now(), new),
            Err(error) => return Some(error.to_string()),
        };
        let (old, _) = self.served.as_ref()?;
        let lapse = new.lapse(now).filter(|_| old.is_valid(now) && !new.is_valid(now))?;
        Some(format!("the certificate in {} {lapse}", self.files.0.display()))
    }

    fn diagnoses(&self, now: SystemTime) -> impl Iterator<Item = Diagnosis> {
        let fault = self.fault.as_ref().map(|fault| match self.served {
            Some(_) => Diagnosis::new(
                format_args!("its certificate stays in service only until the next restart: {fault}"),
                "put that right, and run `rocewell reload`",
            ),
            None => Diagnosis::new(
                format_args!("it has no certificate, and refuses every connection: {fault}"),
                "put that right; it is tried again every second",
            ),
        });
        let lapse = self.served.as_ref().and_then(|(certificate, _)| certificate.lapse(now));
        let lapse = lapse.map(|lapse| Diagnosis::new(format_args!("its certificate {lapse}"), lapse.cure()));
        fault.into_iter().chain(lapse)
    }
}

impl Certificates {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<Subject, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a new connection.
    pub fn server_config(&self, subject: &Subject) -> Option<Arc<ServerConfig>> {
        self.entries().get(subject)?.served.as_ref().map(|(_, config)| config.clone())
    }

    /// Reads the files that `config` newly names, or all of them if it `is_reload`.
    pub fn follow(&self, config: &Config, is_reload: bool) {
        let mut entries = self.entries();
        let mut old = std::mem::take(&mut *entries);
        for Declared { subject, chain_file, key_file, .. } in Declared::all(config) {
            let mut entry = old.remove(&subject).unwrap_or_default();
            if is_reload || entry.files.0 != chain_file || entry.files.1 != key_file {
                entry.files = (chain_file.into(), key_file.into());
                entry.dates_file = dates::path(config, &subject);
                entry.take(Certificate::read(chain_file, key_file));
            }
            entries.insert(subject, entry);
        }
        old.values().for_each(|gone| _ = std::fs::remove_file(&gone.dates_file));
    }

    /// Why a reload of `file` is refused: a certificate cannot be used, or is out of date and would replace one
    /// that is not. One that has expired in service stands in the way of no reload.
    pub fn refusals(&self, file: &Config) -> Vec<Problem> {
        let (entries, now) = (self.entries(), SystemTime::now());
        let refusal = |declared: Declared<'_>| {
            let new = match declared.read() {
                Ok(new) => new,
                Err(problem) => return Some(problem),
            };
            let (old, _) = entries.get(&declared.subject)?.served.as_ref()?;
            declared.date_problem(&new, now).filter(|_| old.is_valid(now))
        };
        Declared::all(file).filter_map(refusal).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    /// Notes which files a restart could not use. It replaces no certificate in service. It blocks.
    pub fn inspect_files(&self) {
        let all =
            Vec::from_iter(self.entries().iter().map(|(subject, it)| (subject.clone(), it.files.clone())));
        for (subject, files) in all {
            let read = Certificate::read(&files.0, &files.1);
            match self.entries().get_mut(&subject).filter(|entry| entry.files == files) {
                Some(entry) if entry.served.is_none() => entry.take(read),
                Some(entry) => entry.fault = entry.fault_of(&read),
                None => {}
            }
        }
    }

    pub fn diagnoses(&self, now: SystemTime) -> Vec<(Subject, Diagnosis)> {
        let entries = self.entries();
        let all =
            entries.iter().flat_map(|(subject, entry)| entry.diagnoses(now).map(|it| (subject.clone(), it)));
        all.collect()
    }
}
